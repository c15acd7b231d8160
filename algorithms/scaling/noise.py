"""How much of a push is gradient noise, which more workers average away, and how much is not.

What the workers of a round agree on is no noise. The part of it that lasts from round to round is a slope, and longer
steps only get down it sooner. The rest is the model *swinging* across a valley, which longer steps make worse.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire.compression.delta import Floats

_ROUNDS_REMEMBERED = 8
_LEAST_ROUNDS = 4


class Noise(NamedTuple):
    """Shares of the square of a push."""

    agreed: float = 0.0
    swinging: float = 0.0  # a part of that


class NoiseMeter:
    def __init__(self) -> None:
        self._slope: Floats | None = None  # the mean push of recent rounds
        self._agreed = self._swinging = 0.0
        self._rounds = 0

    def note_round(self, sketches: Sequence[Floats]) -> Noise | None:
        """None until enough rounds have had several pushes."""
        count, pushes = len(sketches), np.array(sketches, np.float64)
        if count < 2 or not 0 < (square := float(np.square(pushes).sum()) / count) < np.inf:
            return None
        mean = (pushes.mean(0) / square**0.5).astype(np.float32)
        if self._slope is None:
            self._slope = mean
            return None
        agreed = (count * float(mean @ mean) - 1) / (count - 1)
        self._rounds += 1
        share = 1 / min(self._rounds, _ROUNDS_REMEMBERED)
        self._agreed += share * (agreed - self._agreed)
        self._swinging += share * (agreed - max(0.0, float(mean @ self._slope)) - self._swinging)
        self._slope += (mean - self._slope) / min(self._rounds + 1, _ROUNDS_REMEMBERED)
        shares = (min(1.0, max(0.0, each)) for each in (self._agreed, self._swinging))
        return Noise(*shares) if self._rounds >= _LEAST_ROUNDS else None


def averaging(workers: float, common: float) -> float:
    """How many times smaller the square of their mean push is than that of one, if they have a share in `common`."""
    return 1 / (common + (1 - common) / workers)


def useful_gain(workers: float, swinging: float) -> float:
    """How many of one machine's steps a step of so many workers can stand for.

    It would be their `averaging` if noise caused no swinging by itself. The best measured gains are higher.
    """
    return min(workers, 2 * averaging(workers, swinging) - 1)
