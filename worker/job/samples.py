"""Where a lease's batch comes from: the message, the cache or the worker's own copy of the data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradwire.compression.lossless import unpack
from gradwire.core.errors import PeerError
from gradwire.core.job.datasets import Data
from gradwire.core.job.seeding import load_seed
from gradwire.core.tensors.tree import Node, flatten, unflatten
from gradwire.protocol.batches import decode_batch
from gradwire.protocol.messages import Lease

_SLOT_BYTES = 100  # what Python spends on remembering where one sample is
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SampleCache:
    """Rows of equal shape in one block for each tensor. Nothing is evicted: every epoch reads every sample once."""

    def __init__(self, budget: int, dataset_length: int) -> None:
        self._budget, self._dataset_length = budget, dataset_length
        self._slots: dict[int, int] = {}
        self._skeleton: Node = None
        self._blocks: list[Tensor] = []

    def keep(self, indices: list[int], batch: Any) -> bool:
        skeleton, tensors = flatten(batch)
        if not tensors or any(tensor.shape[:1] != (len(indices),) for tensor in tensors):
            return False
        if not self._blocks:
            row_bytes = sum(tensor[0].nbytes for tensor in tensors) + _SLOT_BYTES
            capacity = min(self._dataset_length, self._budget // row_bytes)
            self._skeleton, self._blocks = skeleton, [t.new_empty((capacity, *t.shape[1:])) for t in tensors]
        forms = [[(tensor.dtype, tensor.shape[1:]) for tensor in group] for group in (tensors, self._blocks)]
        fits = len(self._slots) + len(set(indices) - self._slots.keys()) <= len(self._blocks[0])
        if skeleton != self._skeleton or forms[0] != forms[1] or not fits or not _holds_only_tensors(batch):
            return False
        slots = torch.tensor([self._slots.setdefault(index, len(self._slots)) for index in indices])
        for block, tensor in zip(self._blocks, tensors, strict=True):
            _signed(block)[slots] = _signed(tensor)
        return True

    def batch(self, indices: list[int]) -> Any:
        if not indices or not all(index in self._slots for index in indices):
            raise PeerError("a lease names samples that this worker does not hold")
        slots = torch.tensor([self._slots[index] for index in indices])
        return unflatten(self._skeleton, [_signed(block)[slots].view(block.dtype) for block in self._blocks])


class Samples:
    def __init__(self, cache: SampleCache, own_copy: Data | None, seed: int) -> None:
        self._cache, self._own_copy, self._seed = cache, own_copy, seed

    @property
    def has_own_copy(self) -> bool:
        return self._own_copy is not None

    def batch(self, lease: Lease, body: memoryview) -> tuple[Any, bool]:
        """The batch, and whether its samples have just been cached."""
        if lease.batch_bytes:
            batch = decode_batch(unpack(body, lease.batch_bytes))
            return batch, lease.keep and self._cache.keep(lease.indices, batch)
        if self._own_copy:
            return self._own_copy.batch(lease.indices, load_seed(self._seed, lease.epoch, lease.index)), False
        return self._cache.batch(lease.indices), False


def _signed(tensor: Tensor) -> Tensor:
    """The same bits. Torch cannot index uint16, float8 and other types that it only stores."""
    return tensor.view(_SIGNED.get(tensor.element_size(), tensor.dtype))


def _holds_only_tensors(tree: Any) -> bool:
    """Strings are part of the skeleton, and differ from batch to batch."""
    if isinstance(tree, dict | list | tuple):
        return all(map(_holds_only_tensors, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, Tensor)
