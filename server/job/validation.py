"""Scoring the global model on held-out data."""

from __future__ import annotations

import itertools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradwire.core import clock
from gradwire.core.errors import UsageError
from gradwire.core.job.datasets import Data
from gradwire.core.job.definition import Job
from gradwire.core.job.loss import prepare, score, without_training
from gradwire.core.job.user_code import user_code
from gradwire.core.records import Validation, bounded, weighted_metrics
from gradwire.core.tensors.transfer import on_gpu
from gradwire.server.job.model_copy import ModelCopy
from gradwire.server.model.global_model import ModelValues
from gradwire.server.stats.curves import Parts

log = logging.getLogger(__name__)

_MAX_PARTS = 256
_ENDLESS_BATCHES, _ENDLESS_SECONDS = 10_000, 20.0  # a stream with no length is cut at whichever comes first


class Validator:
    def __init__(self, job: Job, data: Data, copy: ModelCopy, batches: int | None) -> None:
        self._job, self._data, self.copy, self._limit = job, data, copy, batches
        self._may_be_endless = data.length is None and batches is None
        self.names: set[str] = set()  # of every figure so far, finite or not
        self.parts: Parts = []  # of the last validation, for comparing two of them pair by pair

    def run(self, values: ModelValues, rounds: int, samples: int, cancelled: threading.Event) -> Validation | None:
        model = self.copy.model
        with user_code("validation"), on_gpu(self.copy.device):
            self.copy.load(values)
            model.eval()
            means = without_training(model, lambda: self._means(cancelled))
            if self._job.evaluate and not cancelled.is_set():
                means |= without_training(model, self._evaluated)
        self.names.update(means.keys() - {"loss"})
        return None if cancelled.is_set() else Validation(rounds, samples, means.pop("loss", math.nan), means)

    def __iter__(self) -> Iterator[Any]:
        """The batches, as the job's `evaluate` gets them."""
        return (prepare(self._job, raw, self.copy.device, training=False) for raw, _ in self._batches())

    def _evaluated(self) -> dict[str, float]:
        assert self._job.evaluate
        returned = self._job.evaluate(self.copy.model, self)
        if not isinstance(returned, Mapping):
            raise UsageError(f"the job's evaluate() returned a {type(returned).__name__}, not a dict of numbers")
        self.names.update(map(str, returned))
        return {name: value for name, (value, _) in weighted_metrics(returned, 1.0).items()}

    def _means(self, cancelled: threading.Event) -> dict[str, float]:
        job, model, began = self._job, self.copy.model, clock.now()
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        parts = np.zeros((_MAX_PARTS, 2))
        for number, (raw, size) in enumerate(self._batches()):
            if cancelled.is_set() or self._cuts_stream_at(number, clock.now() - began):
                break
            batch = prepare(job, raw, self.copy.device, training=False)
            loss, counted, metrics = score(job, model, batch, size).read()
            returned = {**metrics, **(job.metrics(model, batch) if job.metrics else {})}
            figures = weighted_metrics(returned, counted)
            self.names.update(map(str, returned))
            if not counted:
                continue
            figures["loss"] = (loss, counted)
            parts[number % _MAX_PARTS] += (bounded(loss) * counted, counted)
            for name, (value, weight) in figures.items():
                sums[name] += value * weight
                weights[name] += weight
        self._may_be_endless &= cancelled.is_set()
        self.parts = [(total / weight, weight) for total, weight in parts.tolist() if weight]
        return {name: sums[name] / weights[name] for name in sums}

    def _cuts_stream_at(self, batches: int, seconds: float) -> bool:
        if self._may_be_endless and batches and (batches >= _ENDLESS_BATCHES or seconds >= _ENDLESS_SECONDS):
            log.warning(
                "val() has no length and may be endless, so validation takes %d batches; see --val-batches", batches
            )
            self._limit = batches
        return batches == self._limit

    def _batches(self) -> Iterator[tuple[Any, int]]:
        size, data = self._data.batch_size, self._data
        if data.is_stream:
            yield from itertools.islice(data.stream(size, 0, lambda index: index), self._limit)
            return
        length = data.length or 0
        count = min(length, (self._limit or length) * size)
        chosen = np.arange(length) if count == length else np.random.RandomState(0).permutation(length)[:count]
        for start in range(0, count, size):
            indices = chosen[start : start + size].tolist()
            yield data.batch(indices, seed=start), len(indices)
