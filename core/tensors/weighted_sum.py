"""Weights for an fp32 sum, however large or small their own scale."""

from __future__ import annotations

from torch import Tensor

_WIDEST_RATIO = 2.0**20


def effective_count(weights: list[float]) -> float:
    """How many equal contributors would average out as much noise as these do."""
    largest = max(weights, default=0.0)
    shares = [weight / largest for weight in weights if weight]
    return sum(shares) ** 2 / sum(share * share for share in shares) if shares else 1.0


class RelativeWeights:
    """Counts in units of an early weight. A weight of 1e-60 is zero in fp32, and a mean by it would be NaN."""

    def __init__(self) -> None:
        self.total = 0.0  # in units
        self._unit = 0.0

    def admit(self, weight: float, *sums: Tensor) -> float:
        """What to add the term with. `sums` hold the earlier terms, and are scaled down if this one dwarfs them."""
        self._unit = self._unit or weight
        if weight > _WIDEST_RATIO * self._unit:
            shrinking, self._unit = self._unit / weight, weight
            self.total *= shrinking
            for tensor in sums:
                tensor.mul_(shrinking)
        self.total += weight / self._unit
        return weight / self._unit

    def in_units(self, weight: float) -> float:
        return weight / self._unit
