"""The run's phase, and the flush that leads out of local steps."""

from __future__ import annotations

from enum import Enum, auto

from gradwire.core.errors import GradwireError
from gradwire.server.control.state.workers import WorkerState

NEW_LAYOUT = "new layout"  # the run goes on, with a new coordinator over a new layout


class Phase(Enum):
    GATHERING = auto()  # until --min-workers have joined
    TRAINING = auto()
    SWITCHING = auto()  # a flush, and then training in another mode
    ENDING = auto()  # the last flush
    ENDED = auto()


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.GATHERING
        self.has_started = self.is_paused = False
        self.status = "stopped"  # or "completed" or NEW_LAYOUT, once it has ended
        self.awaited: set[WorkerState] = set()  # who still owes the flush a remainder
        self.asked: set[WorkerState] = set()
        self.flush_began = 0.0
        self._lost: set[WorkerState] = set()
        self._outcome: str | GradwireError = "stopped"

    def train(self) -> None:
        self.phase, self.has_started = Phase.TRAINING, True

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def follow(self, earlier: Lifecycle) -> None:
        """That of the coordinator before this one, which may have ended the run."""
        if earlier.status != NEW_LAYOUT:
            vars(self).update(vars(earlier))

    def stop_awaiting(self, worker: WorkerState) -> None:
        self.awaited.discard(worker)

    def begin_flush(self, workers: list[WorkerState], now: float) -> None:
        self.phase, self.flush_began = Phase.SWITCHING, now
        self.asked, self.awaited, self._lost = set(workers), set(workers), set()

    def end_after_flush(self, outcome: str | GradwireError) -> None:
        """The first outcome stands, unless the run was to go on."""
        if self.phase is Phase.SWITCHING or (self.phase is Phase.ENDING and self._outcome == NEW_LAYOUT):
            self.phase, self._outcome = Phase.ENDING, outcome

    def note_lost_remainder(self, worker: WorkerState) -> None:
        self._lost.add(worker)

    def cut_flush_short(self) -> None:
        if self._outcome == "completed" and any(worker.pushes.has_remainder for worker in self.awaited):
            self._outcome = "stopped"

    @property
    def goes_on(self) -> bool:
        """With a new coordinator, once this one has ended."""
        return self._outcome == NEW_LAYOUT

    def abandon(self) -> None:
        """Without a flush, since the weights are about to be replaced."""
        self.phase, self.status = Phase.ENDED, NEW_LAYOUT

    def end(self, is_whole: bool) -> None:
        """A model that has lost every remainder lacks much of what the ledger has counted, so it is not complete."""
        if isinstance(self._outcome, GradwireError):
            raise self._outcome
        has_lost_all = self._lost and self.asked <= self._lost
        falls_short = self._outcome == "completed" and (has_lost_all or not is_whole)
        self.phase, self.status = Phase.ENDED, "stopped" if falls_short else self._outcome
