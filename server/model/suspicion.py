"""Signs that a worker differs from the others. They cost no run of the job's code, and only lead to an audit."""

from __future__ import annotations

import itertools
import statistics
from collections import deque

from gradwire.server.model.checking import Contribution
from gradwire.server.model.directions import Directions
from gradwire.server.model.requests import most_of

_REMEMBERED_LOSSES = 16
_HIGH_LOSSES, _LOW_LOSSES = 5, 2  # in a row
_PEERS = 4


class Suspicion:
    def __init__(self) -> None:
        self._losses: dict[str, deque[float]] = {}  # the latest sender last
        self._first_losses: dict[str, float] = {}
        self._directions = Directions()

    @property
    def first_loss(self) -> float:
        return statistics.median(self._first_losses.values() or [0.0])

    def others_loss(self, sender: str) -> float | None:
        latest = [losses[-1] for losses in self._others(sender) if losses]
        return statistics.median(latest) if latest else None

    def note(self, push: Contribution, losses: list[float]) -> bool:
        """Whether the sender stands out."""
        own = self._losses[push.sender] = self._losses.pop(push.sender, deque(maxlen=_REMEMBERED_LOSSES))
        own.extend(losses)
        if losses and len(self._first_losses) < 3:
            self._first_losses.setdefault(push.sender, losses[0])
        others = self._others(push.sender)
        odd_to = sum(_has_odd_losses(own, theirs) for theirs in others) if losses else 0
        return bool(self._directions.note(push)) or odd_to >= most_of(len(others))

    def forget(self, sender: str) -> None:
        self._losses.pop(sender, None)
        self._directions.forget(sender)

    def forget_directions(self) -> None:
        self._directions = Directions()

    def _others(self, sender: str) -> list[deque[float]]:
        latest = reversed(self._losses.items())
        return list(itertools.islice((losses for name, losses in latest if name != sender), _PEERS))


def _has_odd_losses(own: deque[float], theirs: deque[float]) -> bool:
    """A lower loss must be far lower, since a worker that has taken more steps has one too."""
    if len(theirs) < _LOW_LOSSES or len(own) < _LOW_LOSSES:
        return False
    ranked, latest = sorted(theirs), list(own)[-_HIGH_LOSSES:]
    high, lowest = ranked[len(ranked) * 3 // 4], ranked[0]
    low = lowest / 20 if lowest > 0 and ranked[-1] < 20 * lowest else lowest - max(-lowest, ranked[-1] - lowest)
    is_high = len(latest) == _HIGH_LOSSES and min(latest) > high + abs(high) / 10
    is_vast = min(latest[-_LOW_LOSSES:]) > 20 * max(abs(lowest), abs(ranked[-1]))
    return is_high or is_vast or max(latest[-_LOW_LOSSES:]) < low or max(latest) <= 0 < lowest
