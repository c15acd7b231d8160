"""What validating and checkpointing share. Each works on a copy, on a thread of its own, so that serving goes on."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.core import clock
from gradwire.server.control.coordinator import Coordinator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Continuation:
    """What another thread leaves for the serving thread to do, unless the run has a new coordinator by then."""

    coordinator: Coordinator
    run: Callable[[], None]


class Position(NamedTuple):
    seconds: float
    rounds: int
    samples: int
    epochs: float

    @classmethod
    def of(cls, coordinator: Coordinator) -> Position:
        ledger = coordinator.ledger
        return cls(coordinator.progress.elapsed, coordinator.rounds.applied, ledger.samples, ledger.epochs_done)

    def has_passed(self, last: Position, epochs: float | None) -> bool:
        """A multiple of so many epochs, since `last`."""
        return epochs is not None and math.floor(self.epochs / epochs + 1e-9) > math.floor(last.epochs / epochs + 1e-9)

    def is_due(self, last: Position, seconds: float, epochs: float | None) -> bool:
        return self.rounds > last.rounds and (self.seconds - last.seconds >= seconds or self.has_passed(last, epochs))


class Upkeep:
    """One task at a time. The model's thread makes its copy between two rounds, so the ledger then matches it."""

    def __init__(self, complaint: str) -> None:
        self._complaint, self._thread = complaint, clock.executor(1, "upkeep")
        self._is_copying = False
        self._task: Future[None] | None = None

    def close(self) -> None:
        self._thread.shutdown()

    @property
    def _is_idle(self) -> bool:
        return not self._is_copying and (self._task is None or self._task.done())

    def _start(self, task: Callable[..., None], *arguments: Any) -> None:
        self._is_copying, self._task = False, self._thread.submit(warn_on_failure, self._complaint, task, *arguments)


def warn_on_failure(complaint: str, task: Callable[..., None], *arguments: Any) -> None:
    try:
        task(*arguments)
    except Exception as error:  # training is worth more than one validation or one checkpoint
        log.warning("%s: %s", complaint, error)
