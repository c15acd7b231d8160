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
from gradwire.core.job.user_code import user_code
from gradwire.server.data.ledger import BatchRef

_MAX_SHARDS = 64
_MIN_SHARD_BATCHES = 8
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
        if data.length is None and epochs is not None and epochs % 1:
            raise UsageError(
                "a fraction of an epoch needs the dataset's length: give it __len__, or use --steps or --max-time"
            )
        self.shards = max(1, min(_MAX_SHARDS, (data.length or 0) // data.batch_size // _MIN_SHARD_BATCHES))
        self.shards = 1 if data.stream else self.shards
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
            for ref in self._streamed(epoch, first) if self._data.stream else self._indexed(epoch, first):
                if self._epochs - epoch < 1 and covered >= self._epochs - epoch - 1e-9:
                    return
                covered += ref.share
                number += 1
                yield ref
            if number == first:
                cause = "drop_last leaves no batch" if self._data.drop_last else "there are no samples"
                raise UsageError(f"epoch {epoch} is empty: {cause}")

    def _indexed(self, epoch: int, first_number: int) -> Iterator[BatchRef]:
        size = self._data.batch_size
        order, shard_of = self._sampled(epoch) if self._data.sampler else self._shuffled(epoch)
        if self._data.drop_last:
            order = order[: len(order) // size * size]
        for index, start in enumerate(range(0, len(order), size)):
            indices = order[start : start + size]
            shard = int(shard_of[min(index, len(shard_of) - 1)])
            yield BatchRef(first_number + index, epoch, index, shard, len(indices), len(indices) / len(order), indices)

    def _shuffled(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The epoch's samples in order, and each batch's shard.

        Shards are drawn at random, so sorted data still gives mixed batches. RandomState's streams are frozen,
        so a run resumes on any NumPy.
        """
        size, length = self._data.batch_size, self._data.length or 0
        everything = np.random.RandomState(derive_seed(self._seed, "shards")).permutation(length).astype(np.int64)
        cuts = np.arange(1, self.shards) * (length // size) // self.shards * size
        shards = np.split(everything, cuts)
        random = np.random.RandomState(derive_seed(self._seed, "epoch", epoch))
        sequence = random.permutation(self.shards)
        shuffled = [random.permutation(shards[shard]) for shard in sequence]
        whole = [samples[: len(samples) // size * size] for samples in shuffled]
        rest = [samples[len(samples) // size * size :] for samples in shuffled]
        shard_of = np.repeat(sequence, [len(samples) // size for samples in whole])
        return np.concatenate(whole + rest), shard_of if len(shard_of) else sequence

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
