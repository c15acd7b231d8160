"""The thread that owns a ZeroMQ socket. Other threads hand it messages and take events from its inbox."""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from gradwire.core.errors import PeerError
from gradwire.core.model.tensors import Buffer
from gradwire.core.text import printable
from gradwire.protocol import limits, messages
from gradwire.protocol.backlog import Backlog
from gradwire.protocol.messages import Lane, Message
from gradwire.protocol.stream import HEADER, MAX_FRAME_BYTES, Frame, Stream, Traffic, frame, read_header

_POLL_SECONDS = 0.1
_LINGER_MS = 300
_FRAMES_PER_TURN = 256
_MAX_QUEUED_FRAMES = 100_000  # the window bounds the bytes


@dataclass(frozen=True)
class Opened:
    peer: int


@dataclass(frozen=True)
class Received:
    peer: int
    message: Message
    body: memoryview
    size: int
    prepared: Any = None  # what `Link.prepare` returned for it


@dataclass(frozen=True)
class Closed:
    peer: int
    reason: str
    traffic: Traffic


class Link:
    """What the server's and the worker's ends share. A peer is one connection; a reconnection is a new peer.

    An event that is an exception means that the link cannot go on.
    """

    def __init__(self, decoder: messages.Decoder, timeout: float) -> None:
        # Runs on the link's thread, so that slow work on a message can start while the owner is busy.
        self.prepare: Callable[[Message, memoryview], object] | None = None
        self._decoder = decoder
        self._timeout = timeout
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._streams: dict[int, Stream] = {}
        self._backlog = Backlog()
        self._peer_ids = itertools.count(1)
        self._commands: deque[Callable[[], None]] = deque()
        self._to_flush: set[int] = set()
        self._owed_acks: set[int] = set()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._bytes_put = self._bytes_taken = 0  # each written by one thread only
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        self._running = True
        self._thread = threading.Thread(target=self._run, name="gradwire-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, peer: int, message: Message, body: Sequence[Buffer] = (), *, lazily: bool = False) -> None:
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

    def close(self) -> None:
        if self._thread.is_alive():
            self._submit(lambda: setattr(self, "_running", False))
            self._thread.join()
        self._context.destroy(linger=_LINGER_MS)
        self._wake_reader.close()
        self._wake_writer.close()

    def _transmit(self, peer: int, data: bytes) -> None:
        raise NotImplementedError

    def _serve_sockets(self, ready: dict[Any, int], now: float) -> None:
        raise NotImplementedError

    def _on_closed(self, peer: int) -> None:
        raise NotImplementedError

    def _peers_on(self, descriptor: int) -> list[int]:
        """A worker's end has one connection at a time."""
        return list(self._streams)

    def _on_message(self, peer: int, message: Message) -> None:
        """Runs on the link's thread, before the owner sees the message."""

    def _on_malformed(self, peer: int, cause: str) -> None:
        self._close(peer, cause, tell=True)

    def _new_socket(self, kind: int) -> zmq.Socket[bytes]:
        created: zmq.Socket[bytes] = self._context.socket(kind)
        created.setsockopt(zmq.LINGER, _LINGER_MS)
        created.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        created.setsockopt(zmq.SNDHWM, _MAX_QUEUED_FRAMES)
        return created

    def _submit(self, command: Callable[[], None], wake: bool = True) -> None:
        self._commands.append(command)
        if wake:
            with contextlib.suppress(OSError):  # full, so the thread is due to wake; or closed
                self._wake_writer.send(b"\0")

    def _run(self) -> None:
        checked = time.monotonic()
        try:
            while self._running:
                ready: dict[Any, int] = dict(self._poller.poll(int(_POLL_SECONDS * 1000)))
                if self._wake_reader.fileno() in ready:
                    self._wake_reader.recv(4096)
                while self._commands:
                    self._commands.popleft()()
                now = time.monotonic()
                self._serve_sockets(ready, now)
                if now - checked >= _POLL_SECONDS:
                    self._check_peers(now, asleep=now - checked if now - checked > 10 * _POLL_SECONDS else 0.0)
                    checked = now
                self._acknowledge()
                while self._to_flush:
                    self._flush(self._to_flush.pop())
        except Exception as error:
            self.post(error)

    def _open(self, peer: int, size_limit: int, now: float) -> None:
        self._streams[peer] = Stream(size_limit, now)
        self._streams[peer].ping(now)
        self._to_flush.add(peer)
        self.post(Opened(peer))

    def _queue(self, peer: int, message: Message, chunks: Sequence[Buffer]) -> None:
        if stream := self._streams.get(peer):
            stream.queue(message.lane, chunks, time.monotonic())
            self._to_flush.add(peer)

    def _flush(self, peer: int) -> None:
        try:
            for data in self._streams[peer].frames_to_send() if peer in self._streams else ():
                self._transmit(peer, data)
        except zmq.ZMQError:
            self._close(peer, "the connection was lost")

    def _close(self, peer: int, reason: str, tell: bool = False) -> None:
        if tell:
            self._flush(peer)
        if (stream := self._streams.pop(peer, None)) is None:
            return
        if tell:
            with contextlib.suppress(zmq.ZMQError):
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
            if completed := stream.receive(data, time.monotonic()):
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
        if waiting + sum(partial.values()) > limits.INBOX_BYTES:
            allowed &= set() if waiting else {max(partial, key=partial.__getitem__)}
        for peer in allowed:
            self._streams[peer].acknowledge()
        self._owed_acks -= allowed
        self._to_flush |= allowed

    def _check_peers(self, now: float, asleep: float) -> None:
        for descriptor in self._backlog.cut_overfull():
            for peer in self._peers_on(descriptor):
                self._on_malformed(peer, "a message has no end")
        for peer, stream in list(self._streams.items()):
            stream.last_heard = min(now, stream.last_heard + asleep)  # our own suspension is not their silence
            if now - stream.last_heard > self._timeout:
                self._close(peer, f"silent for {self._timeout:g} s", tell=True)
            elif now - stream.last_pinged >= min(1.0, self._timeout / 5):
                stream.ping(now)
                self._to_flush.add(peer)


def waiting_frames(source: zmq.Socket[bytes], routed: bool = False) -> Iterator[tuple[bytes, zmq.Frame, bytes]]:
    """Some of what the socket holds: route, origin and data. Further parts make a message unreadable, not larger."""
    with contextlib.suppress(zmq.Again):
        for _ in range(_FRAMES_PER_TURN):
            if source.closed:
                return
            route = source.recv(zmq.NOBLOCK) if routed else b""
            origin = part = source.recv(zmq.NOBLOCK, copy=False)  # only a frame knows its connection
            while part.more:
                part = source.recv(zmq.NOBLOCK, copy=False)
            yield route, origin, origin.bytes if part is origin else b""
