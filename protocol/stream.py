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
from gradwire.core.tensors import Buffer
from gradwire.protocol.limits import PIECE_BYTES, PROTOCOL_VERSION, WINDOW_BYTES
from gradwire.protocol.messages import Lane

# The header and the CLOSE frame must stay as they are in every version, so that any two can tell each other apart.
HEADER = struct.Struct("<2sHBB")
MAGIC = b"GW"
MAX_FRAME_BYTES = PIECE_BYTES + 1024
_COUNT = struct.Struct("<Q")
_TIME = struct.Struct("<d")
_SMALL_BYTES = 4096
_ACK_BYTES = WINDOW_BYTES // 4
_RATE_HALF_LIFE_SECONDS = 2.0


class Frame(IntEnum):
    CLOSE = 0
    OPEN = 1
    WHOLE = 2  # a small message
    START = 3  # a large message's size; its pieces follow
    PIECE = 4
    ACK = 5
    PING = 6
    PONG = 7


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
    receiving_seconds: float = 0.0
    receive_rate: float | None = None  # bytes a second while a message was arriving
    round_trip: float | None = None


class Stream:
    def __init__(self, size_limit: int, now: float) -> None:
        self.size_limit = size_limit
        self.traffic = Traffic()
        self.last_heard = now
        self.last_pinged = -float("inf")
        self._replies: deque[bytes] = deque()
        self._outgoing: list[deque[Iterator[bytes]]] = [deque() for _ in Lane]
        self._partial: dict[int, tuple[int, bytearray]] = {}
        self._sent = self._acknowledged = self._received = self._granted = 0
        self._round_trips: deque[float] = deque(maxlen=16)
        self._last_piece_at = now
        self._recent_bytes = self._recent_seconds = 0.0

    @property
    def partial_bytes(self) -> int:
        return sum(len(content) for _, content in list(self._partial.values()))

    @property
    def is_transferring(self) -> bool:
        """Whether a message from the peer, or a batch for it, is on its way."""
        return bool(self._partial or self._outgoing[Lane.DATA])

    @property
    def owes_ack(self) -> bool:
        return self._received - self._granted >= _ACK_BYTES

    def queue(self, lane: Lane, chunks: Sequence[Buffer]) -> None:
        self._outgoing[lane].append(_frames(lane, chunks))

    def ping(self, now: float) -> None:
        self.last_pinged = now
        self._replies.append(frame(Frame.PING, _TIME.pack(now)))

    def acknowledge(self) -> None:
        self._granted = self._received
        self._replies.append(frame(Frame.ACK, _COUNT.pack(self._granted)))

    def frames_to_send(self) -> Iterator[bytes]:
        """Lanes take turns by the piece, so that a large update does not starve the batches."""
        while self._replies:
            reply = self._replies.popleft()
            self.traffic.sent[Lane.CONTROL] += len(reply)
            yield reply
        while any(self._outgoing):
            for lane, messages in enumerate(self._outgoing):
                if self._sent - self._acknowledged >= WINDOW_BYTES:
                    return
                if messages and (piece := next(messages[0], None)) is not None:
                    self._sent += len(piece)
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
        if kind not in (Frame.WHOLE, Frame.START, Frame.PIECE):
            self._receive_signal(kind, content, now)
            return None
        self._received += len(data)
        if self._received - self._granted > WINDOW_BYTES + MAX_FRAME_BYTES:
            raise PeerError("the peer sent more than its window")
        if (kind == Frame.PIECE) != (lane in self._partial):
            raise PeerError("the pieces of a message are out of order")
        if self._partial:
            self._measure_rate(len(data), now)
        self._last_piece_at = now
        if kind == Frame.PIECE:
            return self._receive_piece(Lane(lane), content)
        size = len(content) if kind == Frame.WHOLE else int(_unpack(_COUNT, content))
        if size > self.size_limit:
            raise PeerError(f"a message of {size} bytes is past the limit of {self.size_limit}")
        if kind == Frame.WHOLE:
            return Lane(lane), content
        self._partial[lane] = (size, bytearray())  # it grows with what really comes, not with what was declared
        return None

    def _receive_piece(self, lane: Lane, piece: memoryview) -> tuple[Lane, Buffer] | None:
        size, content = self._partial[lane]
        content += piece
        if len(content) > size:
            raise PeerError("a message is longer than it declared")
        return (lane, self._partial.pop(lane)[1]) if len(content) == size else None

    def _receive_signal(self, kind: int, content: memoryview, now: float) -> None:
        if kind == Frame.ACK:
            self._acknowledged = min(self._sent, int(_unpack(_COUNT, content)))
        elif kind == Frame.PING:
            self._replies.append(frame(Frame.PONG, _TIME.pack(_unpack(_TIME, content))))
        elif kind == Frame.PONG:
            if 0 <= (seconds := now - _unpack(_TIME, content)) < 3600:  # our own clock, echoed
                self._round_trips.append(seconds)
                self.traffic.round_trip = min(self._round_trips)
        else:
            raise PeerError(f"an unexpected frame of kind {kind}")

    def _measure_rate(self, size: int, now: float) -> None:
        seconds = now - self._last_piece_at
        # Old samples fade by time spent receiving and by count, so that both a slower and a faster link show soon.
        kept = 0.97 * 0.5 ** (seconds / _RATE_HALF_LIFE_SECONDS)
        self._recent_bytes = self._recent_bytes * kept + size
        self._recent_seconds = self._recent_seconds * kept + seconds
        self.traffic.receiving_seconds += seconds
        self.traffic.receive_rate = self._recent_bytes / max(self._recent_seconds, 1e-6)


def _unpack(form: struct.Struct, content: memoryview) -> float:
    if len(content) != form.size:
        raise PeerError("a frame has the wrong length")
    value: float = form.unpack(content)[0]
    return value


def _frames(lane: Lane, chunks: Sequence[Buffer]) -> Iterator[bytes]:
    size = sum(map(len, chunks))
    if size <= _SMALL_BYTES:
        yield frame(Frame.WHOLE, *chunks, lane=lane)
        return
    yield frame(Frame.START, _COUNT.pack(size), lane=lane)
    gathered: list[memoryview] = []
    room = PIECE_BYTES
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield frame(Frame.PIECE, *gathered, rest[:room], lane=lane)
            gathered, rest, room = [], rest[room:], PIECE_BYTES
        gathered.append(rest)
        room -= len(rest)
    if room < PIECE_BYTES:
        yield frame(Frame.PIECE, *gathered, lane=lane)
