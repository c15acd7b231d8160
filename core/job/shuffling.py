"""The order in which a run goes through a dataset that has no sampler of its own."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gradwire.core.job.seeding import derive_seed

_MAX_SHARDS = 64
_MIN_SHARD_BATCHES = 8


def count_shards(length: int, batch_size: int) -> int:
    return max(1, min(_MAX_SHARDS, length // batch_size // _MIN_SHARD_BATCHES))


def shuffled(length: int, size: int, seed: int, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The epoch's samples in order, and the shard of each batch of `size`.

    Shards are drawn at random, so sorted data still gives mixed batches. RandomState's streams are frozen,
    so a run resumes on any NumPy.
    """
    count = count_shards(length, size)
    everything = np.random.RandomState(derive_seed(seed, "shards")).permutation(length).astype(np.int64)
    shards = np.split(everything, np.arange(1, count) * (length // size) // count * size)
    random = np.random.RandomState(derive_seed(seed, "epoch", epoch))
    sequence = random.permutation(count)
    mixed = [random.permutation(shards[shard]) for shard in sequence]
    whole = [samples[: len(samples) // size * size] for samples in mixed]
    rest = [samples[len(samples) // size * size :] for samples in mixed]
    shard_of = np.repeat(sequence, [len(samples) // size for samples in whole])
    return np.concatenate(whole + rest), shard_of if len(shard_of) else sequence
