"""Copies of a seeded script read the same batches at the same time. This gives each an order of its own."""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradwire.core.job.seeding import derive_seed
from gradwire.worker.script.watching.hooks import replaced

log = logging.getLogger(__name__)

_WINDOW = 256  # a stream's samples, or an endless sampler's batches, that are held in memory at once


@contextlib.contextmanager
def own_order(loader: Any, index: int) -> Iterator[None]:
    """The loader gives what it gave, in another order for each index. That of index 0 stays."""
    if not index:
        yield
        return
    is_stream = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    if is_stream:
        log.warning("the training data cannot be read by index: unless each copy has its own, all read the same part")
    if not isinstance(loader, DataLoader):
        yield
        return
    name = "dataset" if is_stream else "sampler" if loader.batch_sampler is None else "batch_sampler"
    reordered = (_Stream if is_stream else _Reordered)(getattr(loader, name), index)
    loader._iterator = None  # persistent workers would keep the old order
    try:
        with replaced(loader, name, reordered):
            yield
    finally:
        loader._iterator = None


class _Reordered:
    """Each pass begins further on and wraps around, which keeps what the sampler means: weights, groups, neighbours."""

    def __init__(self, source: Any, index: int) -> None:
        self._source, self._index = source, index

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        try:
            length = len(self._source)
        except (TypeError, NotImplementedError):
            yield from self._shuffled()
            return
        bits = f"{self._index:b}"  # reversed, they give 1/2, 1/4, 3/4, ...: far apart for any number of copies
        start = length * int(bits[::-1], 2) >> len(bits)
        items = iter(self._source)
        first = list(itertools.islice(items, min(start, self._index << 16)))  # a length may stand for "endless"
        yield from items
        yield from first

    def _shuffled(self) -> Iterator[Any]:
        items, generator = iter(self._source), random.Random(derive_seed("order", self._index))
        while window := list(itertools.islice(items, _WINDOW)):
            generator.shuffle(window)
            yield from window


class _Stream(_Reordered, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return self._shuffled()
