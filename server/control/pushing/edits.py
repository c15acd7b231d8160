"""Scripts' edits of the weights, such as loading or pruning. One that several copies make counts once."""

from __future__ import annotations

import operator
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradwire.protocol.messages import Edit
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.data.ledger import Ledger
from gradwire.server.model.requests import ApplyEdit

_REMEMBERED = 256
_ROUNDS_TO_WAIT = 8  # for the others to finish too; if they go on for longer, they do so from the edited weights
_ALIKE = 0.5  # a cosine; that of two unrelated changes is within about 0.2 of zero
_THE_SAME = 0.99


@dataclass(eq=False)
class _Waiting:
    worker: WorkerState
    edit: Edit
    body: memoryview
    due: int  # in batches of the run


@dataclass
class _Applied:
    edit: Edit
    version: int  # that includes it
    made_by: dict[str, int]  # worker id -> the id of its own edit


@dataclass
class Edits:
    _workers: Workers
    _ledger: Ledger
    _outbox: Outbox
    _waiting: list[_Waiting] = field(default_factory=list)
    _applying: tuple[WorkerState, Edit] | None = None
    _applied: deque[_Applied] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _settled: WeakKeyDictionary[WorkerState, int] = field(default_factory=WeakKeyDictionary)

    def settled_for(self, worker: WorkerState) -> int:
        """The id of its last edit that has an outcome."""
        return self._settled.get(worker, 0)

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._applying

    def take(self, worker: WorkerState, edit: Edit, body: memoryview, local_steps: int) -> None:
        """A loop waits for the outcome of each, so a second can only be a mistake."""
        patience = _ROUNDS_TO_WAIT * (local_steps + 1) * len(self._workers.present) if edit.is_final else 0
        if all(each.worker is not worker for each in self._waiting):
            self._waiting.append(_Waiting(worker, edit, body, self._ledger.done + patience if patience else 0))

    def advance(self, is_flushed: bool) -> bool:
        """Whether one was settled. Each comes after its loop's steps, and a final one after the others' last too."""
        has_settled = False
        for each in list(self._waiting):
            worker, edit, body = each.worker, each.edit, each.body
            if self._applying or worker.pushes.unsettled or not (is_flushed or self._ledger.done >= each.due):
                continue
            self._waiting.remove(each)
            if worker.pushes.is_disowned or self._is_counted(worker, edit):
                has_settled, self._settled[worker] = True, edit.id
            else:
                self._applying = worker, edit
                self._outbox.add(ApplyEdit(body, edit))
        return has_settled

    def on_answered(self, version: int | None) -> WorkerState:
        """`version` includes the edit, unless that was refused."""
        assert self._applying
        (worker, edit), self._applying = self._applying, None
        if version is not None:
            self._applied.append(_Applied(edit, version, {worker.id: edit.id}))
            self._settled[worker] = edit.id
        return worker

    def _is_counted(self, worker: WorkerState, edit: Edit) -> bool:
        if any(earlier.made_by.get(worker.id) == edit.id for earlier in self._applied):  # sent again after a break
            return True
        for earlier in self._applied:
            if worker.id not in earlier.made_by and _repeats(edit, earlier):
                earlier.made_by[worker.id] = edit.id
                return True
        # Before its first step a loop only sets itself up, and the run is past that.
        return not edit.steps and worker.site.came_late


def _repeats(edit: Edit, earlier: _Applied) -> bool:
    likeness = abs(sum(map(operator.mul, edit.direction, earlier.edit.direction)))
    if (
        edit.is_final and not edit.is_relative
    ):  # it must undo the steps before it, unless it would only add itself twice
        return likeness > _THE_SAME and edit.base >= earlier.version
    return likeness > _ALIKE or edit.digest == earlier.edit.digest or edit.steps == earlier.edit.steps == 0
