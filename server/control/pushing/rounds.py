"""The open rounds, one for each fragment, and when they close."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from gradwire.core.plan import Plan
from gradwire.protocol.messages import Push
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import WorkerState
from gradwire.server.data.ledger import BatchRef, Ledger
from gradwire.server.model.requests import CloseRound, DiscardRound

_GRACE_PERIODS = 1.5  # for the others, once the first expected push is in
_LONE_PERIODS = 3.0  # for anyone expected, when only slow workers have pushed
_MIN_GRACE_SECONDS = 0.1


@dataclass(eq=False)
class HeldPush:
    worker: WorkerState
    push: Push
    batches: list[BatchRef]
    age: int
    is_checked: bool = False


@dataclass(eq=False)
class Round:
    id: int
    plan: Plan
    fragment: int | None
    is_final: bool  # it merges what flushes bring
    base: int  # the version when it opened
    round_end: int | None = None  # in lockstep, it holds the batches below this number
    expected: set[WorkerState] = field(default_factory=set)
    level: set[WorkerState] = field(default_factory=set)  # loops on private data, for which no deadline holds
    going_on: set[WorkerState] = field(default_factory=set)  # those of a final round's that have pushed as usual since
    pushes: list[HeldPush] = field(default_factory=list)
    batches: int = 0
    deadline: float = math.inf

    def is_due(self, ledger: Ledger, now: float) -> bool:
        if self.round_end is not None:
            has_all = ledger.count_open_below(self.round_end) == self.batches and all(e.is_checked for e in self.pushes)
            return has_all and (bool(self.batches) or not ledger.is_complete)
        return bool(self.pushes) and not self.level and (not self.expected or now >= self.deadline)

    def holdouts(self, present: list[WorkerState]) -> list[str]:
        """Who the round is waiting for."""
        if self.round_end is not None:
            return [w.name for w in present if min(w.leases.numbers, default=self.round_end) < self.round_end]
        return [worker.name for worker in self.expected | self.level]


class Rounds:
    """Pushes and closings go to the global model as requests. Its answers come in the same order."""

    def __init__(self, applied: int, outbox: Outbox) -> None:
        self.applied = applied  # over the whole run
        self.open: dict[tuple[int | None, bool], Round] = {}
        self.closing: deque[Round] = deque()
        self._checking: deque[tuple[Round, HeldPush]] = deque()
        self._outbox, self._ids = outbox, itertools.count()

    @property
    def lockstep(self) -> Round | None:
        return found if (found := self.open.get((None, False))) and found.round_end is not None else None

    @property
    def next_deadline(self) -> float:
        return min((opened.deadline for opened in self.open.values() if not opened.level), default=math.inf)

    def holdouts(self, present: list[WorkerState]) -> list[str]:
        return sorted({name for opened in self.open.values() for name in opened.holdouts(present)})

    def hurry(self, now: float) -> bool:
        """Make every open round due. Whether all pushes have been dealt with."""
        for opened in self.open.values():
            opened.deadline, opened.level = now, set()
        return not self.closing and not self._checking and not any(opened.pushes for opened in self.open.values())

    def begin_lockstep(self, plan: Plan, version: int, round_end: int) -> None:
        self.open[None, False] = Round(next(self._ids), plan, None, False, version, round_end)

    def begin(self, plan: Plan, first: Push, expected: set[WorkerState], level: set[WorkerState]) -> Round:
        kind = first.fragment, first.is_final
        self.open[kind] = Round(next(self._ids), plan, *kind, self.applied, expected=expected, level=level)
        return self.open[kind]

    def count_edit(self) -> int:
        """It is a version of its own."""
        self.applied += 1
        return self.applied

    def enter(self, opened: Round, held: HeldPush, now: float, period: float) -> None:
        worker = held.worker
        opened.pushes.append(held)
        opened.batches += len(held.batches)
        if opened.is_final and (regular := self.open.get((opened.fragment, False))):
            regular.expected.discard(worker)
            regular.level.discard(worker)
        if not opened.is_final and (final := self.open.get((opened.fragment, True))):
            final.level -= final.going_on & {worker}  # its first may be the last before its own flush
            final.going_on.add(worker)
        if not opened.is_final:
            periods = _GRACE_PERIODS if worker in opened.expected else _LONE_PERIODS
            deadline = now + max(periods * period, _MIN_GRACE_SECONDS)
            opened.deadline = min(opened.deadline, deadline) if opened.round_end is None else math.inf
        opened.expected.discard(worker)
        opened.level.discard(worker)
        self._checking.append((opened, held))

    def checked(self, is_refused: bool) -> HeldPush:
        opened, held = self._checking.popleft()
        held.is_checked = True
        if is_refused:
            opened.pushes.remove(held)
            opened.batches -= len(held.batches)
            if not opened.pushes and opened.round_end is None and opened in self.open.values():
                self.discard(opened)
        return held

    def close(self, opened: Round, request: CloseRound) -> None:
        del self.open[opened.fragment, opened.is_final]
        self.closing.append(opened)
        self._outbox.add(request)

    def closed(self) -> Round:
        self.applied += bool(self.closing[0].pushes)
        return self.closing.popleft()

    def discard(self, opened: Round) -> None:
        del self.open[opened.fragment, opened.is_final]
        self._outbox.add(DiscardRound(opened.id))

    def cut_short(self, lockstep: Round) -> None:
        """It closes with the pushes that it has."""
        lockstep.round_end = None

    def waits_for(self, worker: WorkerState) -> bool:
        """For a loop on private data."""
        return any(worker in opened.level for opened in self.open.values())

    def wait_only_for(self, level: Collection[WorkerState]) -> None:
        for opened in self.open.values():
            opened.level.intersection_update(level)

    def excuse(self, worker: WorkerState) -> None:
        for opened in self.open.values():
            opened.expected.discard(worker)
            opened.level.discard(worker)
