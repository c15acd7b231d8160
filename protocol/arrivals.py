"""How long the peer's bytes take to arrive, timed one way so that traffic in the other direction does not count."""

from __future__ import annotations

import math
import os
from collections import deque

from gradwire.protocol.messages import MAX_BURSTS, Burst

_LEAST_BYTES = 512
_LONGEST_SECONDS = 0.25  # a link that never rests still gives figures
_CLOCK_SECONDS = 30.0  # for which an offset is believed; clocks drift by up to 0.1 ms a second


class Arrivals:
    """The clocks differ by an unknown offset. A tiny frame on an idle link shows that, plus the link's latency."""

    def __init__(self) -> None:
        self.last_probe: Burst = (0, 0.0)
        self._bursts: deque[Burst] = deque(maxlen=MAX_BURSTS)
        self._offsets: deque[tuple[float, float]] = deque()  # (offset, when it was seen), both rising
        self._bytes, self._began, self._ended = 0, -math.inf, -math.inf

    def note_signal(self, sent_at: float, now: float) -> None:
        while self._offsets and self._offsets[-1][0] >= now - sent_at:
            self._offsets.pop()
        self._offsets.append((now - sent_at, now))
        while now - self._offsets[0][1] > _CLOCK_SECONDS:
            self._offsets.popleft()

    def note_bytes(self, size: int, queued_at: float, now: float) -> None:
        due = self._due(queued_at, now)
        if due > self._ended or self._ended - self._began >= _LONGEST_SECONDS:
            if self._bytes >= _LEAST_BYTES:
                self._bursts.append((self._bytes, self._ended - self._began))
            self._bytes, self._began = 0, max(due, self._ended)
        self._bytes, self._ended = self._bytes + size, now

    def note_probe(self, size: int, queued_at: float, now: float) -> None:
        """It is judged apart from the bursts, since it may have had the server's link to itself."""
        self.last_probe, self._bytes, self._began = (size, now - self._due(queued_at, now)), 0, now

    def take_bursts(self) -> list[Burst]:
        """Safe from one other thread."""
        return [self._bursts.popleft() for _ in range(len(self._bursts))]

    def _due(self, queued_at: float, now: float) -> float:
        """When it would have arrived on an infinitely fast link."""
        return min(now, queued_at + self._offsets[0][0]) if self._offsets else now


def filler(size: int) -> bytes:
    """Random, since a tunnel may compress."""
    return os.urandom(size)
