"""Opening the job's datasets, reading batches from them and telling two datasets apart."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from gradwire.core import clock
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.definition import Job
from gradwire.core.job.seeding import seed_everything
from gradwire.core.job.user_code import user_code
from gradwire.core.tensors.raw import raw_bytes
from gradwire.core.tensors.tree import flatten, map_leaves

_FINGERPRINT_SECONDS = 1.0
_FINGERPRINT_TRIES = 3
_RANDOM_STATE = threading.RLock()


class Fingerprint(msgspec.Struct, frozen=True):
    """A hash of the first `batches` batches of a fixed shuffle; none where items differ from read to read."""

    length: int | None
    batches: int
    digest: str


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Augmentations draw from the global generators, so seeded reads take turns."""
    if seed is None:
        yield
        return
    with _RANDOM_STATE:
        seed_everything(seed)
        yield


class Data:
    """One of the job's datasets, read through the job's `collate`."""

    def __init__(self, job: Job, role: str, seed: int) -> None:
        self._role = role
        self._collate: Callable[[list[Any]], Any] = job.collate or default_collate
        with seeded(seed), user_code(f"the job's {role}()"):  # seeded, so that a random split comes out the same
            self.dataset = getattr(job, role)()
        self._make: Callable[[], Any] = getattr(job, role)
        self._is_fresh = True
        sized = hasattr(self.dataset, "__len__")
        self.is_batched = job.batch_size is None or isinstance(self.dataset, DataLoader)  # its items are batches
        self.is_stream = (
            self.is_batched
            or isinstance(self.dataset, IterableDataset)
            or not (sized and hasattr(self.dataset, "__getitem__"))
        )
        self.batch_size = int(job.batch_size or 1)
        if isinstance(self.dataset, Mapping) and isinstance(next(iter(self.dataset), None), str):
            names = ", ".join(map(str, itertools.islice(self.dataset, 5)))
            raise UsageError(f"the job's {role}() returned a dict ({names}); return one dataset, such as one split")
        is_pair = isinstance(self.dataset, tuple) and len(self.dataset) == 2
        if is_pair and all(isinstance(x, torch.Tensor | np.ndarray) for x in self.dataset):
            raise UsageError(f"the job's {role}() returned a pair of arrays; wrap them in torch's TensorDataset")
        if isinstance(self.dataset, str | bytes):
            raise UsageError(f"the job's {role}() returned text, not a dataset")
        if self.is_stream and not (hasattr(self.dataset, "__iter__") or hasattr(self.dataset, "__getitem__")):
            raise UsageError(f"the job's {role}() returned a {type(self.dataset).__name__}, not a dataset")
        if self.is_batched and job.collate:
            raise UsageError(f"the job's {role}() gives ready batches, so collate= has nothing to do: drop it")
        if isinstance(self.dataset, Iterator) and not (job._is_size_given or job.collate):
            with seeded(seed), user_code(f"reading {role}()"):
                self.is_batched = _looks_like_a_batch(next(self._items(), None))
        self.length = _length(self.dataset) if sized else None  # of ready batches, their number
        if self.length == 0 or (self.is_stream and next(self._peek(1), None) is None):
            raise UsageError(f"the dataset that the job's {role}() returned is empty")

    def batch(self, indices: Sequence[int], seed: int | None) -> Any:
        if type(self.dataset) is TensorDataset and self._collate is default_collate:
            rows = torch.tensor(indices)
            return [tensor.index_select(0, rows) for tensor in self.dataset.tensors]
        with seeded(seed), user_code(f"reading samples {list(indices)} of {self._role}()", GradwireError):
            read_many = getattr(self.dataset, "__getitems__", None)
            return self._collated(read_many(list(indices)) if read_many else [self.dataset[i] for i in indices])

    def stream(self, batch_size: int, epoch: int, seed_of: Callable[[int], int]) -> Iterator[tuple[Any, int]]:
        """One pass over an iterable dataset, as (batch, samples)."""
        items = None
        for index in itertools.count():
            with seeded(seed_of(index)), user_code(f"reading batch {index} of {self._role}()", GradwireError):
                if items is None:
                    getattr(self.dataset, "set_epoch", lambda _: None)(epoch)
                    getattr(getattr(self.dataset, "sampler", None), "set_epoch", lambda _: None)(epoch)
                    items = self._items()
                taken = list(itertools.islice(items, 1 if self.is_batched else batch_size))
                if not taken:
                    return
                batch = taken[0] if self.is_batched else self._collated(taken)
            yield batch, _rows(batch) if self.is_batched else len(taken)

    def _items(self) -> Iterator[Any]:
        """A generator can be read once, so each pass asks the job for another."""
        if isinstance(self.dataset, Iterator) and not self._is_fresh:
            spent, self.dataset = self.dataset, self._make()
            if self.dataset is spent:
                raise UsageError(
                    f"the job's {self._role}() must make a new iterator each time: it is read more than once"
                )
        self._is_fresh = False
        items: Iterator[Any] = iter(self.dataset)
        return items

    def _peek(self, batch_size: int) -> Generator[Any]:
        """The first pass, leaving a DataLoader's own generator where it was."""
        generator = self.dataset.generator if isinstance(self.dataset, DataLoader) else None
        state = generator.get_state() if generator else None
        try:
            yield from (batch for batch, _ in self.stream(batch_size, 0, lambda _: 0))
        finally:
            if generator and state is not None:
                generator.set_state(state)

    def fingerprint(self, batch_size: int, like: Fingerprint | None = None) -> Fingerprint:
        """Hash as much as about a second allows, or the same batches as `like` did."""
        if like is None and len({self._hash(batch_size, lambda count: count < 1)[1] for _ in range(2)}) > 1:
            return Fingerprint(self.length, *self._hash(batch_size, lambda _: False))
        until = clock.now() + _FINGERPRINT_SECONDS
        wanted = (lambda count: count < like.batches) if like else (lambda count: not count or clock.now() < until)
        return Fingerprint(self.length, *self._hash(batch_size, wanted))

    def sample_batch(self) -> Any:
        with contextlib.closing(self._in_fixed_order(self.batch_size)) as batches:
            return next(batches, None)

    def _collated(self, items: list[Any]) -> Any:
        if self._collate is not default_collate:
            return self._collate(items)
        try:
            return default_collate([map_leaves(item, _writable) for item in items] if _has_maps(items[0]) else items)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{error}; items that torch cannot stack need a collate= in the job") from None

    def _hash(self, batch_size: int, wanted: Callable[[int], bool]) -> tuple[int, str]:
        hasher, count = hashlib.sha256(), 0
        batches = self._in_fixed_order(batch_size)
        while wanted(count) and (batch := next(batches, None)) is not None:
            try:
                skeleton, tensors = flatten(batch)
            except TypeError as error:
                raise UsageError(f"a batch of {self._role}() cannot travel: {error}") from None
            hasher.update(msgspec.msgpack.encode(skeleton))
            for tensor in tensors:
                hasher.update(raw_bytes(tensor))
            count += 1
        return count, hasher.hexdigest()

    def _in_fixed_order(self, batch_size: int) -> Generator[Any]:
        if self.is_stream:
            return self._peek(batch_size)
        length = self.length or 0
        starts = np.random.RandomState(0).permutation(-(-length // batch_size)) * batch_size  # frozen across versions
        return self._readable(range(start, min(start + batch_size, length)) for start in map(int, starts))

    def _readable(self, batches: Iterator[range]) -> Generator[Any]:
        """One damaged sample is for the run to report or skip. If nothing can be read, the job is at fault."""
        failures: list[GradwireError] = []
        has_read = False
        for indices in batches:
            try:
                batch = self.batch(indices, 0)
            except GradwireError as error:
                failures.append(error)
                if not has_read and len(failures) == _FINGERPRINT_TRIES:
                    break
            else:
                has_read = True
                yield batch
        if not has_read:
            raise UsageError(str(failures[0])) from failures[0].__cause__


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:  # a DataLoader over a stream
        return None


def _rows(batch: Any) -> int:
    """The samples in a ready batch: the length of its first tensor, or of its first list of samples."""
    if isinstance(batch, Mapping):
        return _rows(next(iter(batch.values()), None))
    if isinstance(batch, list | tuple) and batch:
        first = batch[0]
        return max(1, len(first)) if isinstance(first, list | tuple) and not _are_fields(first) else _rows(first)
    return max(1, len(batch)) if getattr(batch, "ndim", 0) else 1


def _are_fields(items: Sequence[Any]) -> bool:
    return len(items) == 2 and _looks_like_a_batch(items)


def _looks_like_a_batch(item: Any) -> bool:
    shapes: list[tuple[int, ...]] = []
    map_leaves(item, lambda leaf: shapes.append(tuple(getattr(leaf, "shape", ()))))
    return any(len(shape) > 1 for shape in shapes) and len({shape[:1] for shape in shapes}) == 1


def _has_maps(item: Any) -> bool:
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else [item]
    return any(isinstance(part, np.ndarray) and not part.flags.writeable for part in parts)


def _writable(leaf: Any) -> Any:
    """Torch warns of undefined behaviour when it is given a row of a read-only memory map."""
    return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf


def data_difference(ours: Fingerprint, theirs: Fingerprint, there: str) -> str | None:
    if ours.length != theirs.length:
        return f"it has {ours.length} samples here and {theirs.length} {there}"
    return None if ours == theirs else f"its samples differ from those {there}"
