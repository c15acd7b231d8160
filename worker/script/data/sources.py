"""A script's training data, read by its place in an epoch. Copies with the same data find the same batch there."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradwire.core.errors import GradwireError
from gradwire.core.job.shuffling import shuffled
from gradwire.core.tensors.tree import arrays_in, first_length
from gradwire.protocol.messages import Dataset
from gradwire.worker.script.data.fingerprint import digests_of, unsteady_parts
from gradwire.worker.script.data.prefetching import Prefetcher
from gradwire.worker.script.data.randomness import OwnRandom, Seeds, at_epoch

_FIRST_SAMPLES, _FIRST_BATCHES = 32, 2  # that the shortest digest covers
_SAMPLES_READ_TWICE = 4
_MOST_SAMPLES = 2**16  # in a fingerprint, which a quick dataset would otherwise fill its whole second with
_ENDLESS = 2**20  # batches; a sampler that claims more is drawn from bit by bit
_DRAWN_AT_ONCE = 1024
_KEPT_BYTES = 2**27  # of a stream's batches that this copy has passed over, since they may come back to it
_BYTES_BESIDE_ARRAYS = 2**14  # as guessed for each batch

Place = tuple[int, int]  # an epoch, and a step in it


@dataclass(frozen=True)
class Cut:
    """How the loop goes through its loader."""

    batches_per_step: int = 1
    most_batches: float = math.inf  # of an epoch
    is_told_to_share: bool = False  # by run.batches(), so parts of a sample that cannot be compared are passed over
    needs_last: bool = False  # it must know which of its steps is its last of the epoch


@dataclass(frozen=True)
class Loaded:
    batches: list[Any]
    samples: int


class Source(ABC):
    def __init__(self, loader: Any, cut: Cut, seeds: Seeds, length: int) -> None:
        self.loader, self.cut, self._seeds = loader, cut, seeds
        self.steps = math.ceil(min(length, cut.most_batches) / cut.batches_per_step)  # of an epoch; 0 if not known
        self.ahead = 0  # steps that it would like to know of in advance

    @abstractmethod
    def describe(self, key: str) -> Dataset:
        """It has no digests if the data cannot be compared."""

    @abstractmethod
    def has(self, place: Place) -> bool: ...

    @abstractmethod
    def read(self, place: Place, upcoming: Sequence[Place] = ()) -> Loaded | None:
        """None past the end of the epoch."""

    @abstractmethod
    def rest(self) -> None:
        """After a pass."""

    def _numbers(self, step: int) -> range:
        size = self.cut.batches_per_step
        return range(step * size, int(min((step + 1) * size, self.cut.most_batches)))


def open_source(loader: Any, cut: Cut, seeds: Seeds, epoch: int) -> Source:
    """A loader that iterates in a way of its own is read as a stream."""
    own_ways = {"__iter__", "_get_iterator"}
    way = next((kind for kind in type(loader).__mro__ if own_ways & vars(kind).keys()), None)
    if way is DataLoader and not isinstance(loader.dataset, IterableDataset):
        return _Indexed(loader, cut, seeds, epoch)
    return _Stream(loader, cut, seeds, 0)


def without_accelerate(loader: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The loader inside one of Accelerate's, which reads ahead, and what that one does to each batch."""
    if "base_dataloader" not in getattr(loader, "__dict__", ()):
        return loader, lambda batch: batch
    send_to_device = importlib.import_module("accelerate.utils").send_to_device
    device = getattr(loader, "device", None) or getattr(getattr(loader, "state", None), "device", None)
    return loader.base_dataloader, lambda batch: send_to_device(batch, device) if device else batch


class Shuffled:
    """The batch sampler of a dataset that comes with no loader."""

    def __init__(self, length: int, size: int, batches: int, seed: int) -> None:
        self._length, self._size, self._batches, self._seed, self._epoch = length, size, batches, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        order, size = shuffled(self._length, self._size, self._seed, self._epoch)[0], self._size
        return (order[number * size : (number + 1) * size].tolist() for number in range(self._batches))


class _Order:
    """What the sampler gives in one epoch."""

    def __init__(self, loader: DataLoader[Any], epoch: int, seeds: Seeds) -> None:
        self._random, length = OwnRandom(seeds.of_epoch(epoch)), length_of(loader)
        with self._random, at_epoch(loader, epoch, seeds):
            self._rest = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
            self.entries = list(itertools.islice(self._rest, 2 * length if 0 < length < _ENDLESS else _DRAWN_AT_ONCE))

    def at(self, numbers: range) -> list[Any]:
        if numbers.stop > len(self.entries):
            with self._random:
                self.entries += itertools.islice(self._rest, numbers.stop - len(self.entries) + _DRAWN_AT_ONCE)
        return self.entries[numbers.start : numbers.stop]


class _Indexed(Source):
    def __init__(self, loader: DataLoader[Any], cut: Cut, seeds: Seeds, epoch: int) -> None:
        super().__init__(loader, cut, seeds, length_of(loader))
        self.ahead = math.ceil(loader.num_workers / cut.batches_per_step)
        self._orders: dict[int, _Order] = {}
        self._next_epoch = epoch
        self._prefetcher: Prefetcher | None = None

    def describe(self, key: str) -> Dataset:
        entries, dataset = self._order(0).entries, self.loader.dataset
        keys: list[Any] = (
            entries if self.loader.batch_sampler is None else [each for entry in entries for each in entry]
        )
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # whatever the order, if they are numbers
            keys = sorted(map(int, keys)) if all(hasattr(each, "__index__") for each in keys) else keys
        chosen = random.Random(0).sample(keys, min(len(keys), _MOST_SAMPLES))

        def samples(count: int | None = None) -> Iterator[Any]:
            with OwnRandom(0):  # so that augmentation comes out the same
                yield from (dataset[each] for each in chosen[:count])

        unsteady = unsteady_parts(list(samples(_SAMPLES_READ_TWICE)), list(samples(_SAMPLES_READ_TWICE)))
        with contextlib.closing(samples()) as items:  # type: ignore[type-var]
            is_comparable = self.cut.is_told_to_share or not unsteady
            digests = digests_of(items, key, _FIRST_SAMPLES, unsteady) if is_comparable else []
        order = digests_of([entries, self.cut.batches_per_step], key, first=2)[0]
        return Dataset(self.steps, len(keys), digests, order, is_stream=not self.steps)

    def has(self, place: Place) -> bool:
        return place[1] < self.steps if self.steps else bool(self._entries(place))

    def read(self, place: Place, upcoming: Sequence[Place] = ()) -> Loaded | None:
        if not (entries := self._entries(place)):
            return None
        self._prefetcher = self._prefetcher or Prefetcher(self.loader)
        wanted = entries + [entry for later in upcoming if later[0] == place[0] for entry in self._entries(later)]
        batches = [self._prefetcher.load(wanted[number:]) for number in range(len(entries))]
        is_batched = self.loader.batch_sampler is not None
        return Loaded(batches, sum(map(len, entries) if is_batched else map(_samples_in, batches)))

    def rest(self) -> None:
        """Workers that are not persistent see the dataset anew in each epoch."""
        self._prefetcher = self._prefetcher if self.loader.persistent_workers else None

    def _entries(self, place: Place) -> list[Any]:
        return self._order(place[0]).at(self._numbers(place[1]))

    def _order(self, epoch: int) -> _Order:
        """Epochs that this copy has missed are drawn too, since a sampler may have a state."""
        for missing in range(min(self._next_epoch, epoch), epoch + 1) if epoch not in self._orders else ():
            self._orders = dict(list(self._orders.items())[-1:]) | {missing: _Order(self.loader, missing, self._seeds)}
            self._next_epoch = max(self._next_epoch, missing + 1)
        return self._orders[epoch]


class _Stream(Source):
    """Every copy reads all of it, and passes over the others' batches."""

    def __init__(self, loader: Any, cut: Cut, seeds: Seeds, length: int) -> None:
        super().__init__(loader, cut, seeds, length)
        self._open = contextlib.ExitStack()
        self._kept: OrderedDict[int, tuple[Any, int]] = OrderedDict()  # by number: a batch and its bytes
        self._epoch: int | None = None
        self._count = self._kept_bytes = 0

    def describe(self, key: str) -> Dataset:
        def first_batches() -> Iterator[Any]:
            for number in itertools.count():
                if self._kept_bytes > _KEPT_BYTES / 2 or not self._reach(0, number):
                    return
                yield self._kept[number][0]

        head = list(itertools.islice(first_batches(), 1))
        is_comparable = not isinstance(self.loader, Iterator) and not unsteady_parts(head, head)
        digests = digests_of(first_batches(), key, _FIRST_BATCHES) if is_comparable else []
        return Dataset(0, length_of(self.loader), digests, f"{self.cut.batches_per_step}", is_stream=True)

    def has(self, place: Place) -> bool:
        numbers = self._numbers(place[1])
        return bool(numbers) and (
            (self._epoch == place[0] and numbers[0] < self._count) or self._reach(place[0], numbers[0])
        )

    def read(self, place: Place, upcoming: Sequence[Place] = ()) -> Loaded | None:
        batches = []
        for number in self._numbers(place[1]):
            if not self._reach(place[0], number):
                break
            batches.append(self._forget(number))
        return Loaded(batches, sum(map(_samples_in, batches))) if batches else None

    def rest(self) -> None:
        self._open.close()
        self._epoch, self._count, self._kept_bytes = None, 0, 0
        self._kept.clear()

    def _reach(self, epoch: int, number: int) -> bool:
        """Whether the stream has that batch, which is then among the kept ones."""
        is_behind = epoch == self._epoch and number < self._count and number not in self._kept
        if is_behind or epoch != self._epoch:
            self._begin(epoch)
        while self._count <= number:
            with self._random:
                found = list(itertools.islice(self._iterator, 1))
            if not found and is_behind:
                raise GradwireError("this copy must take over another's batches, and its stream cannot be read again")
            if not found:
                return False
            size = _BYTES_BESIDE_ARRAYS + sum(each.nbytes for each in arrays_in(found[0]))
            self._kept[self._count], self._count = (found[0], size), self._count + 1
            self._kept_bytes += size
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._forget(next(iter(self._kept)))
        return True

    def _begin(self, epoch: int) -> None:
        self.rest()
        self._epoch, self._random = epoch, OwnRandom(self._seeds.of_epoch(epoch))
        self._open.enter_context(at_epoch(self.loader, epoch, self._seeds))
        with self._random:
            self._iterator = iter(self.loader)
        self._open.callback(delattr, self, "_iterator")  # which ends a loader's workers

    def _forget(self, number: int) -> Any:
        batch, size = self._kept.pop(number)
        self._kept_bytes -= size
        return batch


def length_of(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def _samples_in(batch: Any) -> int:
    return first_length(batch) or 1
