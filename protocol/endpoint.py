"""One end of the link, whatever carries its frames: messages go in, and events come out of its inbox."""

from __future__ import annotations

import itertools
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.settings.address import Address
from gradwire.core.tensors.spool import Chunk
from gradwire.core.text import printable
from gradwire.protocol import limits, messages, obstacles
from gradwire.protocol.arrivals import filler
from gradwire.protocol.messages import Arrived, Lane, Message, Probe, Probed, Pull, Update
from gradwire.protocol.stream import HEADER, Frame, Stream, Traffic, frame, read_header

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Opened:
    peer: int


@dataclass(frozen=True)
class Received:
    peer: int
    message: Message
    body: memoryview
    size: int
    prepared: Any = None  # what `Endpoint.prepare` returned for it


@dataclass(frozen=True)
class Closed:
    peer: int
    reason: str
    traffic: Traffic


class Endpoint(ABC):
    """A peer is one connection; a reconnection is a new peer. An event that is an exception means the end."""

    def __init__(self, decoder: messages.Decoder, timeout: float) -> None:
        # Runs on the link's thread, so that slow work on a message can start while the owner is busy.
        self.prepare: Callable[[Message, memoryview], object] | None = None
        self._decoder = decoder
        self._timeout = timeout
        self._streams: dict[int, Stream] = {}
        self._peer_ids = itertools.count(1)
        self._commands: deque[Callable[[], None]] = deque()
        self._to_flush: set[int] = set()
        self._owed_acks: set[int] = set()
        self._inbox_bytes = limits.INBOX_BYTES
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._bytes_put = self._bytes_taken = 0  # each written by one thread only

    @abstractmethod
    def start(self) -> None: ...

    def limit_inbox(self, most_bytes: int) -> None:
        """Beyond that, uploads take turns."""
        self._inbox_bytes = most_bytes

    @abstractmethod
    def close(self) -> None: ...

    def send(self, peer: int, message: Message, body: Sequence[Chunk] = (), *, lazily: bool = False) -> None:
        """The body must not change afterwards. A lazy message waits up to 0.1 s for the next, which saves a wake-up."""
        chunks = messages.encode(message, body)
        self._submit(lambda: self._queue(peer, message, chunks), wake=not lazily)

    def drop(self, peer: int, reason: str) -> None:
        self._submit(lambda: self._close(peer, reason, tell=True))

    def raise_limit(self, peer: int, size: int) -> None:
        if stream := self._streams.get(peer):
            stream.size_limit = size

    def traffic(self, peer: int) -> Traffic | None:
        return stream.traffic if (stream := self._streams.get(peer)) else None

    def is_transferring(self, peer: int) -> bool:
        return stream.is_transferring if (stream := self._streams.get(peer)) else False

    def arriving(self, peer: int, lane: Lane) -> tuple[int, int] | None:
        return stream.arriving(lane) if (stream := self._streams.get(peer)) else None

    def post(self, event: object) -> None:
        """Put an event of the owner's among the link's, from any thread or a signal handler."""
        self._inbox.put(event)

    def next_event(self, timeout: float) -> object | None:
        timeout = min(timeout, threading.TIMEOUT_MAX)
        try:
            event: object = self._inbox.get(timeout=timeout) if timeout > 0 else self._inbox.get_nowait()
        except queue.Empty:
            return None
        if isinstance(event, Received):
            self._bytes_taken += event.size
            if self._owed_acks:
                self._submit(lambda: None)
        return event

    @abstractmethod
    def _wake(self) -> None:
        """Have `_run_commands` and `_send_all` called soon."""

    @abstractmethod
    def _transmit(self, peer: int, data: bytes) -> bool:
        """False if the connection is lost."""

    @abstractmethod
    def _on_closed(self, peer: int) -> None: ...

    def _on_message(self, peer: int, message: Message) -> None:  # noqa: B027 (only a worker's end answers by itself)
        """Runs on the link's thread, before the owner sees the message."""

    def _on_malformed(self, peer: int, cause: str) -> None:
        self._close(peer, cause, tell=True)

    def _submit(self, command: Callable[[], None], wake: bool = True) -> None:
        self._commands.append(command)
        if wake:
            self._wake()

    def _run_commands(self) -> None:
        while self._commands:
            self._commands.popleft()()

    def _send_all(self) -> None:
        self._acknowledge()
        while self._to_flush:
            self._flush(self._to_flush.pop())

    def _open(self, peer: int, size_limit: int, now: float) -> None:
        self._streams[peer] = Stream(size_limit, now)
        self._streams[peer].ping(now)
        self._to_flush.add(peer)
        self.post(Opened(peer))

    def _queue(self, peer: int, message: Message, chunks: Sequence[Chunk]) -> None:
        if stream := self._streams.get(peer):
            stream.queue(message.lane, chunks, clock.now())
            self._to_flush.add(peer)

    def _flush(self, peer: int) -> None:
        frames = self._streams[peer].frames_to_send() if peer in self._streams else ()
        if not all(self._transmit(peer, data) for data in frames):
            self._close(peer, "the connection was lost")

    def _close(self, peer: int, reason: str, tell: bool = False) -> None:
        if tell:
            self._flush(peer)
        if (stream := self._streams.pop(peer, None)) is None:
            return
        if tell:
            self._transmit(peer, frame(Frame.CLOSE, reason.encode()))
        self._owed_acks.discard(peer)
        self._on_closed(peer)
        self.post(Closed(peer, reason, stream.traffic))

    def _take_frame(self, peer: int, data: bytes) -> None:
        stream = self._streams[peer]
        try:
            if read_header(data)[1] == Frame.CLOSE:
                self._close(peer, printable(data[HEADER.size :][:1000].decode(errors="replace")))
                return
            if completed := stream.receive(data, clock.now()):
                lane, content = completed
                message, body = self._decoder.decode(content)
                if message.lane != lane:
                    raise PeerError(f"a {type(message).__name__} came in the wrong lane")
                self._on_message(peer, message)
                self._bytes_put += len(content)
                prepared = prepare(message, body) if (prepare := self.prepare) else None
                self.post(Received(peer, message, body, len(content), prepared))
        except PeerError as error:
            self._on_malformed(peer, printable(str(error)))
            return
        self._to_flush.add(peer)
        if stream.owes_ack:
            self._owed_acks.add(peer)

    def _acknowledge(self) -> None:
        """Past the memory budget only the upload nearest its end goes on, however many peers there are."""
        if not self._owed_acks:
            return
        waiting = self._bytes_put - self._bytes_taken
        partial = {peer: stream.partial_bytes for peer, stream in self._streams.items()}
        allowed = set(self._owed_acks)
        if waiting + sum(partial.values()) > self._inbox_bytes:
            allowed &= set() if waiting else {max(partial, key=partial.__getitem__)}
        for peer in allowed:
            self._streams[peer].acknowledge()
        self._owed_acks -= allowed
        self._to_flush |= allowed

    def _check_peers(self, now: float, asleep: float) -> None:
        for peer, stream in list(self._streams.items()):
            stream.last_heard = min(now, stream.last_heard + asleep)  # our own suspension is not their silence
            if now - stream.last_heard > self._timeout:
                self._close(peer, f"silent for {self._timeout:g} s", tell=True)
            elif now - stream.last_pinged >= min(1.0, self._timeout / 5):
                stream.ping(now)
                self._to_flush.add(peer)


class ServerEnd(Endpoint):
    address: Address

    def _check_peers(self, now: float, asleep: float) -> None:
        super()._check_peers(now, asleep)
        for peer, stream in self._streams.items():
            if stream.window != (window := limits.window_bytes(self._inbox_bytes, len(self._streams))):
                stream.set_window(window)
                self._to_flush.add(peer)
                self._owed_acks |= {peer} if stream.owes_ack else set()

    @abstractmethod
    def set_guests(self, guests: Mapping[bytes, str]) -> None:
        """Replace the further public keys that may open a session, and their names. Open sessions go on."""

    @abstractmethod
    def guest_of(self, peer: int) -> str | None:
        """The name that the peer proved by its key, from its `Opened` until its `Closed` is taken."""


class WorkerEnd(Endpoint):
    obstacle = obstacles.SILENT  # why it has no server

    def _on_message(self, peer: int, message: Message) -> None:
        if isinstance(message, Update) or (isinstance(message, Pull) and not message.bytes_left):
            # From here, so that a long step does not hold up the next update.
            receipt = Arrived(message.version, isinstance(message, Pull))
            self._queue(peer, receipt, messages.encode(receipt))
        elif isinstance(message, Probe):
            size, seconds = self._streams[peer].traffic.arrivals.last_probe
            answer = Probed(seconds)
            self._queue(peer, answer, messages.encode(answer, [filler(min(size, limits.MAX_PROBE_BYTES))]))
