"""How fast a worker computes, and how fast its link is: from a probe, and then from the traffic itself.

Every transfer also waits for threads at both ends, so a short one says only that the link is at least that fast.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradwire.protocol.limits import MAX_PROBE_BYTES
from gradwire.protocol.messages import Burst

_STEPS_TO_BE_TIMED = 3
_LONG_SECONDS = 0.025
_SHORTEST_SECONDS = 2e-4
_FREE_BYTES = 2**14  # a rate limiter lets about this much pass at full speed
_REMEMBERED_SECONDS = 2.0
_FIRST_PROBE_BYTES, _LEAST_LAST_PROBE_BYTES = 2**13, 2**18
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 120.0


class LinkRate:
    """One direction, in bytes a second. It is the worker's share, where others use the same link."""

    def __init__(self) -> None:
        self.value: float | None = None
        self.seems_faster = False  # by transfers that are too small to tell
        self._bursts: deque[Burst] = deque(maxlen=9)

    def note(self, bursts: Iterable[Burst]) -> None:
        recent = self._bursts
        if not (fresh := [(size, max(seconds, _SHORTEST_SECONDS)) for size, seconds in bursts if size]):
            return
        recent.extend(fresh)
        while len(recent) > 3 and sum(seconds for _, seconds in recent) - recent[0][1] > _REMEMBERED_SECONDS:
            recent.popleft()
        size, seconds = _typical(recent)
        if seconds >= _LONG_SECONDS and len(recent) >= 3:
            self.value = size / seconds
        else:
            self.raise_to(max((size - _FREE_BYTES) / seconds, size / max(seconds, _LONG_SECONDS / 2)))
        self.seems_faster = self.value is not None and size / seconds > 2 * self.value

    def raise_to(self, rate: float) -> None:
        self.value, self.seems_faster = max(self.value or 0.0, rate), False


@dataclass
class LinkFigures:
    up: LinkRate = field(default_factory=LinkRate)
    down: LinkRate = field(default_factory=LinkRate)
    round_trip: float = 0.0
    probe_bytes: int = 0  # of the probe that is under way
    _probes: list[tuple[int, float, float]] = field(default_factory=list)  # (bytes, seconds down, seconds up)
    _most_probing: int = 1
    _pause: float = _FIRST_PAUSE_SECONDS
    _next_probe_at: float = 0.0

    @property
    def is_unknown(self) -> bool:
        """While the first probe is under way."""
        return bool(self.probe_bytes) and not self._next_probe_at

    def note_traffic(self, round_trip: float, up: Iterable[Burst], down: Iterable[Burst]) -> None:
        self.round_trip = round_trip
        self.up.note(up)
        self.down.note(down)

    def assume(self, up_rate: float, down_rate: float) -> None:
        """Until traffic shows the truth."""
        self.up, self.down = LinkRate(), LinkRate()
        self.up.raise_to(up_rate)
        self.down.raise_to(down_rate)

    def seconds_for(self, bytes_up: float, bytes_down: float) -> float:
        return sum(size / rate.value for size, rate in ((bytes_up, self.up), (bytes_down, self.down)) if rate.value)

    def wants_probe(self, now: float) -> bool:
        return not self.probe_bytes and now >= self._next_probe_at and (self.up.seems_faster or self.down.seems_faster)

    def start_probe(self) -> int:
        self.probe_bytes, self._probes = _FIRST_PROBE_BYTES, []
        return self.probe_bytes

    def note_probe(self, down: float, up: float, weights: int, expected: int, probing: int, now: float) -> int:
        """Takes the seconds each way. Probes grow until two take long or are large. The next one's size, or 0.

        `expected` workers will share the link, and `probing` of them are using it now.
        """
        self._most_probing = max(self._most_probing, probing)
        crowding = max(1.0, expected / self._most_probing)
        self._probes.append((self.probe_bytes, down, up))
        largest = min(MAX_PROBE_BYTES, max(_LEAST_LAST_PROBE_BYTES, weights // 4))
        is_long = [max(seconds) >= max(_LONG_SECONDS, 2 * self.round_trip) for _, *seconds in self._probes]
        last_two = self._probes[-2:]
        if is_long[-2:] != [True, True] and (len(last_two) < 2 or last_two[0][0] < largest):
            self.probe_bytes = min(largest, self.probe_bytes * (2 if is_long[-1] else 4))
            return self.probe_bytes
        for rate, times in ((self.down, 1), (self.up, 2)):
            size, seconds = max(((p[0], max(p[times], _SHORTEST_SECONDS)) for p in last_two), key=_rate)
            # A link that held the probe up may be the server's, which all share. Traffic will show if it is not.
            rate.raise_to(size / seconds / (crowding if seconds >= _LONG_SECONDS / 2 else math.sqrt(crowding)))
        self.probe_bytes, self._next_probe_at = 0, now + self._pause
        self._pause = min(_LONGEST_PAUSE_SECONDS, 2 * self._pause)
        return 0


@dataclass
class Timing:
    """Written only through its methods."""

    active_at: float = 0.0  # when it last showed progress, or was waiting for the server
    pace: float | None = None  # seconds a batch
    computing: float | None = None  # the same, if batches came at once
    busy_cores: float | None = None
    batch_bytes: float = 0.0  # as sent, smoothed; none for samples that it holds
    link: LinkFigures = field(default_factory=LinkFigures)
    codec_slowness: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    _step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=31))

    @property
    def is_timed(self) -> bool:
        return len(self._step_seconds) >= _STEPS_TO_BE_TIMED

    def note_activity(self, now: float) -> None:
        self.active_at = now

    def note_load(self, busy_cores: float) -> None:
        self.busy_cores = busy_cores or self.busy_cores

    def time_step(self, seconds: float, batch_bytes: int) -> bool:
        """Whether it is the first. A worker is no faster than its batches arrive."""
        self.batch_bytes += 0.2 * (batch_bytes - self.batch_bytes)
        self._step_seconds.append(max(seconds, 1e-5))
        self.computing = statistics.median_low(self._step_seconds)  # a first step is slow, and so is one after a pause
        self.pace = max(self.computing, self.link.seconds_for(0, self.batch_bytes))
        return len(self._step_seconds) == 1


def _rate(burst: tuple[float, float]) -> float:
    return burst[0] / burst[1]


def _typical(bursts: Iterable[Burst]) -> Burst:
    """A third of the bytes came faster. Not half, since a busy machine or a queue only ever slows a transfer."""
    ordered = sorted(bursts, key=_rate, reverse=True)
    left = sum(size for size, _ in ordered) / 3
    return next(burst for burst in ordered if (left := left - burst[0]) <= 0)
