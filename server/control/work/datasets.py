"""Which loops hold the same data, and so share out its epochs, and which keep all of their own."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.events import DataCompared
from gradwire.protocol.messages import Dataset, Declare, Reading
from gradwire.server.control.state.actions import Outbox, ShareData
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.data.ledger import Ledger

_PATIENCE_SECONDS = 10.0  # for a loop that is in the run to come to its data


@dataclass
class Datasets:
    shared: Dataset | None
    _workers: Workers
    _ledger: Ledger
    _outbox: Outbox
    _positions: dict[str, int] = field(default_factory=dict)  # of each loop's own data, as far as the model has it
    _waiting: list[WorkerState] = field(default_factory=list)
    _waiting_since: float = math.inf
    _leaving: WorkerState | None = None  # the shared data's only holder, until it has done its leases
    _holders: set[str] = field(default_factory=set)  # by worker id

    def declare(self, worker: WorkerState, declared: Declare, now: float) -> None:
        """Raises UsageError for the run's very data in other batches."""
        if worker.data.declared:
            return
        own, shared = declared.data, self.shared
        if (
            declared.insists
            and shared
            and not own.is_stream
            and own.steps != shared.steps
            and _has_same_samples(own, shared)
        ):
            raise UsageError(
                f"run.batches() has {own.samples} samples in {own.steps} batches here, and in {shared.steps} batches "
                "in this run: give every copy the same batch size"
            )
        worker.data.declared = declared
        self._waiting.append(worker)
        self._waiting_since = min(self._waiting_since, now)

    def decide(self, now: float) -> list[WorkerState]:
        """Those who have news."""
        if self._leaving:
            return self._stop_sharing(self._leaving)
        if not self._waiting:
            return []
        silent = (w for w in self._workers.present if not (w.data.declared or w.site.steps or w.loop.is_finished))
        if not self.shared and any(silent) and now - self._waiting_since < _PATIENCE_SECONDS:
            return []
        waiting = [worker for worker in self._waiting if worker.peer in self._workers.by_peer]
        self._waiting, self._waiting_since = [], math.inf
        if not self.shared and not self._positions and not self._ledger.has_leased:
            self._choose(waiting)
        for worker in waiting:
            self._assign(worker)
        self._look_for_lone_holder()
        return waiting

    def end_stream(self, steps: int) -> bool:
        """Whether it is news."""
        if not self.shared or self.shared.steps:
            return False
        self.shared = Dataset(steps, self.shared.samples, self.shared.digests, self.shared.order, is_stream=True)
        self._outbox.add(ShareData(self.shared, (1, steps)))
        return True

    def note_merged(self, worker: WorkerState, position: int) -> None:
        if position and worker.data.key:
            self._positions[worker.data.key] = position

    def state_dict(self) -> dict[str, Any]:
        return {"positions": dict(self._positions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._positions = dict(state.get("positions", {}))

    def _choose(self, waiting: list[WorkerState]) -> None:
        """The data that most loops hold. A loop that is alone shares too, with whoever comes later."""
        declared = [each for worker in waiting if (each := worker.data.declared) and not each.is_own]
        most = max(([b for b in declared if _is_same(a.data, b.data)] for a in declared), key=len, default=[])
        if len(most) > 1 or len(most) == len(waiting) == 1:
            self.shared = max((each.data for each in most), key=lambda data: len(data.digests))
            self._ledger.begin_at(min(each.start for each in most), self.shared.steps)
            self._outbox.add(ShareData(self.shared, self._ledger.restart_point))

    def _assign(self, worker: WorkerState) -> None:
        declared = worker.data.declared
        assert declared
        if self.shared and not declared.is_own and _is_same(declared.data, self.shared):
            worker.data.reading = Reading(is_shared=True)
            self._holders.add(worker.id)
            self._outbox.add(DataCompared(worker.name, True, "its data is the same as the run's"))
        else:
            self._keep_own(worker, declared.start, _difference(declared.data, self.shared))

    def _keep_own(self, worker: WorkerState, start: int, reason: str) -> None:
        """Loops with the same data take turns in where they begin an epoch."""
        assert worker.data.declared
        digest = "".join(worker.data.declared.data.digests[:1])
        taken = {other.data.key for other in self._workers.all}
        turn = next(turn for turn in itertools.count() if f"{digest}:{turn}" not in taken)
        worker.data.key = f"{digest}:{turn}"
        known = self._positions.setdefault(worker.data.key, 0) if digest else 0  # or it may be anyone's
        worker.data.reading = Reading(is_shared=False, start=known or start, turn=turn)
        self._outbox.add(DataCompared(worker.name, False, reason))

    def _look_for_lone_holder(self) -> None:
        """Only loops on their own data are kept level with each other, and it has nobody to share with."""
        readers = [
            (w, w.data.reading.is_shared) for w in self._workers.all if w.data.reading and not w.loop.is_finished
        ]
        holders = [worker for worker, is_shared in readers if is_shared]
        if len(holders) == len(self._holders) == 1 < len(readers):
            self._leaving = holders[0]
            self._leaving.data.is_leaving = True

    def _stop_sharing(self, worker: WorkerState) -> list[WorkerState]:
        if worker.peer not in self._workers.by_peer or worker.loop.is_finished:
            self._leaving = None
            return []
        if worker.leases.to_compute or self._ledger.peek_returned(bool):
            return []
        start = self._ledger.first_fresh
        self.shared = self._leaving = None
        self._outbox.add(ShareData(None, (0, 0)))
        self._keep_own(worker, start, "the others' data differs")
        self.note_merged(worker, start)
        return [worker]


def _has_same_samples(one: Dataset, other: Dataset) -> bool:
    """By the longest digest that both had time for. A stored run may have none."""
    return one.samples == other.samples and all(a == b for a, b in zip(one.digests, other.digests, strict=False))


def _is_same(one: Dataset, other: Dataset) -> bool:
    has_same_steps = one.steps == other.steps or (one.is_stream and other.is_stream)
    return _has_same_samples(one, other) and has_same_steps and other.order in ("", one.order)


def _difference(own: Dataset, shared: Dataset | None) -> str:
    if not own.digests:
        return "its data cannot be compared, since it is not the same at each reading"
    if shared and _has_same_samples(own, shared):
        return "it has the run's data in other batches, or in an order of its own"
    return "its data differs from the others'"
