"""For the detector: a worker's losses, and the ways in which they can be unlike the others'."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradwire.server.guard.stretches import Stretches
from gradwire.server.model.requests import MAJORITY, StepLoss

_FEW = 4  # steps; one batch's loss is too noisy to go by
_RECENT = 16  # steps, enough for their highest to stand for the noise
_LASTING = 32  # steps; a warm-up's overshoot, or a stale start, is over by then
_LEARNT_SHARE = 0.25  # of the first losses, which noise alone does not take off all the recent ones
_FAR = 5.0  # times; honest losses on like data stay within this of each other
_RUNAWAY = 10.0  # times the others' early peak; a site whose classes are being forgotten climbs to a few times
_SCALE = 30.0  # times; loops that divide by their accumulation differ by up to 16


def most_of(others: int) -> int:
    """How many of a worker's peers it takes to outvote it."""
    return max(MAJORITY - 1, others // 2 + 1)


@dataclass
class Losses:
    """One worker's."""

    steps: int = 0
    first: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    lowest: float = math.inf
    highest: float = -math.inf
    early_peak: float = 0.0  # of their size
    learnt_after: int = 0  # steps, once it has had a gain
    high: int = 0  # steps in a row, at twice the size of its first losses
    first_high: float = 0.0  # the size with which that row began
    stuck_after: int = 0  # the last step at which it was not stuck
    stretches: Stretches = field(default_factory=Stretches)

    @property
    def has_begun(self) -> bool:
        return self.steps >= _FEW

    @property
    def start(self) -> float:
        return statistics.fmean(self.first)

    @property
    def latest(self) -> list[float]:
        return list(self.recent)[-_FEW:]

    @property
    def level(self) -> float:
        return statistics.median(self.recent)

    @property
    def gain(self) -> float:
        """How far all its recent losses lie below its first, if that is a good part of them."""
        gain = self.start - max(self.recent) if len(self.recent) == _RECENT else 0.0
        return gain if gain and gain > _LEARNT_SHARE * abs(self.start) else 0.0

    def extend(self, losses: Iterable[StepLoss]) -> None:
        for loss, version in losses:
            self.steps += 1
            self.recent.append(loss)
            self.stretches.note(loss, version)
            self.lowest, self.highest = min(self.lowest, loss), max(self.highest, loss)
            self.early_peak = max(self.early_peak, abs(loss) * (self.steps <= _LASTING))
            self.first += [loss] * (self.steps <= _FEW)
            self.learnt_after = self.learnt_after or (self.steps if self.gain else 0)
            self.high = self.high + 1 if abs(loss) > 2 * max(map(abs, self.first)) else 0
            if self.high == 2:
                self.first_high = max(abs(loss), abs(self.recent[-2]))


def stands_out(own: Losses, others: Sequence[Losses]) -> bool:
    """On the same data. A lower loss must be far lower, since a worker that has taken more steps has one too."""

    def is_unlike(theirs: list[float]) -> bool:
        high = theirs[len(theirs) * 3 // 4]
        return min(own.latest) > high + abs(high) / 10 or (theirs[0] > 0 and max(own.latest) < theirs[0] / _SCALE)

    return own.has_begun and sum(is_unlike(sorted(other.recent)) for other in others) >= most_of(len(others))


def runs_away(own: Losses, others: Sequence[Losses], is_slow: bool) -> str | None:
    """It must go on growing, unlike a loss that gains a term or comes to harder data.

    Downwards, it must have been negative all along and the others' never, unlike a log density on easy data.
    """
    if own.high < 2 + _FEW or (size := min(map(abs, own.latest))) <= 2 * own.first_high:
        return None
    # Many recipes overshoot in their first steps, which slower loops have yet to take.
    witnesses = [other for other in others if 2 * other.steps >= min(own.steps, _LASTING)]
    if own.recent[-1] < 0:
        witnesses = [other for other in witnesses if own.highest < 0 <= other.lowest]
    if len(witnesses) < (most_of(len(others)) if own.recent[-1] < 0 else 2):
        return None
    peak = statistics.median_high(other.early_peak for other in witnesses)
    now = statistics.median_high(abs(other.level) for other in witnesses)
    factor = _FAR if own.recent[-1] < 0 else _RUNAWAY**2 if is_slow else _RUNAWAY
    if not peak or size < max(factor * peak, _FAR * now):
        return None
    return f"its loss ran from {own.start:.3g} to {own.recent[-1]:.3g}, where the others' is about {now:.3g}"


def is_void(own: Losses, others: Sequence[Losses]) -> str | None:
    if own.lowest or own.highest or own.steps < _LASTING or sum(all(o.recent) for o in others) < most_of(len(others)):
        return None
    return f"its loss was exactly zero in all of its {own.steps} steps, and the others' was not"


def is_out_of_scale(own: Losses, others: Sequence[Losses]) -> str | None:
    if own.steps < _LASTING:
        return None
    lower = [other.level for other in others if other.steps >= _RECENT and 0 < _SCALE * other.level <= own.level]
    if len(lower) < most_of(len(others)):
        return None
    return f"its loss is about {own.level:.3g}, where the others get {statistics.median(lower):.3g} on the same dataset"


def is_stuck(own: Losses, others: Sequence[Losses], needed: int, is_shared: bool) -> str | None:
    """Against workers that began at the same loss. One that only lags would learn as much in as many steps."""
    if not own.has_begun:
        return None
    alike = (o for o in others if o.learnt_after and math.isclose(o.start, own.start, rel_tol=_LEARNT_SHARE))
    ahead = [(other, gain) for other in alike if (gain := other.gain)]
    unseen = list(own.recent)[own.stuck_after - own.steps :]
    if len(ahead) < needed or any(min(unseen) <= other.start - gain / _FAR for other, gain in ahead):
        own.stuck_after = own.steps
        return None
    stuck, patience = own.steps - own.stuck_after, _LASTING if is_shared else 2 * _LASTING
    if stuck < patience or own.steps < 2 * max(other.learnt_after for other, _ in ahead):
        return None
    theirs = statistics.median(other.level for other, _ in ahead)
    return (
        f"for {stuck} steps its loss stayed at about {own.level:.3g}, "
        f"where the others get {theirs:.3g}{' on the same dataset' if is_shared else ''}"
    )


def course(own: Losses, others: Sequence[Losses], has_remainder: bool) -> Literal["climbs", "falls"] | None:
    """While the others learn: its own steps make its loss worse, or else the updates make it better."""
    learning = [o for o in others if (o.learnt_after or o.stretches.are_downhill) and not o.stretches.are_uphill]
    if own.steps < _LASTING or len(learning) < most_of(len(others)):
        return None
    negated = sum(own.highest < 0 <= other.lowest and _began_as_negative(own, other) for other in learning)
    if own.stretches.are_uphill or negated >= most_of(len(others)):
        return "climbs"
    if not has_remainder:
        return "falls" if own.stretches.do_updates_help else None
    # Its weights keep what the codec holds back, so the updates take little of its own steps away.
    return "climbs" if own.level > 2 * abs(own.start) and own.stretches.rise > 0 else None


def _began_as_negative(own: Losses, other: Losses) -> bool:
    """The first loss is of one batch alone, and the first few may already have parted."""
    pairs = (own.first[0], other.first[0]), (own.start, other.start)
    return any(math.isclose(-ours, theirs, rel_tol=_LEARNT_SHARE) for ours, theirs in pairs)
