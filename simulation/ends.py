"""The ends of a simulated link. They speak the real frames, and take the time that the planner expects of codecs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradwire.algorithms.measurements import ModelFacts
from gradwire.algorithms.planning import costs
from gradwire.core.plan import Plan
from gradwire.core.settings.address import Address
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import POLL_SECONDS, Endpoint, Received, ServerEnd, WorkerEnd
from gradwire.protocol.network import Network
from gradwire.protocol.tokens import ServerKeys, Token
from gradwire.simulation.scheduler import Scheduler, own_process, sleep
from gradwire.simulation.wires import Direction, Flow, Wire


@dataclass(frozen=True)
class _Route:
    direction: Direction
    flow: Flow
    far_end: _End
    far_peer: int


class _End(Endpoint):
    def __init__(self, decoder: messages.Decoder, timeout: float, scheduler: Scheduler) -> None:
        super().__init__(decoder, timeout)
        self.is_open = False
        self._scheduler, self._process = scheduler, own_process()
        self._routes: dict[int, _Route] = {}
        self._model: ModelFacts | None = None
        self._plan: Plan | None = None
        self._idle_at = 0.0

    def start(self) -> None:
        self.is_open = True
        self._poll()

    def close(self) -> None:
        self._wake()
        for peer in list(self._streams):
            self._close(peer, "the connection was lost", tell=True)
        self.is_open = False

    def send(self, peer: int, message: messages.Message, body: Sequence[Chunk] = (), *, lazily: bool = False) -> None:
        self._spend(message)
        super().send(peer, message, body, lazily=lazily)

    def post(self, event: object) -> None:
        super().post(event)
        self._process.nudge()

    def next_event(self, timeout: float) -> object | None:
        if self._inbox.empty() and (timeout > 0 or self._idle_at == self._scheduler.now()):  # polling takes time too
            self._process.wait(timeout, is_listening=True)
        self._idle_at = self._scheduler.now() if self._inbox.empty() else 0.0
        event = super().next_event(0)
        if isinstance(event, Received):
            self._spend(event.message)
        return event

    def _spend(self, message: messages.Message) -> None:
        match message:
            case messages.Offer(layout=[_, *_] as entries):
                self._model = ModelFacts(tuple(entry.shape for entry in entries if entry.kind == "trained"), False)
            case messages.Orders():
                self._plan = message.plan
            case messages.Push() | messages.Update(is_echo=False) if self._model and self._plan:
                parts = 1 if message.fragment is None else self._model.fragments
                spec = self._plan.up if isinstance(message, messages.Push) else self._plan.down
                coding = self._coding_seconds(message, self._model, self._plan, spec)
                sleep((coding + costs.sending_seconds(self._model, spec)) / parts)

    def _coding_seconds(self, message: messages.Message, model: ModelFacts, plan: Plan, spec: str) -> float:
        return costs.coding_seconds(model, spec)

    def _poll(self) -> None:
        if self.is_open and not self._process.is_killed:
            self._check_peers(self._scheduler.now(), asleep=0.0)
            self._wake()
            self._scheduler.after(POLL_SECONDS, self._poll)

    def _wake(self) -> None:
        self._run_commands()
        self._send_all()

    def _transmit(self, peer: int, data: bytes) -> bool:
        if (route := self._routes.get(peer)) and not self._process.is_killed:
            deliver = functools.partial(route.far_end._arrive, route.far_peer, data)
            route.direction.carry(route.flow, costs.wire_bytes(len(data)), deliver)
        return True

    def _arrive(self, peer: int, data: bytes) -> None:
        if peer in self._streams and not self._process.is_killed:
            self._take_frame(peer, data)
            self._wake()

    def _on_closed(self, peer: int) -> None:
        del self._routes[peer]


class _ServerEnd(_End, ServerEnd):
    address = Address("127.0.0.1", 1)
    _encoded = 0  # the last version; every worker gets the same bytes

    def set_guests(self, guests: Mapping[bytes, str]) -> None:
        """Nobody here has a key."""

    def guest_of(self, peer: int) -> str | None:
        return None

    def _coding_seconds(self, message: messages.Message, model: ModelFacts, plan: Plan, spec: str) -> float:
        if not isinstance(message, messages.Update):
            return costs.adding_seconds(model, plan)
        is_new, self._encoded = message.version > self._encoded, max(self._encoded, message.version)
        return is_new * costs.closing_seconds(model, plan)


class _WorkerEnd(_End, WorkerEnd):
    def __init__(self, timeout: float, scheduler: Scheduler, wire: Wire, servers: Sequence[_ServerEnd]) -> None:
        super().__init__(messages.FROM_SERVER, timeout, scheduler)
        self._wire, self._servers = wire, servers

    def _poll(self) -> None:
        server = next((server for server in self._servers if server.is_open and not server._process.is_killed), None)
        if server and self.is_open and not self._streams and not self._process.is_killed:
            here, there, now = next(self._peer_ids), next(server._peer_ids), self._scheduler.now()
            self._routes[here] = _Route(self._wire.up, Flow(), server, there)
            server._routes[there] = _Route(self._wire.down, Flow(), self, here)
            server._open(there, limits.MAX_STRANGER_BYTES, now)
            self._open(here, limits.MAX_SERVER_HEADER_BYTES, now)
        super()._poll()


class SimulatedNetwork(Network):
    """As one machine sees it. Every address leads to the server."""

    def __init__(self, scheduler: Scheduler, host: str, wire: Wire, servers: list[_ServerEnd]) -> None:
        self._scheduler, self._host, self._wire, self._servers = scheduler, host, wire, servers

    def host_name(self) -> str:
        return self._host

    def listen(self, address: Address, timeout: float, keys: ServerKeys | None) -> ServerEnd:
        self._servers.append(_ServerEnd(messages.FROM_WORKER, timeout, self._scheduler))
        return self._servers[-1]

    def dial(self, address: Address, timeout: float, token: Token | None) -> WorkerEnd:
        return _WorkerEnd(timeout, self._scheduler, self._wire, self._servers)
