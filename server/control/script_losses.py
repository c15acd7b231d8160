"""What the losses of scripts say of a faulty one. The server cannot run their batches itself.

Private data may be harder, easier or of another scale, so a high loss is no sign by itself.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradwire.server.control.stretches import Stretches
from gradwire.server.model.requests import LossCourse, most_of

_FIRST, _RECENT, _LASTING = 4, 16, 32  # steps
_FAR_FACTOR = 5.0
# Of the others' early losses. The model may rightly forget the classes that only a slow loop has.
_RUNAWAY_FACTOR, _SLOW_FACTOR = 10.0, 100.0
_SCALE_FACTOR = 30.0
_LEARNT_SHARE = 0.25  # of the first losses


@dataclass
class Losses:
    """One loop's."""

    steps: int = 0
    first: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    lowest: float = math.inf
    highest: float = -math.inf
    early_peak: float = 0.0  # of their size
    is_shared: bool = False  # its data
    learnt_after: int = 0  # steps, once it has had a gain
    stuck: int = 0  # steps in a row
    high: int = 0  # steps in a row, at twice its first losses
    first_high: float = 0.0  # the loss with which that row began
    doubt: str | None = None  # what would be evidence, were its data not private
    odd_scale: str | None = None  # no evidence either: loops may divide their losses differently
    stretches: Stretches = field(default_factory=Stretches)

    @property
    def start(self) -> float:
        return statistics.fmean(self.first)

    @property
    def gain(self) -> float:
        """How far all its recent losses lie below its first, if that is a good part of them."""
        if len(self.recent) < _RECENT:
            return 0.0
        gain = self.start - max(self.recent)
        return gain if gain > _LEARNT_SHARE * abs(self.start) else 0.0

    @property
    def _latest(self) -> list[float]:
        return list(self.recent)[-_FIRST:]

    def note(self, loss: float, others: Sequence[Losses], is_shared: bool, is_slow: bool) -> str | None:
        """The evidence, if the loop is to be set aside."""
        self.steps, self.is_shared = self.steps + 1, is_shared
        self.recent.append(loss)
        self.lowest, self.highest = min(self.lowest, loss), max(self.highest, loss)
        if self.steps <= _LASTING:
            self.early_peak = max(self.early_peak, abs(loss))
        if self.steps <= _FIRST:
            self.first.append(loss)
            return None
        if not self.learnt_after and self.gain:
            self.learnt_after = self.steps
        self.high = self.high + 1 if loss > 2 * max(map(abs, self.first)) else 0
        if self.high == 2:
            self.first_high = max(loss, self.recent[-2])
        if len(others := [other for other in others if other.steps >= _FIRST]) < 2:
            return None
        if found := self._has_wrong_sign(others) or self._runs_away(others, is_slow) or self._is_void(others):
            return found
        if is_shared:
            if not is_slow and not self.odd_scale and not self.steps % _LASTING:
                self.odd_scale = self._is_out_of_scale(others)
            return self._is_stuck(others)
        if not is_slow and not self.doubt:
            self.doubt = self._is_stuck(others)
        return None

    def course(self, others: Sequence[Losses], has_remainder: bool) -> LossCourse | None:
        """What would show it to train in reverse, if its pushes point against the others'."""
        learning = [o for o in others if (o.learnt_after or o.stretches.are_downhill) and not o.stretches.are_uphill]
        if self.steps < _LASTING or len(learning) < most_of(len(others)):
            return None
        negated = sum(self.highest < 0 <= other.lowest and self._began_as_negative_of(other) for other in learning)
        if self.stretches.are_uphill or negated >= most_of(len(others)):
            return "climbs"
        if not has_remainder:
            return "falls" if self.stretches.do_updates_help else None
        # Its weights keep what the codec holds back, so the updates take little of its own steps away.
        has_doubled = statistics.median(self.recent) > 2 * abs(self.start)
        return "climbs" if has_doubled and self.stretches.rise > 0 else None

    def _began_as_negative_of(self, other: Losses) -> bool:
        """The first loss is of one batch alone, and the first few may already have parted."""
        pairs = (self.first[0], other.first[0]), (self.start, other.start)
        return any(math.isclose(-own, theirs, rel_tol=_LEARNT_SHARE) for own, theirs in pairs)

    def _has_wrong_sign(self, others: Sequence[Losses]) -> str | None:
        """From its first step on, which sets it apart from a log density that easy data takes below zero."""
        if self.highest >= 0:
            return None
        if len(positive := [other for other in others if other.lowest >= 0]) < most_of(len(others)):
            return None
        start = max(-self.start, statistics.median_high(other.start for other in positive))
        if max(self._latest) > -_FAR_FACTOR * start:
            return None
        return f"its loss ran from {self.start:.3g} to {self.recent[-1]:.3g}, and the others' was never negative"

    def _runs_away(self, others: Sequence[Losses], is_slow: bool) -> str | None:
        """It must go on growing, unlike a loss that gains a term or comes to harder data."""
        if self.high < 2 + _FIRST or (level := min(self._latest)) <= 2 * self.first_high:
            return None
        # Many recipes overshoot in their first steps, which slower loops have yet to take.
        witnesses = [other for other in others if 2 * other.steps >= min(self.steps, _LASTING)]
        if len(witnesses) < 2:
            return None
        start = statistics.median_high(other.early_peak for other in witnesses)
        now = statistics.median_high(abs(statistics.median(other.recent)) for other in witnesses)
        if not start or level < max((_SLOW_FACTOR if is_slow else _RUNAWAY_FACTOR) * start, _FAR_FACTOR * now):
            return None
        return f"its loss ran from {self.start:.3g} to {self.recent[-1]:.3g}, where the others' is about {now:.3g}"

    def _is_void(self, others: Sequence[Losses]) -> str | None:
        if self.lowest or self.highest or self.steps < _LASTING:
            return None
        if sum(all(other.recent) for other in others) < most_of(len(others)):
            return None
        return f"its loss was exactly zero in all of its {self.steps} steps, and the others' was not"

    def _is_out_of_scale(self, others: Sequence[Losses]) -> str | None:
        own = statistics.median(self.recent)
        levels = (statistics.median(o.recent) for o in others if o.is_shared and len(o.recent) == _RECENT)
        lower = [level for level in levels if 0 < _SCALE_FACTOR * level <= own]
        if len(lower) < most_of(len(others)):
            return None
        return f"its loss is about {own:.3g}, where the others get {statistics.median(lower):.3g} on the same dataset"

    def _is_stuck(self, others: Sequence[Losses]) -> str | None:
        """Against loops that began at the same loss. One that only lags would learn as much in as many steps."""
        alike = (o for o in others if o.learnt_after and math.isclose(o.start, self.start, rel_tol=_LEARNT_SHARE))
        ahead = [(o, gain) for o in alike if (o.is_shared or not self.is_shared) and (gain := o.gain)]
        are_most_ahead = len(ahead) >= most_of(len(others))
        is_stuck = are_most_ahead and all(self.recent[-1] > o.start - gain / 5 for o, gain in ahead)
        self.stuck = self.stuck + 1 if is_stuck else 0
        patience = _LASTING if self.is_shared else 2 * _LASTING
        if self.stuck < patience or self.steps < 2 * max(other.learnt_after for other, _ in ahead):
            return None
        theirs = statistics.median(loss for other, _ in ahead for loss in other.recent)
        return (
            f"for {self.stuck} steps its loss stayed at about {statistics.median(self.recent):.3g}, "
            f"where the others get {theirs:.3g}{' on the same dataset' if self.is_shared else ''}"
        )
