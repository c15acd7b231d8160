"""Which batches each worker has done, so that others can do them again if it proves faulty."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from gradwire.core import events
from gradwire.protocol.messages import EVERY_EPOCH
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import WorkerState
from gradwire.server.data.ledger import BatchRef, Ledger

_REMEMBERED = 2048
_REMEMBERED_OF_A_STREAM = 32  # whose batches hold their samples


@dataclass
class Redoing:
    _ledger: Ledger
    _outbox: Outbox
    _done: dict[WorkerState, deque[BatchRef]] = field(default_factory=dict)
    _own: dict[WorkerState, tuple[int, int]] = field(default_factory=dict)  # batches and samples of private data
    _due: list[tuple[WorkerState, deque[BatchRef], tuple[int, int]]] = field(default_factory=list)

    def note_done(self, worker: WorkerState, batch: BatchRef) -> None:
        most = _REMEMBERED if batch.content is None else _REMEMBERED_OF_A_STREAM
        self._done.setdefault(worker, deque(maxlen=most)).append(batch)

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
            # A loop that takes one epoch at a time cannot go back to one that it has left.
            batches = [
                batch
                for batch in done
                if worker.loop.epochs_wanted == EVERY_EPOCH or batch.epoch >= ledger.whole_epochs
            ]
            if not batches and not own_batches:
                continue
            ledger.reopen(batches)
            ledger.count_unleased(-own_batches, -own_samples)
            samples = own_samples + sum(batch.samples for batch in batches)
            self._outbox.add(events.BatchesReopened(worker.name, own_batches + len(batches), samples))
        return bool(due)
