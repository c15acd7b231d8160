"""What `run.batches` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gradwire.core.errors import UsageError
from gradwire.worker.script.data.sources import Cut, Shuffled, without_accelerate
from gradwire.worker.script.group.starting import AnyLoop


class Batches:
    def __init__(self, loop: AnyLoop | None, loader: Any) -> None:
        self._loop, self._loader = loop, loader

    @classmethod
    def of(
        cls,
        loop: AnyLoop | None,
        data: Any,
        size: int | None,
        collate: Callable[[list[Any]], Any] | None,
        drop_last: bool,
    ) -> Batches:
        kind, is_indexed = type(data).__name__, hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if isinstance(data, DataLoader) and (size or collate or drop_last):
            raise UsageError("run.batches(loader) takes the loader alone: it has its own batch size and collation")
        if size is None:
            if (is_indexed and not isinstance(data, DataLoader)) or isinstance(data, IterableDataset):
                raise UsageError(f"run.batches() needs a DataLoader, or a batch size with this {kind}")
            if not isinstance(data, Iterable):
                raise UsageError(f"run.batches() needs a DataLoader, or a dataset and a batch size, not a {kind}")
            return cls(loop, data)
        if isinstance(data, IterableDataset):
            return cls(loop, DataLoader(data, size, collate_fn=collate, drop_last=drop_last))
        if not is_indexed:
            raise UsageError(f"run.batches() needs a dataset with __len__ and __getitem__, not a {kind}")
        if not (batches := len(data) // size if drop_last else -(-len(data) // size)):
            raise UsageError(f"run.batches(): a dataset of {len(data)} samples gives no batch")
        sampler = Shuffled(len(data), size, batches, loop.offer.seed) if loop else _Alone(len(data), size, batches)
        # With a generator of its own, the loader leaves the script's random numbers as they are.
        return cls(loop, DataLoader(data, batch_sampler=sampler, collate_fn=collate, generator=torch.Generator()))

    def __len__(self) -> int:
        """The batches of one epoch, over all copies."""
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._shared(self._loop) if self._loop else iter(self._loader)

    def _shared(self, loop: AnyLoop) -> Iterator[Any]:
        loader, prepare = without_accelerate(self._loader)
        is_accelerated = loader is not self._loader
        loop.reader.use(loader, Cut(is_told_to_share=True, needs_last=is_accelerated), loop.offer)
        with contextlib.ExitStack() as stack:
            if is_accelerated:  # `accumulate` steps at the end of the loader that it knows to be in use
                self._loader.begin()
                stack.callback(self._loader.end)
            for share in stack.enter_context(contextlib.closing(loop.shares())):
                if is_accelerated:
                    self._loader.end_of_dataloader = share.is_last
                yield from map(prepare, share.batches)


class _Alone:
    def __init__(self, length: int, size: int, batches: int) -> None:
        self._length, self._size, self._batches = length, size, batches

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        return (part.tolist() for part in torch.randperm(self._length).split(self._size)[: self._batches])
