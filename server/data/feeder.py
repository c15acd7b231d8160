"""The order of the data: shards, epochs and the batches that come of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradwire.core.errors import UsageError
from gradwire.core.job.datasets import Data, seeded
from gradwire.core.job.definition import Job
from gradwire.core.job.seeding import derive_seed, load_seed
from gradwire.core.job.shuffling import count_shards, shuffled
from gradwire.core.job.user_code import user_code
from gradwire.server.data.ledger import BatchRef

_BATCHES_AT_ONCE = 4096
_STREAMED_AT_ONCE = 4


@dataclass(frozen=True)
class DataShape:
    """What it takes to cut a dataset into batches. Only a stream has to be read for that."""

    length: int | None
    batch_size: int
    drop_last: bool
    sampler: Callable[[int], Iterable[int]] | None = None
    stream: Data | None = None
    is_counted: bool = False  # the workers cut their own batches, so the length is in steps

    @classmethod
    def counted(cls, steps: int) -> DataShape:
        """With 0 steps, the first epoch has no end."""
        return cls(steps or None, 1, False, is_counted=True)

    @classmethod
    def of(cls, job: Job, data: Data) -> DataShape:
        return cls(data.length, data.batch_size, job.drop_last, job.sampler, data if data.is_stream else None)


class Feeder:
    def __init__(
        self,
        data: DataShape,
        seed: int,
        epochs: float | None,
        start: tuple[int, int] = (0, 0),
        batches: int | None = None,
    ) -> None:
        """`start` is an epoch and the number of its first batch."""
        self._data, self._seed = data, seed
        self._epochs = math.inf if epochs is None else epochs
        if data.stream and data.sampler:
            raise UsageError("a sampler needs a dataset with __getitem__ and __len__, and train() is iterable")
        if data.stream and data.length is None and epochs is not None and epochs % 1:
            raise UsageError(
                "a fraction of an epoch needs the dataset's length: give it __len__, or use --steps or --max-time"
            )
        self.shards = 1 if data.stream or data.is_counted else count_shards(data.length or 0, data.batch_size)
        self._refs = itertools.islice(self._all_refs(*start), batches and max(0, batches - start[1]))
        self._next = next(self._refs, None)

    def take(self) -> tuple[list[BatchRef], bool]:
        """Some batches of one epoch, and whether they are the run's last."""
        taken: list[BatchRef] = []
        most = _STREAMED_AT_ONCE if self._data.stream else _BATCHES_AT_ONCE
        while self._next is not None and len(taken) < most and not (taken and self._next.index == 0):
            taken.append(self._next)
            self._next = next(self._refs, None)
        return taken, self._next is None

    def _all_refs(self, first_epoch: int, number: int) -> Iterator[BatchRef]:
        for epoch in itertools.takewhile(lambda epoch: epoch < self._epochs, itertools.count(first_epoch)):
            first, covered = number, 0.0
            cut = self._streamed if self._data.stream else self._counted if self._data.is_counted else self._indexed
            for ref in cut(epoch, first):
                if self._epochs - epoch < 1 and covered >= self._epochs - epoch - 1e-9:
                    return
                covered += ref.share
                number += 1
                yield ref
            if number == first:
                cause = "drop_last leaves no batch" if self._data.drop_last else "there are no samples"
                raise UsageError(f"epoch {epoch} is empty: {cause}")

    def _counted(self, epoch: int, first_number: int) -> Iterator[BatchRef]:
        steps = self._data.length
        for index in range(steps) if steps else itertools.count():
            yield BatchRef(
                first_number + index, epoch, index, 0, 0, 1 / steps if steps else 0.0, epoch_steps=steps or 0
            )

    def _indexed(self, epoch: int, first_number: int) -> Iterator[BatchRef]:
        size, length = self._data.batch_size, self._data.length or 0
        order, shard_of = self._sampled(epoch) if self._data.sampler else shuffled(length, size, self._seed, epoch)
        if self._data.drop_last:
            order = order[: len(order) // size * size]
        for index, start in enumerate(range(0, len(order), size)):
            indices = order[start : start + size]
            shard = int(shard_of[min(index, len(shard_of) - 1)])
            yield BatchRef(first_number + index, epoch, index, shard, len(indices), len(indices) / len(order), indices)

    def _sampled(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        assert self._data.sampler is not None
        with seeded(derive_seed(self._seed, "epoch", epoch)), user_code(f"the job's sampler({epoch})"):
            order = np.fromiter(self._data.sampler(epoch), np.int64)
        outside = order[(order < 0) | (order >= (self._data.length or 0))]
        if len(outside):
            raise UsageError(f"the job's sampler({epoch}) gave index {outside[0]} for {self._data.length} samples")
        batches = -(-len(order) // self._data.batch_size)
        return order, np.arange(batches) * self.shards // max(batches, 1)

    def _streamed(self, epoch: int, first_number: int) -> Iterator[BatchRef]:
        size, stream = self._data.batch_size, self._data.stream
        assert stream
        batches = stream.stream(size, epoch, lambda index: load_seed(self._seed, epoch, index))
        if self._data.drop_last and not stream.is_batched:
            batches = (batch for batch in batches if batch[1] == size)
        covered, following = 0.0, next(batches, None)
        for index in itertools.count():
            if following is None:
                return
            (content, samples), following = following, next(batches, None)
            share = (1 if stream.is_batched else samples) / self._data.length if self._data.length else 0.0
            share = 1 - covered if following is None else min(share, 1 - covered)
            covered += share
            yield BatchRef(first_number + index, epoch, index, 0, samples, share, content=content)
