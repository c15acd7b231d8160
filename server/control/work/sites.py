"""Loops on private data. No other worker can take their steps, so the run keeps count of what it lacks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gradwire.core import events
from gradwire.core.records import EARLIER_WORKERS, Finding
from gradwire.protocol.messages import Computed, LoopState
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Loop, Site, WorkerState
from gradwire.server.data.ledger import Ledger

_RETURN_SECONDS = 10.0  # for a loop whose connection broke, when all the others have finished
_LONG_TAIL = 0.25  # of all steps


@dataclass
class Sites:
    _ledger: Ledger
    _outbox: Outbox
    unfinished: dict[int, str] = field(default_factory=dict)  # names by index; a new script may take over an index
    _lost_earlier: int = 0  # steps, by loops that had left before the server was killed
    _by_id: dict[str, Site] = field(default_factory=dict)
    _broke_at: float = -math.inf
    _first_end: tuple[str, int] | None = None  # who, and the run's steps by then

    def admit(self, worker_id: str, name: str, loop: Loop, state: LoopState) -> Site:
        known = Site(name, state.steps, state.steps - state.unsettled, came_late=self._ledger.done > 0)
        site = self._by_id.setdefault(worker_id, known)
        site.name = name
        if not loop.is_on_shared_data:
            self.unfinished[loop.index] = name
        return site

    def note_step(self, worker: WorkerState, step: Computed) -> None:
        site, loop = worker.site, worker.loop
        if step.own_samples:
            site.steps, site.length = max(site.steps, step.number), step.length
            self.unfinished |= {} if loop.is_finished else {loop.index: worker.name}
        elif not site.steps:
            self.unfinished.pop(loop.index, None)

    def note_merged(self, worker: WorkerState, steps: int) -> None:
        worker.site.merged += steps

    def note_finished(self, worker: WorkerState) -> None:
        self.unfinished.pop(worker.loop.index, None)
        if worker.site.steps and not self._first_end:
            self._first_end = worker.site.name, sum(site.steps for site in self._by_id.values())

    def note_barred(self, worker: WorkerState) -> None:
        """The run does not want its data, and says so itself."""
        self.unfinished.pop(worker.loop.index, None)
        self._by_id.pop(worker.id, None)

    def note_left(self, worker: WorkerState) -> None:
        if not worker.loop.sets_own_pace:  # it has no steps of its own, and no edits
            self._by_id.pop(worker.id, None)

    def note_broken(self, worker: WorkerState, now: float) -> None:
        if worker.loop.index in self.unfinished and self._ledger.unleased:
            self._broke_at = now

    def may_return(self, timeout: float, now: float) -> bool:
        return bool(self.unfinished) and now - self._broke_at < min(timeout, _RETURN_SECONDS)

    def _lost_so_far(self, connected: Container[str]) -> int:
        """Steps that the summary does not have yet. `connected` holds worker ids."""
        gone = (site for worker_id, site in self._by_id.items() if worker_id not in connected)
        return self._lost_earlier + sum(max(0, site.steps - site.merged) for site in gone)

    def tell_of_lost_steps(self) -> None:
        """Only at the end, since until then a loop may come back with them."""
        lost = Counter({EARLIER_WORKERS: self._lost_earlier})
        for site in self._by_id.values():
            lost[site.name], site.merged = lost[site.name] + max(0, site.steps - site.merged), site.steps
        self._lost_earlier = 0
        for name, steps in (+lost).items():
            self._outbox.add(events.StepsLost(name, steps))
            self._outbox.add(events.Notice(Finding("lost_steps", f"The model lacks {steps} step(s) of {name}.", name)))

    def state_dict(self, connected: Container[str]) -> dict[str, Any]:
        return {"unfinished": list(self.unfinished.items()), "lost_steps": self._lost_so_far(connected)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unfinished, self._lost_earlier = dict(state.get("unfinished", [])), state.get("lost_steps", 0)

    def tell_of_gaps(self, connected: set[int]) -> bool:
        """Whether the model lacks a site's data."""
        lost = [name for index, name in self.unfinished.items() if index not in connected and self._ledger.unleased]
        for name in lost:
            text = f"{name} left before the end of its loop and did not come back, so the model lacks its data."
            self._outbox.add(events.Notice(Finding("lost_site", text, name)))
        steps = sum(site.steps for site in self._by_id.values())
        if self._first_end and (tail := 1 - self._first_end[1] / steps if steps else 0.0) > _LONG_TAIL:
            text = (
                f"The last {tail:.0%} of the steps came after {self._first_end[0]} had finished, so the model may have "
                "forgotten its data. With join(steps=...) in every script, they end together."
            )
            self._outbox.add(events.Notice(Finding("tail", text, self._first_end[0])))
        return bool(lost)
