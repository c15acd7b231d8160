"""A rank's loader as one process would have it, so that groups of any size cut an epoch into the same batches."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler


def whole_loader(loader: Any) -> Any:
    """The loader itself, unless torch, Accelerate or Lightning has divided it among the ranks."""
    if not isinstance(loader, DataLoader):
        return loader
    whole = {name: _whole(getattr(loader, name)) for name in ("dataset", "sampler", "batch_sampler")}
    return _with(loader, {name: part for name, part in whole.items() if part is not getattr(loader, name)})


def _whole(part: Any) -> Any:
    kind = type(part).__name__
    if type(part) is DistributedSampler:
        return (RandomSampler if part.shuffle else SequentialSampler)(part.dataset)  # type: ignore[arg-type]
    if kind == "DistributedSamplerWrapper":  # Lightning's
        return part.dataset._sampler
    if kind in ("BatchSamplerShard", "IterableDatasetShard"):  # Accelerate's
        return part if part.split_batches else part.batch_sampler if kind == "BatchSamplerShard" else part.dataset
    inner = getattr(part, "__dict__", {}).get("sampler")
    whole = inner if inner is None else _whole(inner)
    return part if whole is inner else _with(part, {"sampler": whole})


def _with(owner: Any, parts: dict[str, Any]) -> Any:
    other = copy.copy(owner) if parts else owner
    vars(other).update(parts)
    return other
