"""How the pushes of one round become one vector."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from gradwire.compression.delta import Delta, DenseDelta, SparseDelta
from gradwire.core.model.weighted_sum import RelativeWeights

_HELD_SHARE = 1 / 8  # of the weights; with more values than that, dense sums are smaller and quicker
_LEAST_SHARE = 0.25  # of the mean push's weight; a lighter push does not get its way by being the only sender


class Zeros:
    """Lends vectors of zeros, which must come back as zeros. Fresh ones would cost a page fault for each 4 kB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def take(self, size: int) -> Tensor:
        free = self._free[size]
        return free.pop() if free else torch.zeros(size, dtype=torch.float32, device=self._device)

    def give_back(self, vector: Tensor) -> None:
        self._free[len(vector)].append(vector)


class Merge:
    """A weighted mean. Each weight's sum is divided by senders ** power * everyone ** (1 - power).

    So power 0 is the plain mean, and power 1 the mean over those who sent that weight. A few sparse pushes are held
    and cost by their own size. Others are summed as they come, so memory does not grow with the number of workers.
    """

    def __init__(self, size: int, power: float, zeros: Zeros) -> None:
        self.weights: list[float] = []
        self._size, self._power, self._zeros = size, power, zeros
        self._shares = RelativeWeights()
        self._held: list[tuple[Delta, float]] = []
        self._sums: list[Tensor] = []  # of the values and, unless the power is 0, of their senders' weights

    def add(self, delta: Delta, weight: float) -> None:
        self.weights.append(weight)
        self._held.append((delta, weight))
        values = sum(len(held.values) if isinstance(held, SparseDelta) else self._size for held, _ in self._held)
        if self._sums or (len(self._held) > 1 and values > _HELD_SHARE * self._size):
            self._sum_held()

    def add_to(self, target: Tensor, rate: float = 1.0) -> None:
        if self._sums:
            target.add_(self.as_vector(), alpha=rate)
        elif len(self._held) == 1:
            self._held[0][0].add_to(target, rate)
        else:
            self._add_sparsely(target, rate)

    def as_vector(self) -> Tensor:
        """Call this once. It lasts until `release`."""
        self._sum_held()
        total, *senders = self._sums
        return total.div_(self._divisors(senders[0]) if senders else self._shares.total)

    def release(self) -> None:
        while self._sums:
            self._zeros.give_back(self._sums.pop().zero_())

    def _sum_held(self) -> None:
        self._sums = self._sums or [self._zeros.take(self._size) for _ in range(2 if self._power else 1)]
        total, *senders = self._sums
        for delta, weight in self._held:
            share = self._shares.admit(weight, *self._sums)
            if not senders:
                delta.add_to(total, share)
            elif isinstance(delta, SparseDelta):
                delta.add_to(total, share)
                _count_sender(senders[0], delta, share)
            elif isinstance(delta, DenseDelta):
                for span, piece in delta.placed():
                    total[span].add_(piece, alpha=share)
                    senders[0][span].add_(piece.sign().abs_(), alpha=share)
        self._held = []

    def _add_sparsely(self, target: Tensor, rate: float) -> None:
        for weight in self.weights:
            self._shares.admit(weight)
        held = [(d, self._shares.in_units(weight)) for d, weight in self._held if isinstance(d, SparseDelta)]
        senders = self._zeros.take(self._size)
        for delta, share in held:
            _count_sender(senders, delta, share)
        for delta, share in held:
            divisors = self._divisors(senders.index_select(0, delta.indices))
            target.scatter_add_(0, delta.indices, delta.values * (rate * share) / divisors)
        for delta, _ in held:
            senders.index_fill_(0, delta.indices, 0.0)
        self._zeros.give_back(senders)

    def _divisors(self, senders: Tensor) -> Tensor:
        everyone = self._shares.total
        senders.clamp_(min=_LEAST_SHARE * everyone / len(self.weights))
        return senders if self._power == 1 else senders.pow_(self._power).mul_(everyone ** (1 - self._power))


def _count_sender(senders: Tensor, delta: SparseDelta, share: float) -> None:
    senders.scatter_add_(0, delta.indices, delta.values.new_full((), share).expand_as(delta.values))
