"""Keeping SGD from running away. Its step grows with the gradient, so a few steps too long can ruin a model.

That is over before the server could answer, so whoever steps gives less weight to the gradients after a large one.
A gradient's weight never depends on that gradient itself: clipping would bias the model against rare, hard samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from gradwire.core.tensors.norms import unread_norm
from gradwire.core.tensors.transfer import read_numbers

_TOLERANCE = 2.2  # times the usual norm; less holds back sound runs
_MOST_COUNTED = 1.5  # times the usual norm, so that a slow runaway does not become usual
_FADING = 0.6  # of a peak, for each step
_STEPS_REMEMBERED = 32


class Brake:
    def __init__(self) -> None:
        self._read_last: Callable[[], list[float]] = list  # a step late, so that a GPU never waits
        self._usual = self._peak = 0.0
        self._steps = 0

    def weight_of(self, gradients: Sequence[Tensor]) -> float:
        for norm in self._read_last():
            self._note(norm)
        self._read_last = read_numbers([unread_norm(gradients)]) if gradients else list
        return min(1.0, (_TOLERANCE * self._usual / self._peak) ** 2) if self._peak else 1.0

    def _note(self, norm: float) -> None:
        if 0 < norm < float("inf"):
            self._steps, usual = self._steps + 1, self._usual or norm
            self._usual = usual * min(norm / usual, _MOST_COUNTED) ** (1 / min(self._steps, _STEPS_REMEMBERED))
            self._peak = max(norm, _FADING * self._peak)
