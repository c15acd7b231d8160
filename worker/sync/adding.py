"""Adding a decoded vector to weights that lie in many tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.compression import delta as deltas
from gradwire.compression.delta import Delta, DenseDelta, SparseDelta

_SMALL_PART = 1 << 15  # weights, on average; below this, a pass over a part costs less than the calls that cut it out


def add_all_to_parts(terms: Sequence[tuple[Delta, float]], parts: Sequence[Tensor]) -> None:
    """Each delta times its sign. `parts` are flat, and as long together as a delta."""
    size = terms[0][0].size
    if len(parts) > 1 and size < _SMALL_PART * len(parts) and all(isinstance(each, SparseDelta) for each, _ in terms):
        total = parts[0].new_zeros(size)
        for delta, sign in terms:
            delta.add_to(total, sign)
        torch._foreach_add_(list(parts), total.split([len(part) for part in parts]))
        return
    for delta, sign in terms:
        add_to_parts(delta, parts, sign)


def add_to_parts(delta: Delta, parts: Sequence[Tensor], sign: float) -> None:
    if len(parts) == 1:
        delta.add_to(parts[0], sign)
    elif isinstance(delta, DenseDelta):
        _add_pieces(delta, parts, sign)
    elif isinstance(delta, SparseDelta) and deltas.is_on_host(delta.indices):
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        cuts = itertools.pairwise(delta.indices.numpy().searchsorted(starts))
        for part, start, (low, high) in zip(parts, starts, cuts, strict=False):
            if low < high:
                part.scatter_add_(0, delta.indices[low:high] - start, delta.values[low:high] * sign)
    else:  # cutting the indices would wait for the GPU
        dense = parts[0].new_zeros(delta.size)
        delta.add_to(dense)
        for part, values in zip(parts, dense.split([len(part) for part in parts]), strict=True):
            part.add_(values, alpha=sign)


def _add_pieces(delta: DenseDelta, parts: Sequence[Tensor], sign: float) -> None:
    targets, room = iter(parts), parts[0][:0]
    for piece in delta.pieces():
        while len(piece):
            room = room if len(room) else next(targets)
            count = min(len(room), len(piece))
            room[:count].add_(piece[:count].to(room.device), alpha=sign)
            room, piece = room[count:], piece[count:]
