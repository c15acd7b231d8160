"""Whoever is connected: what they ask before admission, and what the coordinator cannot do with a worker's messages."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec

from gradwire.core import clock, events
from gradwire.core.errors import PeerError
from gradwire.core.job.bundle import Bundle
from gradwire.core.records import Figures, Snapshot, Transfer
from gradwire.core.tensors.raw import Buffer
from gradwire.core.text import printable
from gradwire.protocol import limits, messages
from gradwire.protocol.batches import decode_batch, encode_batch
from gradwire.protocol.endpoint import Closed, Opened, Received, ServerEnd
from gradwire.server.control.state.workers import WorkerState
from gradwire.server.job.shipping import code_message
from gradwire.server.network.connections import Connection
from gradwire.server.network.data_requests import DataRequests
from gradwire.server.network.owner import Owner
from gradwire.server.run.runtime import LaterView, Runtime
from gradwire.server.run.setup import RunSetup


class Peers:
    def __init__(
        self,
        setup: RunSetup,
        link: ServerEnd,
        owner: Owner,
        bundle: Bundle | None,
        record: Callable[[events.Event], None],
    ) -> None:
        self._setup, self._link, self._owner, self._bundle, self._record = setup, link, owner, bundle, record
        self._data = DataRequests(bundle.data if bundle and not bundle.obstacle else (), link)
        self.open: set[int] = set()
        self.admitted: dict[int, Connection] = {}
        self._with_later_view: dict[int, messages.Join] = {}  # while it is on its way
        self._answered: set[int] = set()  # a status or the code is sent once, against floods

    def note(self, event: Opened | Closed) -> None:
        peer = event.peer
        if isinstance(event, Opened):
            self.open.add(peer)
            return
        self.open.discard(peer)
        self._answered.discard(peer)
        self._data.forget(peer)
        self._with_later_view.pop(peer, None)
        if connection := self.admitted.pop(peer, None):
            self._record(connection.network_event(Figures()))

    def drop_all(self, reason: str) -> None:
        for peer in self.open:
            self._link.drop(peer, reason)

    def tell_status(self, peer: int, snapshot: Snapshot) -> None:
        if peer in self._answered:
            self._link.drop(peer, "it asked for the status again")
        else:
            self._answered.add(peer)
            self._link.send(peer, messages.Status(), [msgspec.msgpack.encode(snapshot)])

    def send_files(self, peer: int, request: messages.WantCode | messages.WantData) -> None:
        """Also before the run has a model."""
        try:
            if peer in self.admitted or (isinstance(request, messages.WantCode) and peer in self._answered):
                raise PeerError("it asked for the files again")
            if isinstance(request, messages.WantData):
                self._data.answer(peer, request)
            else:
                self._answered.add(peer)
                self._link.send(peer, *code_message(self._owner.bundle_for(peer, self._bundle)))
        except PeerError as error:
            self._link.drop(peer, str(error))

    def hear(self, event: Received, runtime: Runtime) -> None:
        try:
            if connection := self.admitted.get(event.peer):
                self._hear_worker(runtime, connection, event.message, event.body)
            else:
                self._hear_stranger(runtime, event.peer, event.message, event.body)
        except PeerError as error:
            self._link.drop(event.peer, str(error))

    def tell_workers(self, message: messages.Message, body: Sequence[Buffer] = ()) -> None:
        for peer in self.admitted:
            self._link.send(peer, message, body)

    def time_links(self) -> None:
        for peer, connection in self.admitted.items():
            connection.time_link()
            if self._link.is_transferring(peer):
                connection.worker.timing.note_activity(clock.now())

    def record_traffic(self) -> None:
        for connection in self.admitted.values():
            self._record(connection.network_event(Figures()))

    def transfers(self, runtime: Runtime) -> list[Transfer]:
        transfers = [pull for connection in self.admitted.values() if (pull := connection.pull_progress())]
        parts = len(self._setup.model.fragments.parts) if runtime.coordinator.plan.payload == "change" else 1
        for worker in runtime.coordinator.lifecycle.awaited:
            if arriving := self._link.arriving(worker.peer, messages.Lane.MODEL):
                done, size = arriving
                what = f"{worker.name} sends its remainder"
                transfers.append(Transfer(what, worker.pushes.final * size + done, parts * size))
        return transfers

    def _hear_stranger(self, runtime: Runtime, peer: int, message: messages.Message, body: memoryview) -> None:
        if isinstance(message, messages.Knock):
            self._link.send(peer, self._setup.offer)
        elif isinstance(message, messages.Join):
            self._admit(runtime, peer, message)
        elif isinstance(message, messages.LostView) and (request := self._with_later_view.pop(peer, None)):
            self._recover(runtime, peer, request, message, body)
        elif not isinstance(message, messages.Propose):  # which the real offer has overtaken
            self._link.drop(peer, f"a {type(message).__name__} came before admission")

    def _admit(self, runtime: Runtime, peer: int, request: messages.Join) -> None:
        guest, model, coordinator = self._link.guest_of(peer), self._setup.model, runtime.coordinator
        if self._owner.is_revoked(guest):
            self._link.send(peer, messages.Refusal("the run's owner has revoked this invitation", is_final=True))
        elif self._has_later_view(runtime, request):
            self._with_later_view[peer] = request
            self._link.raise_limit(peer, limits.payload_limit(2 * model.layout.pull_bytes()))
            self._link.send(peer, messages.WantView())
        elif (traffic := self._link.traffic(peer)) and (worker := coordinator.join(peer, request, clock.now(), guest)):
            self._link.raise_limit(peer, limits.payload_limit(2 * model.layout.whole_bytes))
            self.admitted[peer] = Connection(worker, traffic)
            if model.extra or model.attributes:
                coordinator.outbox.send(peer, messages.Extra(model.attributes), [encode_batch(model.extra)])

    def _has_later_view(self, runtime: Runtime, request: messages.Join) -> bool:
        is_of_this_model = request.layout_fingerprint == self._setup.model.layout.fingerprint
        done = request.loop.done if is_of_this_model else 0
        return runtime.coordinator.is_behind(request.version, done)

    def _recover(
        self, runtime: Runtime, peer: int, request: messages.Join, view: messages.LostView, body: memoryview
    ) -> None:
        if runtime.coordinator.is_behind(view.version, view.bookmark.done):
            runtime.take_later_view(LaterView(printable(request.name), view, body))
        else:  # another script was quicker
            raise PeerError("the server has its weights back")

    def _hear_worker(
        self, runtime: Runtime, connection: Connection, message: messages.Message, body: memoryview
    ) -> None:
        setup, coordinator, worker, now = self._setup, runtime.coordinator, connection.worker, clock.now()
        match message:
            case messages.Probed():
                connection.time_link()
                coordinator.note_probe(worker, message.seconds, connection.traffic.arrivals.last_probe[1], now)
                return
            case _ if coordinator.workers.by_peer.get(worker.peer) is not worker:
                return
            case messages.Extra():
                state = decode_batch(body)
                if not isinstance(state, dict) or not all(str(key).endswith("_extra_state") for key in state):
                    raise PeerError("its extra state is malformed")
                setup.model.take_extra(state)
            case messages.Changed():
                runtime.hear_of_change(message, body)
            case _ if setup.job and messages.needs_own_loop(message, body):
                raise PeerError(f"a worker of a job has no use for this {type(message).__name__}")
            case messages.Flushed() if len(body):
                setup.model.note_digits(worker.id, body)
            case messages.Validated() | messages.BestWeights():
                self._hear_of_validation(runtime, worker, message, body)
        coordinator.hear(worker.peer, message, body, now)

    def _hear_of_validation(
        self, runtime: Runtime, worker: WorkerState, message: messages.Message, body: memoryview
    ) -> None:
        if isinstance(message, messages.Validated):
            self._link.send(worker.peer, messages.Judged(runtime.reported.judge(worker, message, self.admitted)))
        else:
            runtime.reported.take_weights(worker, body)
            self._link.send(worker.peer, messages.Kept())

    def hear_report(self, runtime: Runtime, peer: int, report: messages.Report, run: Snapshot) -> None:
        connection = self.admitted[peer]
        connection.time_link(report.bursts)
        connection.worker.timing.note_load(report.busy_cores)
        if pushes := connection.new_pushes:
            seconds = report.figures.encode_seconds + report.figures.decode_seconds
            runtime.coordinator.replanner.note_worker_codecs(connection.worker, seconds, pushes)
        for event in connection.events_of(report, self._setup.model.layout.trained):
            self._record(event)
        if figures := connection.run_figures(run, self._setup.settings.report_every, clock.now()):
            self._link.send(connection.worker.peer, figures, lazily=True)
