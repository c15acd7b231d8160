"""Which of the trained weights a rank holds under FSDP2, and which of those it speaks for."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.core.errors import UsageError
from gradwire.core.model.layout import Layout
from gradwire.core.model.packed import is_sharded
from gradwire.core.tensors.runs import Runs
from gradwire.worker.script.group.ranks import Ranks


class Placement:
    """Of several ranks that hold the same weights, as under hybrid sharding, the first speaks for them."""

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], ranks: Ranks) -> None:
        self._ranks, find = ranks, functools.cache(_runs_of)
        each = [find(t.shape, *(_sharding(t) if is_sharded(t) else (None, ()))) for t in tensors]
        extents = ranks.from_all([(*runs.starts[:1].tolist(), runs.size) for runs in each])
        speaks = []
        for entry, held in zip(layout.trained, zip(*extents, strict=True), strict=True):
            if sum(extent[-1] for extent in set(map(tuple, held))) != entry.size:
                raise UsageError(f"the ranks' shards of {entry.name} do not make up the whole tensor")
            speaks.append(held.index(held[ranks.rank]) == ranks.rank)
        self.held = _joined(each, layout.starts, [True] * len(each))
        self.spoken = _joined(each, layout.starts, speaks)
        ends = np.cumsum([0, *(runs.size for runs in each)], dtype=np.int64)
        self._spoken_in_held = Runs(ends[:-1][speaks], ends[1:][speaks])
        shapes = (tuple(local(tensor).shape) for tensor, is_its in zip(tensors, speaks, strict=True) if is_its)
        self.spoken_shapes = tuple(shape for shape in shapes if math.prod(shape))

    def spoken_part(self, held: Tensor, span: slice) -> Tensor:
        """Given the values that this rank holds in a span of the run's vector."""
        return self._spoken_in_held.within(self.held.span_in_part(span)).take(held.reshape(-1))

    def padded(self, held: Tensor, span: slice) -> Tensor:
        """The whole span, with zeros for what other ranks speak for."""
        return self.spoken.within(span).put(self.spoken_part(held, span), held.new_zeros(span.stop - span.start))

    def gather(self, held: Tensor, span: slice) -> Tensor:
        """The whole span, on the leader's host."""
        return self._ranks.merge_on_leader(self.padded(held.cpu(), span))


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def own_part(whole: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Of the leader's `whole`."""
    distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
    return local(distribute(whole.to(mesh.device_type), mesh, placements))


def _sharding(tensor: Any) -> tuple[Any, tuple[Any, ...]]:
    return tensor.device_mesh, tuple(tensor.placements)


def _runs_of(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Runs:
    """Torch cuts a small tensor of offsets as it has cut the weights, whichever rules it has for that."""
    cut = {each.dim % len(shape) for each in placements if hasattr(each, "dim")}
    last = max(cut, default=-1)

    def offsets(dimensions: set[int]) -> Tensor:
        total = torch.zeros([1] * len(shape), dtype=torch.int64, device="cpu")
        for dimension in dimensions:
            along = torch.arange(shape[dimension], device="cpu") * math.prod(shape[dimension + 1 :])
            total = total + along.view([-1 if each == dimension else 1 for each in range(len(shape))])
        return total

    own = own_part(offsets(cut), mesh, placements).cpu() if cut else offsets(cut)
    starts = (own + offsets(set(range(last)) - cut)).reshape(-1).numpy()
    if (np.diff(starts) < 0).any():
        raise UsageError(f"gradwire cannot share a tensor that is sharded as {placements}")
    return Runs(starts, starts + math.prod(shape[last + 1 :]))


def _joined(each: Sequence[Runs], starts: Sequence[int], chosen: Sequence[bool]) -> Runs:
    pairs = [(runs, start) for runs, start, is_chosen in zip(each, starts, chosen, strict=False) if is_chosen]
    none = np.zeros(0, np.int64)
    return Runs(
        np.concatenate([none, *(runs.starts + start for runs, start in pairs)]),
        np.concatenate([none, *(runs.stops + start for runs, start in pairs)]),
    )
