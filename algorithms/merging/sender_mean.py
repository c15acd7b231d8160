"""Each weight's mean over those who sent it, or something between that and the plain mean."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from gradwire.algorithms.merging.mean import Mean
from gradwire.compression.delta import Delta, DenseDelta, SparseDelta, is_on_host
from gradwire.core.plan import Plan

_LEAST_SHARE = 0.25  # of the mean push's weight; a lighter push does not get its way by being the only sender
_STRETCH, _LEAST_VALUES = 1 << 17, 1 << 14  # weights, and the values that make a stretch worth its calls


class SenderMean(Mean):
    """Each weight's sum is divided by senders ** power * everyone ** (1 - power)."""

    _SUMS = 2  # of the values, and of their senders' weights
    _HELD_SHARE = 1 / 2

    @staticmethod
    def suits(plan: Plan) -> bool:
        return plan.merge_power > 0

    def _sum(self, delta: Delta, share: float) -> None:
        total, senders = self._sums
        if isinstance(delta, SparseDelta):
            delta.add_to(total, share)
            senders.scatter_add_(0, delta.indices, delta.values.new_full((), share).expand_as(delta.values))
        elif isinstance(delta, DenseDelta):
            for span, piece in delta.placed():
                total[span].add_(piece, alpha=share)
                senders[span].add_(piece.sign().abs_(), alpha=share)

    def _divisor(self) -> Tensor:
        return self._divisors(self._sums[1])

    def _add_sparsely(self, held: list[tuple[SparseDelta, float]], target: Tensor, rate: float) -> None:
        """Stretch by stretch, so that each is read from memory once, and its senders are counted in the cache."""
        length = _stretch_length(target, sum(len(delta.values) for delta, _ in held))
        senders, by_push = self._zeros.take(length), target.new_tensor([share for _, share in held])
        stretches = zip(*(_cut(delta, length) for delta, _ in held), strict=True)
        for start, parts in zip(range(0, self._size, length), stretches, strict=True):
            indices, values = (torch.cat(column) for column in zip(*parts, strict=True))
            shares = torch.cat([share.expand(len(own)) for share, (own, _) in zip(by_push, parts, strict=True)])
            senders.scatter_add_(0, indices.sub_(start), shares)
            values.mul_(shares.mul_(rate)).div_(self._divisors(senders.index_select(0, indices)))
            target[start:].scatter_add_(0, indices, values)
            if length <= _STRETCH:
                senders.zero_()
            else:
                senders.index_fill_(0, indices, 0.0)
        self._zeros.give_back(senders)

    def _divisors(self, senders: Tensor) -> Tensor:
        everyone, power = self._shares.total, self._plan.merge_power
        senders.clamp_(min=_LEAST_SHARE * everyone / len(self.weights))
        return senders if power == 1 else _raise(senders, power).mul_(everyone ** (1 - power))


def _raise(values: Tensor, power: float) -> Tensor:
    """In place. On the CPU, torch's power and logarithm take several times as long as NumPy's logarithm."""
    if power == 0.5 or not is_on_host(values):
        return values.pow_(power)
    np.log2(values.numpy(), out=values.numpy())
    return values.mul_(power).exp2_()


def _stretch_length(target: Tensor, values: int) -> int:
    """A power of two, so that `Zeros` keeps few vectors."""
    wanted = max(_STRETCH, _LEAST_VALUES * len(target) // max(1, values)) if is_on_host(target) else 2 * len(target)
    return min(len(target), 1 << wanted.bit_length() - 1)


def _cut(delta: SparseDelta, length: int) -> Iterable[tuple[Tensor, Tensor]]:
    """The indices and values in each stretch."""
    if length >= delta.size:
        return [(delta.indices, delta.values)]
    edges = torch.arange(0, delta.size + length, length, device=delta.indices.device)
    counts = torch.searchsorted(delta.indices, edges).diff().tolist()
    return zip(delta.indices.split(counts), delta.values.split(counts), strict=True)
