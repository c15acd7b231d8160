"""Workers that are users' own loops: they step when they like, and the run ends when all of them have finished."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from gradwire.core import events
from gradwire.core.records import Finding
from gradwire.core.text import printable
from gradwire.protocol.messages import MARKED_STEPS, Computed, ScriptState
from gradwire.server.control.actions import Outbox
from gradwire.server.control.script_losses import Losses
from gradwire.server.control.workers import Script, Workers, WorkerState
from gradwire.server.data.ledger import Ledger
from gradwire.server.model.requests import LossCourse

_PEERS = 9  # they stand for all, so that a step costs the same in a large run
_SLOW = 3.0  # times the fastest loop's step
_SAME_MARKS = 3
_MARK_TOLERANCE = 1e-3  # an update may reach one loop a step before the other


def is_in_pass(worker: WorkerState, ledger: Ledger) -> bool:
    """Whether it takes leases now. A job's worker always does."""
    return worker.script is None or worker.script.epochs_wanted > ledger.whole_epochs


def may_lease(worker: WorkerState, epoch: int) -> bool:
    return worker.script is None or epoch < worker.script.epochs_wanted


def note_missed_round(workers: Iterable[WorkerState]) -> None:
    for script in (worker.script for worker in workers if worker.script):
        script.is_away = True


def new_script(workers: Workers, state: ScriptState) -> Script:
    """The lowest free index, so that a script which replaces a lost one takes over its data."""
    taken = {worker.script.index for worker in workers.all if worker.script}
    free = next(index for index in itertools.count() if index not in taken)
    return Script(free if state.index is None else state.index, unscaled=printable(state.unscaled))


def do_others_learn(workers: Workers, script: Script | None) -> bool | None:
    """By their own word, on shared data. None unless two of them report a loss."""
    others = _others_losses(workers, script) if script else []
    if sum(losses.steps > 0 for losses in others) < 2:
        return None
    return sum(losses.is_shared and losses.learnt_after > 0 for losses in others) >= 2


def loss_course(workers: Workers, worker: WorkerState) -> LossCourse | None:
    script = worker.script
    return script.losses.course(_others_losses(workers, script), worker.pushes.has_remainder) if script else None


def _others_losses(workers: Workers, script: Script) -> list[Losses]:
    others = (other.script.losses for other in workers.present if other.script and other.script is not script)
    return list(itertools.islice(others, _PEERS))


@dataclass
class Scripts:
    _workers: Workers
    _ledger: Ledger
    _outbox: Outbox

    @property
    def are_all_finished(self) -> bool:
        everyone = self._workers.by_peer.values()
        return bool(everyone) and all(worker.script and worker.script.is_finished for worker in everyone)

    def holds_others_up(self, worker: WorkerState) -> bool:
        """A loop may validate for as long as it likes, unless others wait for its batches to end their epoch."""
        others = (other for other in self._workers.present if other is not worker)
        return any(is_in_pass(other, self._ledger) and not other.leases.numbers for other in others)

    def want(self, script: Script, epochs: int) -> None:
        script.epochs_wanted, script.is_on_shared_data = epochs, True

    def finish(self, script: Script) -> None:
        script.epochs_wanted, script.is_finished = 0, True

    def note_step(self, worker: WorkerState, script: Script, step: Computed) -> None:
        script.is_away, script.is_on_shared_data = False, not step.own_samples
        if step.own_samples:
            place = (0, self._ledger.done, script.index, step.own_samples)
            self._outbox.add(events.BatchComputed(worker.name, step.loss, step.weight, step.metrics, *place))
        if step.mark and len(script.marks) < len(MARKED_STEPS):
            script.marks.append(step.mark)
            if len(script.marks) == len(MARKED_STEPS):
                self._look_for_duplicate(worker, script)

    def judge_loss(self, worker: WorkerState, script: Script, step: Computed) -> str | None:
        """The evidence, if the loop is to be set aside."""
        if not step.weight:  # it reported no loss
            return None
        is_slow = self._workers.pace_of(worker) > _SLOW * self._workers.pace
        losses = script.losses
        was_doubted, was_odd = bool(losses.doubt), bool(losses.odd_scale)
        losses.stretches.note(step.loss, step.version)
        evidence = losses.note(step.loss, _others_losses(self._workers, script), not step.own_samples, is_slow)
        if losses.doubt and not was_doubted:
            text = f"{worker.name} learns nothing: {losses.doubt}. Check its labels."
            text += " It stays in the run, since its private data may only be harder."
            self._outbox.add(events.Notice(Finding("stuck", text, worker.name)))
        if losses.odd_scale and not was_odd and not evidence:
            self._suspect(worker, losses.odd_scale, "it may only scale its loss in another way")
        return evidence

    def note_stray(self, worker: WorkerState, sign: str) -> None:
        self._suspect(worker, sign, "without run.report(loss) in every loop, a fault cannot be told from chance")

    def _suspect(self, worker: WorkerState, sign: str, excuse: str) -> None:
        text = f"{worker.name} may be faulty: {sign}. It stays in the run, since {excuse}. Check the trained model."
        self._outbox.add(events.Notice(Finding("suspect", text, worker.name)))

    def note_push(self, script: Script) -> None:
        script.is_away = False

    def _look_for_duplicate(self, worker: WorkerState, script: Script) -> None:
        for other in self._workers.all:
            if other is worker or not other.script or len(other.script.marks) != len(script.marks):
                continue
            pairs = zip(script.marks, other.script.marks, strict=True)
            if sum(math.isclose(*pair, rel_tol=_MARK_TOLERANCE) for pair in pairs) >= _SAME_MARKS:
                text = (
                    f"{other.name} and {worker.name} take the very same steps, so one of them adds nothing. Give "
                    "each its own data by run.index, or share a dataset with run.batches()."
                )
                self._outbox.add(events.Notice(Finding("duplicates", text)))
                return
