"""The weighted mean of a round's pushes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.algorithms.merging.merge import Merge, Zeros
from gradwire.compression.delta import Delta, SparseDelta
from gradwire.core.plan import Plan
from gradwire.core.tensors.raw import from_raw_bytes, raw_bytes
from gradwire.core.tensors.spool import Chunk, Spool, bytes_in
from gradwire.core.tensors.weighted_sum import RelativeWeights

_PIECE = 1 << 18  # weights that are read back at once


class _ParkedDelta(NamedTuple):
    indices: Chunk
    values: Chunk
    weight: float


class Mean(Merge):
    """A few sparse pushes are held, and cost by their own size. Others are summed as they come, to bound the memory."""

    _SUMS = 1
    _HELD_SHARE = 1 / 8  # of the weights; with more values than that, dense sums are smaller and quicker

    def __init__(self, plan: Plan, size: int, zeros: Zeros) -> None:
        super().__init__(plan, size, zeros)
        self._shares = RelativeWeights()
        self._held: list[tuple[Delta, float]] = []
        self._sums: list[Tensor] = []
        self._parked_sums: list[Chunk] = []
        self._parked: list[_ParkedDelta] = []

    def add(self, delta: Delta, weight: float, sender: str) -> None:
        self._unpark()
        self.weights.append(weight)
        self._held.append((delta, weight))
        values = sum(len(held.values) if isinstance(held, SparseDelta) else self._size for held, _ in self._held)
        if self._sums or (len(self._held) > 1 and values > self._HELD_SHARE * self._size):
            self._sum_held()

    def add_to(self, target: Tensor, rate: float = 1.0) -> None:
        self._unpark()
        if self._sums:
            super().add_to(target, rate)
        elif len(self._held) == 1:
            self._held[0][0].add_to(target, rate)
        else:
            for weight in self.weights:
                self._shares.admit(weight)
            held = [(d, self._shares.in_units(weight)) for d, weight in self._held if isinstance(d, SparseDelta)]
            self._add_sparsely(held, target, rate)

    def as_vector(self) -> Tensor:
        self._unpark()
        self._sum_held()
        return self._sums[0].div_(self._divisor())

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._sums, *(t for delta, _ in self._held for t in delta.tensors)))

    def park(self, spool: Spool) -> None:
        if any(not isinstance(delta, SparseDelta) for delta, _ in self._held):
            self._sum_held()
        self._parked_sums += [spool.put(raw_bytes(piece)) for each in self._sums for piece in each.split(_PIECE)]
        for delta, weight in self._held:
            indices, values = (spool.put(raw_bytes(each)) for each in delta.tensors)
            self._parked.append(_ParkedDelta(indices, values, weight))
        self._held = []
        self.release()

    def release(self) -> None:
        while self._sums:
            self._zeros.give_back(self._sums.pop().zero_())

    def _unpark(self) -> None:
        if self._parked_sums:
            self._sums = [self._zeros.take(self._size) for _ in range(self._SUMS)]
            pieces = (piece for each in self._sums for piece in each.split(_PIECE))
            for piece, parked in zip(pieces, self._parked_sums, strict=True):
                raw_bytes(piece)[:] = bytes_in(parked)
        for indices, values, weight in self._parked:
            count = [len(values) // 4]
            tensors = (
                from_raw_bytes(bytes_in(indices), torch.int64, count),
                from_raw_bytes(bytes_in(values), torch.float32, count),
            )
            self._held.append((SparseDelta(self._size, *tensors), weight))
        self._parked_sums, self._parked = [], []

    def _sum_held(self) -> None:
        self._sums = self._sums or [self._zeros.take(self._size) for _ in range(self._SUMS)]
        for delta, weight in self._held:
            self._sum(delta, self._shares.admit(weight, *self._sums))
        self._held = []

    def _sum(self, delta: Delta, share: float) -> None:
        delta.add_to(self._sums[0], share)

    def _divisor(self) -> Tensor | float:
        return self._shares.total

    def _add_sparsely(self, held: list[tuple[SparseDelta, float]], target: Tensor, rate: float) -> None:
        for delta, share in held:
            delta.add_to(target, rate * share / self._shares.total)
