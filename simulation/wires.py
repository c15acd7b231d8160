"""Simulated links: a rate each way that connections share, and a delay."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gradwire.simulation.scheduler import Scheduler

_SLICE_SECONDS = 0.004  # of the link's time, before the next connection has its turn
_PACKET_BYTES = 1448


@dataclass(frozen=True, eq=False)
class Flow:
    """What one connection has yet to send one way: each frame's bytes, and what happens when they are across."""

    frames: deque[tuple[float, Callable[[], None]]] = field(default_factory=deque)


class Direction:
    def __init__(self, scheduler: Scheduler, rate: float, delay: float) -> None:
        self.rate, self.delay = rate, delay
        self._scheduler = scheduler
        self._turns: deque[Flow] = deque()
        self._arrives_at = -math.inf

    def carry(self, flow: Flow, size: float, deliver: Callable[[], None]) -> None:
        flow.frames.append((size, deliver))
        if len(flow.frames) == 1:
            self._turns.append(flow)
            if len(self._turns) == 1:
                self._send_slice()

    def _send_slice(self) -> None:
        size = min(self._turns[0].frames[0][0], max(_PACKET_BYTES, self.rate * _SLICE_SECONDS))
        self._scheduler.after(size / self.rate, functools.partial(self._end_slice, size))

    def _end_slice(self, size: float) -> None:
        flow, now = self._turns.popleft(), self._scheduler.now()
        left, deliver = flow.frames.popleft()
        if left > size:
            flow.frames.appendleft((left - size, deliver))
        else:
            self._arrives_at = max(self._arrives_at + 1e-9, now + self.delay)  # in order, though the delay may shrink
            self._scheduler.after(self._arrives_at - now, deliver)
        if flow.frames:
            self._turns.append(flow)
        if self._turns:
            self._send_slice()


class Wire:
    """Rates are in bytes a second; "down" is from the server."""

    def __init__(self, scheduler: Scheduler, down_rate: float, up_rate: float, round_trip: float) -> None:
        self.down, self.up = (Direction(scheduler, rate, round_trip / 2) for rate in (down_rate, up_rate))
