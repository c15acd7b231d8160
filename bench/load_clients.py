"""Light clients for load.py, all in one thread: the real protocol and payloads, with a timer for a model."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

import zmq

from gradwire.core.records import Figures, Memory
from gradwire.protocol import messages
from gradwire.protocol.stream import HEADER, Frame, Stream, frame, read_header
from gradwire.protocol.user_secret import own_keys

_PING_SECONDS = 1.0
_TICK_MS = 5


class Model:
    """What a client must know of the model in order to join and push."""

    def __init__(
        self, fingerprint: str, frozen_digest: str, payloads: Sequence[list[bytes]], last: list[bytes]
    ) -> None:
        """Each of the payloads has a part for each fragment. The `last` is the remainder."""
        self.fingerprint, self.frozen_digest, self.last = fingerprint, frozen_digest, last
        self.payloads = itertools.cycle(payloads)


class Client:
    """Keeps to a worker's rules for `local`: push after so many steps, with one push in flight."""

    def __init__(self, name: str, socket: zmq.Socket, model: Model, step_seconds: float) -> None:
        self.socket = socket
        self.version = self.restarts = 0
        self.has_ended = False
        self._name, self._model, self._step_seconds = name, model, step_seconds
        self._stream = Stream(2**40, time.monotonic())
        self._incarnation = ""
        self._orders: messages.Orders | None = None
        self._generation: int | None = None
        self._leases: deque[messages.Lease] = deque()
        self._step_ends: float | None = None
        self._unpushed: list[int] = []
        self._push_id = self._unreported = 0
        self._in_flight: set[int] = set()
        self._report_seconds, self._reported_at = 0.5, 0.0
        self._must_flush = False
        socket.send(frame(Frame.OPEN))
        self._send(messages.Knock())

    def read(self, now: float) -> None:
        with contextlib.suppress(zmq.Again):
            while not self.has_ended:
                data = self.socket.recv(zmq.NOBLOCK)
                if read_header(data)[1] == Frame.CLOSE:
                    raise RuntimeError(f"the server dropped {self._name}: {data[HEADER.size :].decode()}")
                if completed := self._stream.receive(data, now):
                    self._hear(messages.FROM_SERVER.decode(completed[1])[0])
        if self._stream.owes_ack:
            self._stream.acknowledge()
        self._flush()

    def tick(self, now: float) -> None:
        if self._orders is None or self._generation is None or self.has_ended:
            return
        if self._step_ends is not None and now >= self._step_ends:
            self._finish_step(self._generation)
        in_flight = bool(self._in_flight)
        if self._unpushed and (self._must_flush or (len(self._unpushed) >= self._orders.steps and not in_flight)):
            self._push(self._generation)
        if self._step_ends is None and self._leases and not (in_flight and len(self._unpushed) >= self._orders.ahead):
            self._step_ends = now + self._step_seconds
        if now - self._reported_at >= self._report_seconds:
            self._report(now)

    def _hear(self, message: messages.Message) -> None:
        match message:
            case messages.Offer():
                self._send(
                    messages.Join(self._name, self._name, self._model.fingerprint, self._model.frozen_digest, None, 0)
                )
            case messages.Welcome():
                self._incarnation = message.incarnation
            case messages.Contents():
                self._send(messages.Want(message.version, []))
            case messages.Pull(bytes_left=0):
                self.version, self._generation = message.version, None
                self._send(messages.Arrived(message.version, True))
            case messages.Update():
                self.version = message.version
                self._in_flight.discard(message.included)
                self._send(messages.Arrived(message.version, False))
            case messages.Restart():
                self.restarts += bool(self._push_id) and self._generation is not None
                self._generation, self._in_flight, self._step_ends, self._unpushed = message.generation, set(), None, []
                self._leases.clear()
                self._send(messages.Ready(message.generation))
            case messages.Orders():
                self._orders = message
            case messages.Lease() if message.generation == self._generation:
                self._leases.append(message)
            case messages.Flush(is_final=True):
                if self._generation is not None and self._push_id:
                    self._push(self._generation, is_final=True)
                self._send(messages.Flushed(self._generation or 0))
                self._generation = None
            case messages.Flush():
                self._must_flush = True
            case messages.RunFigures():
                self._report_seconds = message.report_seconds
            case messages.End():
                self._send(messages.Goodbye())
                self.has_ended = True
            case messages.Refusal():
                raise RuntimeError(f"the server refused {self._name}: {message.reason}")

    def _finish_step(self, generation: int) -> None:
        lease, self._step_ends = self._leases.popleft(), None
        self._unpushed.append(lease.number)
        self._unreported += 1
        self._send(
            messages.Computed(generation, lease.number, 1.0, lease.samples, self._step_seconds, {"accuracy": 0.5})
        )

    def _push(self, generation: int, is_final: bool = False) -> None:
        batches, weight, self._unpushed, self._must_flush = self._unpushed, len(self._unpushed), [], False
        for fragment, payload in enumerate(self._model.last if is_final else next(self._model.payloads)):
            self._push_id += 1
            self._in_flight.add(self._push_id)
            head = (self._incarnation, generation, self._push_id, self.version, [] if fragment else batches)
            self._send(messages.Push(*head, weight or 1, [], len(payload), [], fragment, is_final=is_final), payload)

    def _report(self, now: float) -> None:
        figures = Figures(compute_seconds=self._unreported * self._step_seconds)
        self._send(messages.Report(figures, Memory(), [1.0] * self._unreported))
        self._reported_at, self._unreported = now, 0
        if now - self._stream.last_pinged >= _PING_SECONDS:
            self._stream.ping(now)

    def _send(self, message: messages.Message, *body: bytes) -> None:
        self._stream.queue(message.lane, messages.encode(message, body), time.monotonic())
        self._flush()

    def _flush(self) -> None:
        for data in self._stream.frames_to_send():
            self.socket.send(data)


class Swarm:
    def __init__(self, clients: list[Client]) -> None:
        self.clients = clients
        self._by_socket = {client.socket: client for client in clients}
        self._poller = zmq.Poller()
        for client in clients:
            self._poller.register(client.socket, zmq.POLLIN)

    def turn(self) -> None:
        for socket, _ in self._poller.poll(_TICK_MS):
            self._by_socket[socket].read(time.monotonic())
        now = time.monotonic()
        for client in self.clients:
            client.tick(now)


@contextlib.contextmanager
def connected(address: str, count: int, model: Model, step_seconds: float) -> Iterator[Swarm]:
    context = zmq.Context()
    try:
        sockets = [context.socket(zmq.DEALER) for _ in range(count)]
        keys = own_keys()
        assert keys, "the server lets in its user by a secret in their config folder"
        for socket in sockets:
            keys.token.present_on(socket)
            socket.connect(f"tcp://{address}")
        yield Swarm([Client(f"client-{index}", socket, model, step_seconds) for index, socket in enumerate(sockets)])
    finally:
        context.destroy(linger=200)
