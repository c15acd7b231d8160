"""On whom each batch has failed, and what then becomes of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gradwire.core import events
from gradwire.core.errors import GradwireError, UsageError
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.data.ledger import BatchRef, Ledger

_TRIES_PER_BATCH = 3


@dataclass
class Failures:
    _may_skip: int
    _workers: Workers
    _ledger: Ledger
    _outbox: Outbox
    _failed_on: dict[int, list[str]] = field(default_factory=dict)  # batch number -> a worker's id for each try
    _absurd_on: dict[int, set[str]] = field(default_factory=dict)

    def has_failed(self, batch: BatchRef) -> bool:
        return batch.number in self._failed_on

    def may_try(self, worker: WorkerState, batch: BatchRef) -> bool:
        """A batch that failed goes to those who have not tried it, for as long as there are any."""
        return worker.id not in self._failed_on.get(batch.number, ()) or self._has_failed_on_all(batch)

    def was_absurd_elsewhere(self, worker: WorkerState, batch: BatchRef) -> bool:
        return bool(self._absurd_on.get(batch.number, set()) - {worker.id})

    def note_absurd(self, worker: WorkerState, batch: BatchRef) -> None:
        self._absurd_on.setdefault(batch.number, set()).add(worker.id)
        self._failed_on.setdefault(batch.number, []).append(worker.id)

    def judge(self, batch: BatchRef, workers: Iterable[WorkerState], fault: str, mistake: str | None = None) -> None:
        """It is tried until it has failed on every worker. Then it is skipped if that is allowed, or this raises."""
        tries = self._failed_on.setdefault(batch.number, [])
        tries += [worker.id for worker in workers]
        if not self._has_failed_on_all(batch) or len(tries) < _TRIES_PER_BATCH:
            self._ledger.give_back(batch)
            return
        if mistake:
            self._ledger.give_back(batch)
            raise UsageError(mistake)
        samples = "" if batch.indices is None else f" (samples {batch.indices.tolist()})"
        verdict = f"batch {batch.index} of epoch {batch.epoch}{samples} {fault}"
        if self._ledger.skipped >= self._may_skip:
            raise GradwireError(f"{verdict.rstrip()}\nMend it and resume, or let --skip-batches pass over it.")
        self._outbox.add(events.BatchSkipped(verdict))
        self._ledger.complete(batch, skipped=True)
        self.forget(batch)

    def forget(self, batch: BatchRef) -> None:
        self._failed_on.pop(batch.number, None)
        self._absurd_on.pop(batch.number, None)

    def _has_failed_on_all(self, batch: BatchRef) -> bool:
        return all(worker.id in self._failed_on.get(batch.number, ()) for worker in self._workers.present)
