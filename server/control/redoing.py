"""Which batches each worker has done, so that others can do them again if it proves faulty."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from gradwire.core import events
from gradwire.server.control.actions import Outbox
from gradwire.server.control.workers import WorkerState
from gradwire.server.data.ledger import Ledger, Ticket

_REMEMBERED = 2048
_REMEMBERED_OF_A_STREAM = 32  # whose tickets hold their batches


@dataclass
class Redoing:
    _ledger: Ledger
    _outbox: Outbox
    _done: dict[WorkerState, deque[Ticket]] = field(default_factory=dict)
    _own: dict[WorkerState, tuple[int, int]] = field(default_factory=dict)  # batches and samples of private data
    _due: list[tuple[WorkerState, deque[Ticket], tuple[int, int]]] = field(default_factory=list)

    def note_done(self, worker: WorkerState, ticket: Ticket) -> None:
        most = _REMEMBERED_OF_A_STREAM if ticket.indices is None else _REMEMBERED
        self._done.setdefault(worker, deque(maxlen=most)).append(ticket)

    def note_own(self, worker: WorkerState, batches: int, samples: int) -> None:
        before = self._own.get(worker, (0, 0))
        self._own[worker] = before[0] + batches, before[1] + samples

    def forget(self, worker: WorkerState) -> None:
        self._done.pop(worker, None)
        self._own.pop(worker, None)

    def disown(self, worker: WorkerState) -> None:
        self._due.append((worker, self._done.pop(worker, deque()), self._own.pop(worker, (0, 0))))

    def reopen(self) -> bool:
        """Whether any batch is waiting again. Not while a lockstep round is open, which would swallow them all."""
        due, self._due, ledger = self._due, [], self._ledger
        for worker, done, (own_batches, own_samples) in due:
            # A script's loop cannot go back to an epoch that it has left.
            tickets = [ticket for ticket in done if not worker.script or ticket.epoch >= ledger.whole_epochs]
            if not tickets and not own_batches:
                continue
            ledger.reopen(tickets)
            ledger.count_unleased(-own_batches, -own_samples)
            samples = own_samples + sum(ticket.samples for ticket in tickets)
            self._outbox.add(events.BatchesReopened(worker.name, own_batches + len(tickets), samples))
        return bool(due)
