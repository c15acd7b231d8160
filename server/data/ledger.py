"""Which batches are waiting, out on lease and done. It is what makes each sample count once."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class BatchRef:
    """One batch of the run."""

    number: int  # counted over all epochs
    epoch: int
    index: int  # within the epoch
    shard: int
    samples: int
    share: float  # of its epoch
    indices: NDArray[np.int64] | None = None
    content: Any = None  # a stream cannot be read again, so its batch stays here until it is done
    epoch_steps: int | None = None  # of a batch that the worker cuts by itself; 0 while they are not known

    def __lt__(self, other: BatchRef) -> bool:
        return self.number < other.number


class Ledger:
    def __init__(self) -> None:
        self.done_below = 0
        self.samples = 0
        self.epochs_done = 0.0
        self.epochs_leased = 0.0  # out on lease, on top of those done
        self.skipped = 0
        self.unleased = 0  # batches of scripts' own data
        self.waiting = 0
        self.out = 0
        self.exhausted = False  # every batch of the run has been supplied
        self._done: set[int] = set()  # beyond done_below
        self._supplied_below = 0
        self._epoch_starts = {0: 0}
        self._fresh: dict[tuple[int, int], deque[BatchRef]] = {}  # by (epoch, shard), in the epoch's order
        self._returned: list[BatchRef] = []  # a heap
        self._reopened: deque[int] = deque()  # in order

    @property
    def done(self) -> int:
        return self.done_below + len(self._done) + self.unleased

    @property
    def position(self) -> int:
        """The batches that are done or out on lease."""
        return self.done_below + len(self._done) + self.out

    @property
    def has_leased(self) -> bool:
        return self.position > 0

    @property
    def first_fresh(self) -> int:
        """The number of the first batch that nobody has had."""
        return batch.number if (batch := self.peek_fresh()) else max(self._supplied_below, self.done_below)

    @property
    def amount_done(self) -> tuple[float, int]:
        return self.epochs_done, self.done

    @property
    def whole_epochs(self) -> int:
        return self.restart_point[0]

    @property
    def is_complete(self) -> bool:
        return self.exhausted and not self.waiting and not self.out

    @property
    def restart_point(self) -> tuple[int, int]:
        """The epoch from which batches must be made again after a restart, and its first number."""
        return max((epoch, first) for epoch, first in self._epoch_starts.items() if first <= self.done_below)

    def begin_at(self, start: int, epoch_steps: int) -> None:
        """The weights have had so many steps before this run."""
        epoch = start // epoch_steps if epoch_steps else 0
        self.done_below, self._epoch_starts = start, {epoch: epoch * epoch_steps}
        self.epochs_done = start / epoch_steps if epoch_steps else 0.0

    def end_first_epoch(self, steps: int) -> None:
        """Its length was not known. No batch beyond it may be out."""
        fresh = (deque(batch for batch in batches if batch.number < steps) for batches in self._fresh.values())
        self._fresh = {key: batches for key, batches in zip(self._fresh, fresh, strict=True) if batches}
        self._returned = sorted(batch for batch in self._returned if batch.number < steps)
        self.waiting = len(self._returned) + sum(map(len, self._fresh.values()))
        self._supplied_below, self.exhausted, self.epochs_done = steps, False, 1.0

    def count_waiting(self, epochs: int, limit: int) -> float:
        """Of so many epochs, and below the limit. Infinite if more of them are still to be supplied."""
        is_all_here = self.exhausted or limit <= self._supplied_below or epochs <= max(self._epoch_starts)
        if not is_all_here:
            return math.inf
        fresh = (min(len(own), max(0, limit - own[0].number)) for key, own in self._fresh.items() if key[0] < epochs)
        return len(self._returned) + sum(fresh)

    def supply(self, batches: Iterable[BatchRef], exhausted: bool) -> None:
        for batch in batches:
            self._epoch_starts[batch.epoch] = batch.number - batch.index
            self._supplied_below = batch.number + 1
            if batch.number >= self.done_below and batch.number not in self._done:
                self._fresh.setdefault((batch.epoch, batch.shard), deque()).append(batch)
                self.waiting += 1
        self.exhausted = exhausted
        oldest = self.restart_point[0]
        self._epoch_starts = {epoch: first for epoch, first in self._epoch_starts.items() if epoch >= oldest}

    def peek(self) -> BatchRef | None:
        """The next in order. Workers that kept to their own shards may give back later batches than any still fresh."""
        fresh = next(iter(self._fresh.values()), None)
        return min([*self._returned[:1], *([fresh[0]] if fresh else [])], default=None)

    def peek_returned(self, acceptable: Callable[[BatchRef], bool]) -> BatchRef | None:
        return min(filter(acceptable, self._returned), default=None)

    def peek_fresh(self, preference: Callable[[int], int] | None = None) -> BatchRef | None:
        """From the earliest epoch: the next of the first shard with the lowest `preference`."""
        if not self._fresh:
            return None
        first = next(iter(self._fresh))
        if preference is not None:
            first = min((key for key in self._fresh if key[0] == first[0]), key=lambda key: preference(key[1]))
        return self._fresh[first][0]

    def take(self, batch: BatchRef) -> None:
        key = (batch.epoch, batch.shard)
        if key in self._fresh and self._fresh[key][0] is batch:
            self._fresh[key].popleft()
            if not self._fresh[key]:
                del self._fresh[key]
        else:
            self._returned.remove(batch)
            heapq.heapify(self._returned)
        self.waiting -= 1
        self.out += 1
        self.epochs_leased += batch.share

    def give_back(self, batch: BatchRef) -> None:
        heapq.heappush(self._returned, batch)
        self.waiting += 1
        self.out -= 1
        self.epochs_leased -= batch.share

    def complete(self, batch: BatchRef, skipped: bool = False) -> None:
        self.out -= 1
        self.epochs_leased -= batch.share
        self.epochs_done += batch.share
        self.samples += 0 if skipped else batch.samples
        self.skipped += skipped
        self._done.add(batch.number)
        while self.done_below in self._done:
            self._done.remove(self.done_below)
            self.done_below += 1

    def reopen(self, batches: Sequence[BatchRef]) -> None:
        """These were completed, and are to be done again. To a checkpoint they are like any that are not done."""
        first = min([self.done_below, *(batch.number for batch in batches)])
        self._done.update(range(first, self.done_below))
        self.done_below = first
        for batch in batches:
            self._done.remove(batch.number)
            self._epoch_starts[batch.epoch] = batch.number - batch.index
            heapq.heappush(self._returned, batch)
            self.waiting += 1
            self.samples -= batch.samples
            self.epochs_done = max(0.0, self.epochs_done - batch.share)
        self._reopened = deque(sorted([*self._reopened, *(batch.number for batch in batches)]))

    def end_of_next(self, batches: int) -> int:
        """The number below which the next lockstep round lies. Reopened batches are far apart."""
        while self._reopened and self._reopened[0] < self.done_below:
            self._reopened.popleft()
        last = max(itertools.islice(self._reopened, batches), default=0)
        return max(self.done_below + batches, last + 1)

    def count_unleased(self, batches: int, samples: int) -> None:
        self.unleased, self.samples = self.unleased + batches, self.samples + samples

    def count_open_below(self, number: int) -> int:
        end = min(number, self._supplied_below) if self.exhausted else number
        return max(0, end - self.done_below - sum(done < end for done in self._done))

    def state_dict(self) -> dict[str, Any]:
        return {
            "done_below": self.done_below,
            "done": sorted(self._done),
            "restart_point": list(self.restart_point),
            "samples": self.samples,
            "epochs_done": self.epochs_done,
            "skipped": self.skipped,
            "unleased": self.unleased,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done_below, self._done = state["done_below"], set(state["done"])
        self._epoch_starts, self.unleased = dict([state["restart_point"]]), state.get("unleased", 0)
        self.samples, self.epochs_done, self.skipped = state["samples"], state["epochs_done"], state["skipped"]
