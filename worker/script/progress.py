"""How far a script's loop has come, and how one that joins late takes up the run."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from gradwire.core.optimizers.rates import innermost, is_adaptive

_WARM_UP_STEPS = 20  # two time constants of Adam's usual momentum


@dataclass
class Progress:
    total: int = 0  # the loop's steps; 0 while they are not known
    joined_at: float = 0.0  # the share of the run that was done by then
    skipped: int = 0  # steps on its own data that an earlier process has taken

    def place_of(self, own_steps: int) -> int:
        """On data of its own, a loop that came late spreads what is left of the schedule over its own steps."""
        first = max(self.skipped, round(self.joined_at * self.total))
        if first == self.skipped:
            return own_steps
        return first + max(0, own_steps - self.skipped) * (self.total - first) // (self.total - self.skipped)

    @property
    def is_late(self) -> bool:
        return self.skipped > 0 or round(self.joined_at * self.total) > 0

    def share_at(self, place: int) -> float:
        return min(1.0, place / self.total) if self.total else 0.0


class WarmUp:
    """An adaptive optimizer with no state moves every weight by the full rate, which harms a trained model."""

    def __init__(self) -> None:
        self.is_late = False
        self._began: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def factor(self, optimizer: Any, steps: int) -> float:
        """For its rate, after so many steps of the loop."""
        if not self.is_late:
            return 1.0
        if (inner := innermost(optimizer)) not in self._began:
            is_blank = is_adaptive([inner]) and not any(getattr(inner, "state", {}).values())
            self._began[inner] = steps if is_blank else -_WARM_UP_STEPS
        return min(1.0, (steps - self._began[inner] + 1) / _WARM_UP_STEPS)
