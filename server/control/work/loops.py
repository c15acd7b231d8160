"""Where each worker's loop stands. One of the user's own may pause between two steps, and ends when it likes."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire.core import events
from gradwire.core.records import Finding
from gradwire.core.text import printable
from gradwire.protocol.messages import EVERY_EPOCH, MARKED_STEPS, Computed, Finished, LoopState, WantBatches
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Loop, Workers, WorkerState
from gradwire.server.data.ledger import BatchRef, Ledger
from gradwire.server.model.requests import StepLoss

_SAME_MARKS = 3
_MARK_TOLERANCE = 1e-3  # an update may reach one loop a step before the other


def is_in_pass(worker: WorkerState, ledger: Ledger) -> bool:
    """Whether it takes leases now."""
    return worker.loop.epochs_wanted > epochs_done(worker, ledger) and not worker.data.key


def epochs_done(worker: WorkerState, ledger: Ledger) -> int:
    """As far as this loop cares."""
    return EVERY_EPOCH if ledger.done_below >= worker.loop.limit else ledger.whole_epochs


def may_lease(worker: WorkerState, batch: BatchRef) -> bool:
    return batch.epoch < worker.loop.epochs_wanted and batch.number < worker.loop.limit


def note_missed_round(workers: Iterable[WorkerState]) -> None:
    for loop in (worker.loop for worker in workers):
        loop.is_away = loop.sets_own_pace


def note_push(worker: WorkerState) -> Sequence[StepLoss]:
    """The losses that it has told of since its last."""
    loop, losses = worker.loop, list(worker.loop.new_losses)
    loop.is_away = False
    loop.new_losses.clear()
    return losses


def new_loop(workers: Workers, state: LoopState, has_job: bool) -> Loop:
    """It gets the lowest free index, so that a script which replaces a lost one takes over its data."""
    taken = {worker.loop.index for worker in workers.all}
    index = next(index for index in itertools.count() if index not in taken) if state.index is None else state.index
    if has_job:
        return Loop(index)
    return Loop(index, sets_own_pace=True, is_on_shared_data=False, epochs_wanted=0, unscaled=printable(state.unscaled))


@dataclass
class Loops:
    _workers: Workers
    _ledger: Ledger
    _outbox: Outbox
    gaps: list[int] = field(default_factory=list)  # of the scripts' schedulers, for a copy that joins late
    has_stopped_early: bool = False  # one of them
    _progress: float = 0.0

    @property
    def progress(self) -> float:
        """By the loops' own lengths. Those on shared data count as one."""
        loops = [worker.loop for worker in self._workers.all if worker.loop.progress]
        shared = [loop.progress for loop in loops if loop.is_on_shared_data]
        shares = [loop.progress for loop in loops if not loop.is_on_shared_data] + sorted(shared)[-1:]
        self._progress = statistics.fmean(shares) if shares else self._progress
        return self._progress

    def state_dict(self) -> dict[str, Any]:
        return {"gaps": self.gaps, "progress": self.progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gaps, self._progress = state.get("gaps", []), state.get("progress", 0.0)

    @property
    def are_all_finished(self) -> bool:
        everyone = self._workers.by_peer.values()
        return bool(everyone) and all(worker.loop.is_finished for worker in everyone)

    def may_pause(self, worker: WorkerState) -> bool:
        """A loop may validate for as long as it likes, unless others wait for its batches to end their epoch."""
        others = (other for other in self._workers.present if other is not worker)
        are_waiting = (is_in_pass(other, self._ledger) and not other.leases.numbers for other in others)
        return worker.loop.sets_own_pace and not any(are_waiting)

    def want(self, loop: Loop, wanted: WantBatches) -> None:
        loop.epochs_wanted, loop.limit, loop.is_on_shared_data = wanted.epochs, wanted.limit or EVERY_EPOCH, True

    def finish(self, loop: Loop, how: Finished) -> None:
        loop.epochs_wanted, loop.is_finished, loop.will_validate = 0, True, how.will_validate
        self.has_stopped_early |= how.is_early

    def note_step(self, worker: WorkerState, step: Computed) -> None:
        loop = worker.loop
        loop.is_away, loop.is_on_shared_data = False, not step.own_samples
        loop.progress, self.gaps = step.progress, step.gaps if any(step.gaps) else self.gaps
        if step.weight:
            loop.new_losses.append(StepLoss(step.loss, step.version))
        if step.own_samples:
            place = (0, self._ledger.done, loop.index, step.own_samples)
            self._outbox.add(events.BatchComputed(worker.name, step.loss, step.weight, step.metrics, *place))
        if step.mark and len(loop.marks) < len(MARKED_STEPS):
            loop.marks.append(step.mark)
            if len(loop.marks) == len(MARKED_STEPS):
                self._look_for_duplicate(worker)

    def _look_for_duplicate(self, worker: WorkerState) -> None:
        for other in self._workers.all:
            if other is worker or len(other.loop.marks) != len(worker.loop.marks):
                continue
            pairs = zip(worker.loop.marks, other.loop.marks, strict=True)
            if sum(math.isclose(*pair, rel_tol=_MARK_TOLERANCE) for pair in pairs) >= _SAME_MARKS:
                text = (
                    f"{other.name} and {worker.name} take the very same steps, so one of them adds nothing. Give "
                    "each its own data by run.index, or share a dataset with run.batches()."
                )
                self._outbox.add(events.Notice(Finding("duplicates", text)))
                return
