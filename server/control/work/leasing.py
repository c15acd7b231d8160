"""Which worker gets which batch, and how far ahead."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from gradwire.core import events
from gradwire.core.plan import Plan
from gradwire.protocol.messages import Computed, Flush, Lease, NoMore
from gradwire.server.control.state.actions import Deliver, Outbox, Send
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.control.work.failures import Failures
from gradwire.server.control.work.loops import is_in_pass, may_lease
from gradwire.server.data.ledger import BatchRef, Ledger
from gradwire.server.data.progress import Progress
from gradwire.server.model.requests import MAJORITY
from gradwire.server.model.update_log import UpdateLog

_MIN_PREFETCH = 2
_MAX_PREFETCH = 64
_SERVER_DELAY_SECONDS = 0.1  # to load a batch, or to finish closing a round first


@dataclass(frozen=True)
class Caching:
    """Given when workers may keep samples for later epochs."""

    dataset_length: int
    shards_stay: bool  # False where the job's sampler dictates the order


@dataclass
class Leaser:
    _caching: Caching | None
    _workers: Workers
    _ledger: Ledger
    _progress: Progress
    _failures: Failures
    _log: UpdateLog
    _outbox: Outbox
    _holders: dict[int, WorkerState] = field(default_factory=dict)  # by shard
    _woken: dict[int, WorkerState] = field(default_factory=dict)  # by peer: whom the next `fill` looks at

    def wake(self, worker: WorkerState) -> None:
        self._woken[worker.peer] = worker

    def wake_all(self) -> None:
        self._woken |= self._workers.by_peer

    def fill(self, plan: Plan, round_end: int | None, now: float) -> list[WorkerState]:
        """Top up the workers' queues. Returns those for whom the run has no more work."""
        if not self._woken:
            return []
        ready = [w for w in self._woken.values() if w.status.is_ready and is_in_pass(w, self._ledger)]
        self._woken = {}
        idle, finished = [worker for worker in ready if not worker.leases.to_compute], []
        if round_end is not None:
            self._fill_in_lockstep(plan, round_end)
        elif plan.closing != "batches":
            hungry = [worker for worker in ready if len(worker.leases.to_compute) <= self._refill_level(worker)]
            while hungry:
                hungry = [worker for worker in hungry if self._lease_next(worker)]
            for worker in (worker for worker in ready if worker.data.declared and worker.data.declared.ahead):
                self._tell_of_last(worker)
        for worker in idle:
            if worker.leases.to_compute:
                worker.timing.note_activity(now)
            elif plan.closing == "batches" or self._has_more_for(worker):
                continue
            elif not worker.leases.to_push:
                finished.append(worker)
            elif not worker.leases.is_asked_to_push:
                worker.leases.is_asked_to_push = True
                self._outbox.send(worker.peer, Flush())
        return finished

    def note_computed(self, worker: WorkerState, report: Computed, now: float) -> None:
        leases = worker.leases
        if (
            report.generation != worker.status.generation
            or (batch := leases.to_compute.pop(report.number, None)) is None
        ):
            return
        leases.to_push[batch.number], leases.told[batch.number] = batch, (report.loss, report.weight)
        worker.timing.note_activity(now)
        self.wake(worker)
        if report.kept and self._caching and batch.indices is not None:
            if leases.cached is None:
                leases.cached = np.zeros(self._caching.dataset_length, bool)
            leases.cached[batch.indices] = True
            leases.cacheable_bytes = max(leases.cacheable_bytes, report.batch_bytes)
        place = (batch.epoch, batch.index, batch.shard, batch.samples if report.samples is None else report.samples)
        self._outbox.add(events.BatchComputed(worker.name, report.loss, report.weight, report.metrics, *place))

    def release(self, worker: WorkerState, number: int) -> BatchRef | None:
        """The batch leaves the worker's hands. The caller completes it or gives it back to the ledger."""
        worker.leases.told.pop(number, None)
        return worker.leases.to_push.pop(number, None) or worker.leases.to_compute.pop(number, None)

    def take_back(self, worker: WorkerState) -> None:
        for batch in (*worker.leases.to_compute.values(), *worker.leases.to_push.values()):
            self._ledger.give_back(batch)
        worker.leases.to_compute, worker.leases.to_push, worker.leases.told = {}, {}, {}
        self.wake_all()

    def end_first_epoch(self, steps: int) -> None:
        for leases in (worker.leases for worker in self._workers.all):
            for number in [number for number in leases.to_compute if number >= steps]:
                self._ledger.give_back(leases.to_compute.pop(number))
        self._ledger.end_first_epoch(steps)
        self.wake_all()

    def _has_more_for(self, worker: WorkerState) -> bool:
        upcoming = self._ledger.peek()
        is_open = not self._ledger.exhausted and not self._would_finish_last(worker)
        return is_open and (upcoming is None or may_lease(worker, upcoming))

    def _tell_of_last(self, worker: WorkerState) -> None:
        leases = worker.leases
        is_short = 0 < len(leases.to_compute) <= self._refill_level(worker)  # although it has just been topped up
        if (
            is_short
            and leases.told_of_last_in != worker.loop.epochs_wanted
            and (self._ledger.waiting or self._ledger.exhausted)
        ):
            leases.told_of_last_in = worker.loop.epochs_wanted
            self._outbox.send(worker.peer, NoMore(worker.status.generation))

    def _fill_in_lockstep(self, plan: Plan, round_end: int) -> None:
        """Spread each round's batches, for this round and the next few, over the workers."""
        ready = [worker for worker in self._workers.present if worker.status.is_ready]
        # After a change of mode, the first to restart would take whole rounds, with no other to compare it with.
        # So the open round keeps its last batch back.
        is_early = len(ready) < MAJORITY <= len(self._workers.present)
        horizon = round_end + (-1 if is_early else plan.round_batches * max(map(self._depth, ready), default=0))

        def round_of(number: int) -> int:
            return (number - round_end) // plan.round_batches

        loads: Counter[tuple[int, int]] | None = None
        while ready and (batch := self._ledger.peek()) and batch.number < horizon:
            loads = loads or Counter((w.peer, round_of(number)) for w in ready for number in w.leases.numbers)
            ahead = round_of(batch.number)
            untried = [worker for worker in ready if self._failures.may_try(worker, batch)] or ready
            worker = min(untried, key=lambda w: self._lockstep_cost(w, loads[w.peer, ahead]))
            if len(worker.leases.to_compute) >= _MAX_PREFETCH and batch.number > max(worker.leases.to_compute):
                return
            loads[worker.peer, ahead] += 1
            self._lease(worker, batch)

    def _lockstep_cost(self, worker: WorkerState, load: int) -> tuple[bool, float]:
        """Everyone gets one batch of a round; more go to whoever would finish them first."""
        return (True, (load + 1) * self._workers.pace_of(worker)) if load else (False, len(worker.leases.to_compute))

    def _depth(self, worker: WorkerState) -> int:
        """Enough batches to last while more are asked for, which queue behind an update."""
        link, pace = worker.timing.link, worker.timing.pace
        delay = _SERVER_DELAY_SECONDS + link.round_trip + link.seconds_for(0, self._log.round_bytes)
        least = _MIN_PREFETCH + (worker.data.declared.ahead if worker.data.declared else 0)
        return min(_MAX_PREFETCH, least + math.floor(2 * delay / pace)) if pace else least

    def _refill_level(self, worker: WorkerState) -> int:
        """Leases go out several at once, which costs the server fewer wake-ups."""
        depth = self._depth(worker)
        return depth - max(1, 2 * depth // 5)

    def _lease_next(self, worker: WorkerState) -> bool:
        if len(worker.leases.to_compute) >= self._depth(worker):
            return False
        batch = self._ledger.peek_returned(lambda batch: self._failures.may_try(worker, batch))
        if batch is None and not worker.data.is_leaving:
            stays = self._caching is not None and self._caching.shards_stay
            batch = self._ledger.peek_fresh((lambda shard: self._shard_preference(worker, shard)) if stays else None)
        if batch is None or not may_lease(worker, batch):
            return False
        if not self._failures.has_failed(batch) and self._would_finish_last(worker):
            return False
        if self._shard_preference(worker, batch.shard) == 1:
            self._holders[batch.shard] = worker
        self._lease(worker, batch)
        return True

    def _shard_preference(self, worker: WorkerState, shard: int) -> int:
        """0 for the worker's own shard, 1 for nobody's, 2 for another's."""
        holder = self._holders.get(shard)
        return 0 if holder is worker else 1 if holder is None or not holder.status.is_present else 2

    def _would_finish_last(self, worker: WorkerState) -> bool:
        """Near the end of its pass, a slow worker takes nothing that the others would have to wait for."""
        workers, pace = self._workers, worker.timing.pace
        if pace is None or pace < 2 * workers.pace or worker is workers.fastest:
            return False
        if workers.fastest and not is_in_pass(workers.fastest, self._ledger):
            return False
        if worker.leases.told_of_last_in == worker.loop.epochs_wanted:
            return True
        waiting = self._ledger.count_waiting(worker.loop.epochs_wanted, worker.loop.limit)
        return (len(worker.leases.to_compute) + 1) * pace > (waiting + 1) / workers.batches_per_second

    def _lease(self, worker: WorkerState, batch: BatchRef) -> None:
        ledger, leases, pace, indices = self._ledger, worker.leases, self._workers.pace_of(worker), batch.indices
        before = (ledger.epochs_done + ledger.epochs_leased, ledger.done + ledger.out)
        factor = self._progress.rate_factor(before, (batch.share, 1), pace, len(leases.to_compute) * pace)
        position = ledger.position
        ledger.take(batch)
        leases.to_compute[batch.number], leases.is_asked_to_push, leases.told_of_last_in = batch, False, None
        is_cached = indices is not None and leases.cached is not None and bool(leases.cached[indices].all())
        is_held = is_cached or (indices is not None and worker.has_data) or batch.epoch_steps is not None
        keep = self._caching is not None and not is_held
        named = indices.tolist() if indices is not None and (is_held or keep) else []
        place = (batch.number, batch.epoch, batch.index, batch.samples)
        lease = Lease(
            worker.status.generation,
            *place,
            factor,
            indices=named,
            keep=keep,
            position=position,
            epoch_steps=batch.epoch_steps or 0,
        )
        self._outbox.add(Send(worker.peer, lease) if is_held else Deliver(worker.peer, lease, batch))
