"""One connection's frames: pieces, lanes, the window and its measurements. No socket and no clock.

ZeroMQ's own heartbeats and high-water marks count whole messages, which suits neither slow links nor large tensors.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from gradwire.core.errors import PeerError
from gradwire.core.tensors.raw import Buffer
from gradwire.core.tensors.spool import Chunk, bytes_in, pieces_in
from gradwire.protocol.arrivals import Arrivals
from gradwire.protocol.limits import LEAST_WINDOW_BYTES, PIECE_BYTES, PROTOCOL_VERSION, WINDOW_BYTES
from gradwire.protocol.messages import Lane

# The header and the CLOSE frame must stay as they are in every version, so that any two can tell each other apart.
HEADER = struct.Struct("<2sHBB")
MAGIC = b"GW"
MAX_FRAME_BYTES = PIECE_BYTES + 1024
_COUNT = struct.Struct("<Q")
_TIME = struct.Struct("<d")
_SMALL_BYTES = 4096


class Frame(IntEnum):
    CLOSE = 0
    OPEN = 1
    WHOLE = 2  # a small message
    START = 3  # a large message's size; its pieces follow
    PIECE = 4
    ACK = 5
    PING = 6
    PONG = 7
    TIMED_WHOLE = 8  # these two begin with the time at which the message was queued
    TIMED_START = 9
    WINDOW = 10  # the server's word on the window, in both directions


_UNTIMED: dict[int, int] = {Frame.TIMED_WHOLE: Frame.WHOLE, Frame.TIMED_START: Frame.START}


def frame(kind: Frame, *content: Buffer, lane: int = 0) -> bytes:
    return b"".join([HEADER.pack(MAGIC, PROTOCOL_VERSION, kind, lane), *content])


def read_header(data: Buffer) -> tuple[int, int, int]:
    """(version, kind, lane)"""
    if len(data) < HEADER.size or data[:2] != MAGIC:
        raise PeerError("the peer does not speak gradwire's protocol")
    _, version, kind, lane = HEADER.unpack_from(data)
    return version, kind, lane


@dataclass
class Traffic:
    """Bytes by lane, frame headers included, and what they showed of the link."""

    sent: list[int] = field(default_factory=lambda: [0] * len(Lane))
    received: list[int] = field(default_factory=lambda: [0] * len(Lane))
    arrivals: Arrivals = field(default_factory=Arrivals)
    round_trip: float | None = None
    unconfirmed: int = 0  # sent bytes that the peer has not acknowledged

    def confirmed(self, lane: Lane) -> int:
        """At least so many of the lane's bytes have arrived."""
        return self.sent[lane] - self.unconfirmed


class Stream:
    def __init__(self, size_limit: int, now: float) -> None:
        self.size_limit = size_limit
        self.traffic, self.window = Traffic(), WINDOW_BYTES
        self.last_heard = now
        self.last_pinged = -float("inf")
        self._replies: deque[bytes] = deque()
        self._outgoing: list[deque[Iterator[bytes]]] = [deque() for _ in Lane]
        self._partial: dict[int, tuple[int, bytearray]] = {}
        self._sent = self._acknowledged = self._received = self._granted = 0
        self._round_trips: deque[float] = deque(maxlen=16)
        self._queued_at: dict[int, float | None] = {}  # by lane, on the peer's clock

    @property
    def partial_bytes(self) -> int:
        return sum(len(content) for _, content in list(self._partial.values()))

    @property
    def is_transferring(self) -> bool:
        """Whether a message from the peer, or a batch for it, is on its way."""
        return bool(self._partial or self._outgoing[Lane.DATA])

    def arriving(self, lane: Lane) -> tuple[int, int] | None:
        """The bytes that have come of a large message, and its size."""
        partial = self._partial.get(lane)
        return (len(partial[1]), partial[0]) if partial else None

    @property
    def owes_ack(self) -> bool:
        return self._received - self._granted >= self.window // 4

    def queue(self, lane: Lane, chunks: Sequence[Chunk], now: float | None = None) -> None:
        """With the time, the peer measures the link by this message."""
        self._outgoing[lane].append(_frames(lane, chunks, None if lane == Lane.CONTROL else now))

    def ping(self, now: float) -> None:
        self.last_pinged = now
        if self._partial and not self.owes_ack:  # so that the sender can show its progress
            self.acknowledge()
        self._replies.append(frame(Frame.PING, _TIME.pack(now)))

    def acknowledge(self) -> None:
        self._granted = self._received
        self._replies.append(frame(Frame.ACK, _COUNT.pack(self._granted)))

    def set_window(self, window: int) -> None:
        self.window = window
        self._replies.append(frame(Frame.WINDOW, _COUNT.pack(window)))

    def frames_to_send(self) -> Iterator[bytes]:
        """Lanes take turns by the piece, so that a large update does not starve the batches."""
        while self._replies:
            reply = self._replies.popleft()
            self.traffic.sent[Lane.CONTROL] += len(reply)
            yield reply
        while any(self._outgoing):
            for lane, messages in enumerate(self._outgoing):
                if self._sent - self._acknowledged >= self.window:
                    return
                if messages and (piece := next(messages[0], None)) is not None:
                    self._sent += len(piece)
                    self.traffic.unconfirmed = self._sent - self._acknowledged
                    self.traffic.sent[lane] += len(piece)
                    yield piece
                elif messages:
                    messages.popleft()
                if self._outgoing[Lane.CONTROL]:
                    break  # control goes first

    def receive(self, data: Buffer, now: float) -> tuple[Lane, Buffer] | None:
        """Take one frame, and return the message that it completes."""
        _, kind, lane = read_header(data)
        if lane >= len(Lane):
            raise PeerError(f"a frame names lane {lane}")
        content = memoryview(data)[HEADER.size :]
        self.last_heard = now
        self.traffic.received[lane] += len(data)
        if kind in _UNTIMED:
            kind, self._queued_at[lane] = _UNTIMED[kind], _unpack(_TIME, content[: _TIME.size])
            content = content[_TIME.size :]
        elif kind in (Frame.WHOLE, Frame.START):
            self._queued_at[lane] = None
        if kind not in (Frame.WHOLE, Frame.START, Frame.PIECE):
            self._receive_signal(kind, content, now)
            return None
        self._received += len(data)
        if self._received - self._granted > WINDOW_BYTES + MAX_FRAME_BYTES:
            raise PeerError("the peer sent more than its window")
        if (kind == Frame.PIECE) != (lane in self._partial):
            raise PeerError("the pieces of a message are out of order")
        if (queued_at := self._queued_at.get(lane)) is not None:
            if kind == Frame.START:
                self.traffic.arrivals.note_signal(queued_at, now)
            self.traffic.arrivals.note_bytes(len(data), queued_at, now)
        if kind == Frame.PIECE:
            return self._receive_piece(Lane(lane), content, now)
        size = len(content) if kind == Frame.WHOLE else int(_unpack(_COUNT, content))
        if size > self.size_limit:
            raise PeerError(f"a message of {size} bytes is past the limit of {self.size_limit}")
        if kind == Frame.WHOLE:
            return Lane(lane), content
        self._partial[lane] = (size, bytearray())  # it grows with what really comes, not with what was declared
        return None

    def _receive_piece(self, lane: Lane, piece: memoryview, now: float) -> tuple[Lane, Buffer] | None:
        size, content = self._partial[lane]
        content += piece
        if len(content) > size:
            raise PeerError("a message is longer than it declared")
        if len(content) < size:
            return None
        if lane == Lane.PROBE and (queued_at := self._queued_at[lane]) is not None:
            self.traffic.arrivals.note_probe(size, queued_at, now)
        return lane, self._partial.pop(lane)[1]

    def _receive_signal(self, kind: int, content: memoryview, now: float) -> None:
        if kind == Frame.ACK:
            self._acknowledged = min(self._sent, int(_unpack(_COUNT, content)))
            self.traffic.unconfirmed = self._sent - self._acknowledged
        elif kind == Frame.WINDOW:
            self.window = min(WINDOW_BYTES, max(LEAST_WINDOW_BYTES, int(_unpack(_COUNT, content))))
        elif kind == Frame.PING:
            self.traffic.arrivals.note_signal(_unpack(_TIME, content), now)
            self._replies.append(frame(Frame.PONG, content))
        elif kind == Frame.PONG:
            if 0 <= (seconds := now - _unpack(_TIME, content)) < 3600:  # our own clock, echoed
                self._round_trips.append(seconds)
                self.traffic.round_trip = min(self._round_trips)
        else:
            raise PeerError(f"an unexpected frame of kind {kind}")


def _unpack(form: struct.Struct, content: memoryview) -> float:
    if len(content) != form.size:
        raise PeerError("a frame has the wrong length")
    value: float = form.unpack(content)[0]
    if not abs(value) < 2.0**64:
        raise PeerError("a frame holds an impossible time")
    return value


def _frames(lane: Lane, chunks: Sequence[Chunk], now: float | None) -> Iterator[bytes]:
    whole, start = (Frame.WHOLE, Frame.START) if now is None else (Frame.TIMED_WHOLE, Frame.TIMED_START)
    stamp = b"" if now is None else _TIME.pack(now)
    size = sum(map(len, chunks))
    if size <= _SMALL_BYTES:
        yield frame(whole, stamp, *map(bytes_in, chunks), lane=lane)
        return
    yield frame(start, stamp, _COUNT.pack(size), lane=lane)
    gathered: list[memoryview] = []
    room = PIECE_BYTES
    for rest in (memoryview(piece) for chunk in chunks for piece in pieces_in(chunk, PIECE_BYTES)):
        while len(rest) >= room:
            yield frame(Frame.PIECE, *gathered, rest[:room], lane=lane)
            gathered, rest, room = [], rest[room:], PIECE_BYTES
        gathered.append(rest)
        room -= len(rest)
    if room < PIECE_BYTES:
        yield frame(Frame.PIECE, *gathered, lane=lane)
