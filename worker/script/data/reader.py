"""Which steps of each epoch fall to this copy: those that the server leases, or all of data that is its own."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from gradwire.core.errors import UsageError
from gradwire.protocol.messages import EVERY_EPOCH, Declare, EpochEnds, Lease, Offer, Reading, WantBatches
from gradwire.worker.client import Client
from gradwire.worker.script.data.randomness import Seeds
from gradwire.worker.script.data.sources import Cut, Loaded, Source, open_source
from gradwire.worker.session import Session

log = logging.getLogger(__name__)

_MOST_AHEAD = 62

Wait = Callable[[Callable[[Session], bool]], Session | None]  # None once the run has ended


@dataclass(frozen=True)
class Share:
    """The batches of one step."""

    batches: list[Any]
    samples: int
    position: int  # the steps before it: the whole run's on shared data, and else this copy's
    is_last: bool = False  # that this copy has of the epoch
    leases: Sequence[tuple[Session, Lease, int]] = ()  # that it completes, each with all of its samples


class Reader:
    def __init__(self, client: Client, wait: Wait) -> None:
        self._client, self._wait, self._own_seed = client, wait, torch.initial_seed() % 2**63
        self.epoch = 0  # of the next pass
        self.position = 0  # as in a share. After a pass, that of the epoch's end
        self.limit = 0  # the position at which the loop ends, if it ends in mid-epoch
        self.own: Reading | None = None  # once the data has proved to be this copy's own
        self._source: Source | None = None
        self._declared: Declare | None = None
        self._is_one_pass = self._has_told = False
        self._most_epochs = math.inf  # of that one pass

    @property
    def is_used(self) -> bool:
        return self._source is not None

    @property
    def steps(self) -> int:
        """Of an epoch; 0 if that is not known."""
        return self._source.steps if self._source else 0

    @property
    def own_position(self) -> int:
        """As the server counts it."""
        return self.position

    def use(self, loader: Any, cut: Cut, offer: Offer, start: int = 0) -> None:
        """Before each pass. `start` is the position of a loop that has restored its own state."""
        earlier, seeds = self._source, Seeds(offer.seed, offer.script_seed, self._own_seed)
        if not earlier or earlier.loader is not loader:
            self.take(open_source(loader, cut, seeds, self.epoch if earlier else 0), offer, start)

    def take(self, source: Source, offer: Offer, start: int) -> None:
        earlier, cut = self._source, source.cut
        if earlier and cut.is_told_to_share and not self.own and source.steps != earlier.steps:
            raise UsageError(
                f"run.batches() has {source.steps} batches here, and {earlier.steps} in this run. A run has one "
                "training set: go through any other, such as that for validation, by itself"
            )
        self._source, self._is_one_pass = source, cut.is_told_to_share and offer.sets_length
        self._most_epochs = offer.epochs or math.inf
        if self._declared is None:
            data, ahead = source.describe(offer.run_id), min(_MOST_AHEAD, source.ahead + cut.needs_last)
            self._declared = Declare(data, start, ahead, cut.is_told_to_share, is_own=not data.digests)

    def remind(self, session: Session) -> None:
        """A server that has restarted does not know this copy's data."""
        if self._declared:
            session.tell(self._declared)

    def has_share(self) -> bool:
        """Of the next pass. It waits until that is known."""
        assert self._source
        if not self.own and (session := self._await_lease()):
            return session.has_lease
        end = (self.epoch + 1) * self._source.steps
        return self.own is not None and not (0 < end <= self.own.start) and not self._client.has_ended

    def shares(self) -> Generator[Share]:
        """One epoch. On shared data it ends when all are in the model, since a lost copy's come back."""
        assert self._source
        source = self._source
        try:
            if not self.own:
                yield from self._leased(source)
            self.epoch += 1
            while self.own:
                yield from self._all_of(source, self.epoch - 1, self.own)
                if not self._is_one_pass or self._client.has_ended or self.epoch >= self._most_epochs:
                    break
                self.epoch += 1
        finally:
            source.rest()

    # Shared data

    def _leased(self, source: Source) -> Iterator[Share]:
        while (session := self._await_lease()) and session.has_lease:
            lease = session.take_lease()[0]
            upcoming = [(each.epoch, each.index) for each in session.leases]
            loaded = source.read((lease.epoch, lease.index), upcoming)
            if loaded is None and not lease.epoch_steps:
                session.tell(EpochEnds(_first_missing(source, lease)))
                continue
            self.position, loaded = lease.position, loaded or Loaded([], 0)  # this epoch may be shorter than the first
            samples, index = loaded.samples, lease.index + 1
            while lease.epoch_steps == lease.index + 1 and (further := source.read((lease.epoch, index))):  # or longer
                yield Share(loaded.batches, loaded.samples, lease.position)
                loaded, samples, index = further, samples + further.samples, index + 1
            may_be_past_end = source.cut.needs_last and not lease.epoch_steps
            is_last = not upcoming or (may_be_past_end and not source.has(upcoming[0]))
            yield Share(loaded.batches, loaded.samples, lease.position, is_last, [(session, lease, samples)])
            self.position = lease.position + 1

    def _await_lease(self) -> Session | None:
        """The session has none if the epoch is done. None if there will be no more, or the data is this copy's own."""
        assert self._source and self._declared
        wanted = WantBatches(EVERY_EPOCH if self._is_one_pass else self.epoch + 1, self.limit)
        needs_last = self._source.cut.needs_last

        def is_answered(session: Session) -> bool:
            self.remind(session)
            if not (orders := session.orders) or not orders.reading or not orders.reading.is_shared:
                return bool(orders and orders.reading)
            session.tell(wanted)
            if session.has_lease:
                return not needs_last or len(session.leases) > 1 or session.has_all_leases
            return orders.epochs_done >= wanted.epochs

        session = self._wait(is_answered)
        if not (session and session.orders and (reading := session.orders.reading)):
            return None
        self._announce(reading)
        if reading.is_shared:
            is_at_limit = session.orders.epochs_done == EVERY_EPOCH
            end = self.limit if is_at_limit else min(session.orders.epoch_start, self.limit or EVERY_EPOCH)
            self.position = self.position if session.has_lease else end
            return session
        self.own, self._declared = reading, msgspec.structs.replace(self._declared, is_own=True, start=reading.start)
        self.position = session.orders.epoch_start if self.position else 0  # it may have begun as shared
        self._has_told = False
        self._announce(reading)
        return None

    def _announce(self, reading: Reading) -> None:
        if not self._has_told and reading.is_shared == (self.own is None):
            self._has_told = True
            log.info("this copy %s", "shares out each epoch" if reading.is_shared else "trains on all of its own data")

    # Data of its own

    def _all_of(self, source: Source, epoch: int, own: Reading) -> Iterator[Share]:
        """Without the steps that an earlier process has taken on this data."""
        bits, steps = f"{own.turn:b}", source.steps  # reversed, they give 1/2, 1/4, 3/4, ...: far apart for any number
        first = steps * int(bits[::-1], 2) >> len(bits)
        self.position = epoch * steps or self.position

        def place(number: int) -> tuple[int, int]:
            return epoch, (first + number) % steps if number < steps else number

        for number in itertools.count():
            if self._client.has_ended or 0 < self.limit <= self.position:
                return
            if self.position < own.start:
                if not source.has(place(number)):
                    return
                self.position += 1
                continue
            upcoming = [place(later) for later in range(number + 1, number + 1 + 2 * source.ahead)]
            if (loaded := source.read(place(number), upcoming)) is None:
                return
            is_last = source.cut.needs_last and not source.has(place(number + 1))
            self.position += 1
            yield Share(loaded.batches, loaded.samples, self.position - 1, is_last)


def _first_missing(source: Source, lease: Lease) -> int:
    """The length of a stream that has no batch for this lease."""
    steps = next((index + 1 for index in reversed(range(lease.index)) if source.has((lease.epoch, index))), 0)
    if not steps:
        raise UsageError("the training data gives no batch")
    return steps
