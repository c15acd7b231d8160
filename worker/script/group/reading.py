"""A group's steps. Each rank trains on a batch of its own, so one step takes as many leases as there are ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import msgspec
import torch

from gradwire.core.errors import UsageError
from gradwire.protocol.messages import Dataset, Offer, Reading
from gradwire.worker.client import Client
from gradwire.worker.script.data.randomness import Seeds
from gradwire.worker.script.data.reader import Reader, Share, Wait
from gradwire.worker.script.data.sources import Cut, Loaded, Place, Source, length_of, open_source
from gradwire.worker.script.group.loaders import whole_loader
from gradwire.worker.script.group.ranks import Ranks
from gradwire.worker.session import Session

MOST_RANKS = 30  # a worker holds at most 64 leases, and needs those of two steps


class Load(msgspec.Struct, tag=True):
    """The leader's order to read one step."""

    places: list[Place]
    upcoming: list[Place]


class RankReader:
    """What every rank has. A framework sees steps and positions as its own loader counts them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._own_seed = ranks, torch.initial_seed() % 2**63
        self.epoch = self.position = self.limit = self.steps = 0  # as in Reader
        self.source: Source | None = None
        self.batches: list[Any] = []  # of the step that was loaded last
        self.has_share: Callable[[], bool] = bool
        self._loader: Any = None
        self._description: Dataset | None = None
        self._width = ranks.count  # the places of one step; 1 if each rank has other data

    def use(self, loader: Any, cut: Cut, offer: Offer, start: int = 0) -> None:
        if loader is self._loader:
            return
        if self._ranks.count > MOST_RANKS:
            raise UsageError(f"a group that shares out epochs has at most {MOST_RANKS} ranks: start several groups")
        whole, length = whole_loader(loader), length_of(loader)
        seeds, epoch = Seeds(offer.seed, offer.script_seed, self._own_seed), self.epoch if self.source else 0

        def opened() -> Source:
            most = math.inf if 0 < length <= cut.most_batches else cut.most_batches * self._width
            return open_source(whole, dataclasses.replace(cut, most_batches=most), seeds, epoch)

        self._loader, self.source = loader, opened()
        if self._description is None:
            described = self._ranks.from_all(self.source.describe(offer.run_id))
            self._description = described[0]
            if whole is loader and not all(each.digests[:1] == described[0].digests[:1] != [] for each in described):
                self._width = 1
                self.source = self.source if cut.most_batches == math.inf else opened()
                self._description = _of_unlike_ranks(described, self.source.steps)
        own_steps = math.ceil(min(length, cut.most_batches) / cut.batches_per_step)
        self.steps = own_steps if self.source.steps else 0
        if len(set(self._ranks.from_all(self.source.steps))) > 1:
            raise UsageError("the ranks' loaders differ in length, so some would wait for ever for the others")

    def load(self, order: Load) -> list[int]:
        """The samples of each place. Ranks that have none repeat another's, since all must take every step."""
        assert self.source
        rank, count = self._ranks.rank, self._ranks.count
        number = rank % len(order.places)
        loaded = self.source.read(order.places[number], order.upcoming[rank % self._width :: self._width])
        counted = [0] * (len(order.places) + count)
        if loaded:
            counted[number] = loaded.samples if rank < len(order.places) or self._width == 1 else 0
            counted[len(order.places) + rank] = len(loaded.batches)
        sums = self._ranks.sum(counted)
        samples, lengths = sums[: len(order.places)], sums[len(order.places) :]
        if not all(lengths):
            raise UsageError("one rank's data has ended before the others', so they would wait for ever")
        assert loaded
        self.batches = list(itertools.islice(itertools.cycle(loaded.batches), max(lengths)))
        return samples

    def rest(self) -> None:
        self.batches = []
        if self.source:
            self.source.rest()


class LeadingReader(RankReader):
    """The leader's. A plain reader inside it takes the leases, and reads only their places."""

    def __init__(self, ranks: Ranks, client: Client, wait: Wait) -> None:
        super().__init__(ranks)
        self._client, self._places = client, Reader(client, wait)

    @property
    def is_used(self) -> bool:
        return self._places.is_used

    @property
    def own(self) -> Reading | None:
        own = self._places.own
        return own and msgspec.structs.replace(own, start=self._in_steps(own.start))

    @property
    def own_position(self) -> int:
        return self._places.position

    def remind(self, session: Session) -> None:
        self._places.remind(session)

    def use(self, loader: Any, cut: Cut, offer: Offer, start: int = 0) -> None:
        earlier = self.source
        super().use(loader, cut, offer, start)
        if self.source and self._description and self.source is not earlier:
            self._places.take(_Places(self.source, self._description, self._width), offer, self._in_places(start))

    def awaits_share(self) -> bool:
        with self._counting_places():
            return self._places.has_share()

    def shares(self) -> Generator[Share]:
        unleased = 0  # samples of a stream's further batches, which count with its last lease
        with contextlib.closing(self._places.shares()) as singles:
            try:
                while taken := self._take(singles):
                    places = [place for share in taken for place in share.batches]
                    samples = iter(self._load(places))
                    leases, total = [], 0
                    for share in taken:
                        own = sum(itertools.islice(samples, len(share.batches)))
                        total, unleased = total + own, unleased + own
                        leases += [(session, lease, unleased) for session, lease, _ in share.leases]
                        unleased *= not share.leases
                    position = self._in_steps(taken[0].position)
                    yield Share(self.batches, total, position, taken[-1].is_last, leases)
            finally:
                self.rest()

    def _take(self, singles: Iterator[Share]) -> list[Share]:
        taken: list[Share] = []
        with self._counting_places():
            for share in singles:
                taken.append(share)
                if share.is_last or len(taken) == self._width:
                    break
        return taken

    def _load(self, places: list[Place]) -> list[int]:
        self.batches, session = [], self._client.session
        if not places:
            return []
        order = Load(places, [(lease.epoch, lease.index) for lease in (session.leases if session else ())])
        self._ranks.from_leader(order, Load)
        return self.load(order)

    @contextlib.contextmanager
    def _counting_places(self) -> Iterator[None]:
        self._places.epoch, self._places.limit = self.epoch, self._in_places(self.limit)
        yield
        self.epoch, self.position = self._places.epoch, self._in_steps(self._places.position)
        if 0 < self._places.limit <= self._places.position:
            self.position = self.limit

    def _in_steps(self, places: int) -> int:
        return places * self.steps // self._places.steps if self._places.steps else places // self._width

    def _in_places(self, steps: int) -> int:
        assert self.source
        return -(-steps * self.source.steps // self.steps) if self.steps else steps * self._width


class _Places(Source):
    """Its batches are their own places."""

    def __init__(self, source: Source, description: Dataset, width: int) -> None:
        self._source, self._description = source, description
        self.loader, self.cut = source.loader, dataclasses.replace(source.cut, needs_last=True)
        self.steps, self.ahead = source.steps, (2 + source.ahead) * width

    def describe(self, key: str) -> Dataset:
        return self._description

    def has(self, place: Place) -> bool:
        return self._source.has(place)

    def read(self, place: Place, upcoming: Sequence[Place] = ()) -> Loaded | None:
        return Loaded([place], 0) if self.has(place) else None

    def rest(self) -> None:
        """The reader rests the source itself, after the step's batches are read."""


def _of_unlike_ranks(described: list[Dataset], steps: int) -> Dataset:
    """Only a group that has divided the same data in the same way has the same."""
    firsts = [digest for each in described for digest in each.digests[:1]]
    digests = [hashlib.sha256("".join(firsts).encode()).hexdigest()[:24]] if len(firsts) == len(described) else []
    samples = sum(each.samples for each in described)
    return msgspec.structs.replace(described[0], steps=steps, samples=samples, digests=digests)
