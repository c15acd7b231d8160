"""What the server knows of its workers. Any file may read a record; only the one that it names writes it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradwire.protocol.messages import EVERY_EPOCH, Declare, Orders, Reading
from gradwire.server.control.state.timing import Timing
from gradwire.server.data.ledger import BatchRef
from gradwire.server.model.requests import StepLoss

_UNKNOWN_PACE = 0.1
_MOST_NEW_LOSSES = 4096  # between two pushes
NEARLY_AS_FAST = 0.75


@dataclass
class WorkerStatus:
    """Written by membership.py."""

    generation: int = 0  # it begins anew each time the worker drops its work and goes back to the view
    is_ready: bool = False  # the worker has acknowledged this generation, so it may hold leases
    is_present: bool = False  # it counts as a worker of the run, also while it restarts
    is_stalled: bool = False
    is_spare: bool = False  # it stands by, with no batches and no updates
    is_restart_due: bool = True
    is_flushing_to_pull: bool = False
    orders: Orders | None = None  # the last that it was sent
    lapses: int = 0
    strikes: int = 0


@dataclass
class Leases:
    """Written by leasing.py."""

    to_compute: dict[int, BatchRef] = field(default_factory=dict)
    to_push: dict[int, BatchRef] = field(default_factory=dict)
    told: dict[int, tuple[float, float]] = field(default_factory=dict)  # the loss and weight of each of `to_push`
    is_asked_to_push: bool = False
    told_of_last_in: int | None = None  # the pass, by the epochs that it wanted
    cached: NDArray[np.bool_] | None = None  # by sample
    cacheable_bytes: int = 0  # of the largest batch that it has kept

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*self.to_compute, *self.to_push)


@dataclass
class PushCounts:
    """Written by pushes.py."""

    last_id: int = 0
    unsettled: int = 0  # in rounds that have not closed
    final: int = 0  # of the flush that is under way
    unmerged_samples: int = 0  # since its buffers last came
    has_remainder: bool = False
    is_disowned: bool = False  # it was set aside for harm, so none of its batches counts
    flushed_generation: int | None = None  # whose last pushes may be checked only after it has ended


@dataclass
class Cursor:
    """The worker's place in the update log. Written by downlink.py."""

    version: int | None = None  # that it has, or that is on its way
    awaited: int = 0  # the version that includes its last push, until that has arrived
    in_transit: deque[tuple[int, int]] = field(default_factory=deque)  # (version, bytes)
    pulling: int | None = None
    pull_bytes: int | None = None  # once it has said what it wants
    is_catching_up: bool = False  # from the start of a pull until it is ready
    times_outrun: int = 0
    next_pull_at: float = 0.0


@dataclass(eq=False)
class Site:
    """A loop's steps on private data, over all its connections. Written by sites.py."""

    name: str = ""
    steps: int = 0
    merged: int = 0
    length: int = 0  # of the loop or of its epoch, if it is known
    came_late: bool = False  # the run had trained already


@dataclass
class Holding:
    """The data that a loop has declared. Written by datasets.py."""

    declared: Declare | None = None
    reading: Reading | None = None
    key: str = ""  # of data of its own, which outlasts the process
    is_leaving: bool = False  # the shared data, so it gets no fresh batches

    @property
    def skipped(self) -> int:
        return self.reading.start if self.reading else 0


@dataclass
class Level:
    """Written by levelling.py."""

    push_at: int | None = None  # in its own steps; None while it is not kept level
    pushed: int = 0
    pace: float = 0.0  # to which the others hold it
    gap: float = 0.0  # steps by which it was behind, when it had pushed `since`
    since: int = 0
    steps: int = -1  # that it had taken at `active_at`
    active_at: float = 0.0

    @property
    def is_owing(self) -> bool:
        return self.push_at is not None and self.pushed < self.push_at


@dataclass
class Loop:
    """Written by loops.py. The defaults are those of a job's built-in loop."""

    index: int
    sets_own_pace: bool = False  # the user's code runs between its steps, so it may pause or end at any time
    is_on_shared_data: bool = True  # at its last step
    epochs_wanted: int = EVERY_EPOCH  # of the dataset that the server deals out
    limit: int = EVERY_EPOCH  # it wants no batch from this number on
    progress: float = 0.0  # 0 if it does not know its length
    will_validate: bool = False  # the final weights
    is_away: bool = False  # it missed a round and has not stepped since, so it is validating or the like
    is_finished: bool = False
    unscaled: str = ""
    marks: list[float] = field(default_factory=list)  # of its first gradients
    new_losses: deque[StepLoss] = field(default_factory=lambda: deque(maxlen=_MOST_NEW_LOSSES))


@dataclass(frozen=True, eq=False)
class WorkerState:
    peer: int
    id: str
    name: str
    loop: Loop
    site: Site
    has_data: bool = False
    codec: str | None = None  # its own, for pushes
    threads_here: int = 0  # with which it computes on the server's own CPU
    guest: str | None = None  # whose invitation it came with
    status: WorkerStatus = field(default_factory=WorkerStatus)
    leases: Leases = field(default_factory=Leases)
    pushes: PushCounts = field(default_factory=PushCounts)
    cursor: Cursor = field(default_factory=Cursor)
    data: Holding = field(default_factory=Holding)
    level: Level = field(default_factory=Level)
    timing: Timing = field(default_factory=Timing)


class Workers:
    """All that are admitted, and figures about them that are too costly to work out for every message."""

    def __init__(self) -> None:
        self.by_peer: dict[int, WorkerState] = {}
        self.present: list[WorkerState] = []
        self.fastest: WorkerState | None = None
        self.pace = _UNKNOWN_PACE  # of the fastest
        self.batches_per_second = 0.0
        self.effective_count = 1.0  # the batches that all compute while the fastest computes one
        self.stepping_count = 1.0  # the same, without loops that validate or the like

    @property
    def all(self) -> list[WorkerState]:
        return list(self.by_peer.values())

    def add(self, worker: WorkerState) -> None:
        self.by_peer[worker.peer] = worker

    def remove(self, peer: int) -> WorkerState | None:
        return self.by_peer.pop(peer, None)

    def refresh(self) -> None:
        self.present = [worker for worker in self.all if worker.status.is_present]
        self.fastest = min((worker for worker in self.present if worker.timing.pace), key=self.pace_of, default=None)
        self.pace = self.pace_of(self.fastest) if self.fastest else self.pace
        rates = [1 / self.pace_of(worker) for worker in self.present]
        self.batches_per_second, most = sum(rates), max(rates, default=1.0)
        speeds = [1.0 if rate >= NEARLY_AS_FAST * most else rate / most for rate in rates]
        away = (speed for speed, w in zip(speeds, self.present, strict=True) if w.loop.is_away)
        self.effective_count = max(1.0, sum(speeds))
        self.stepping_count = max(1.0, sum(speeds) - sum(away))

    def pace_of(self, worker: WorkerState) -> float:
        return max(worker.timing.pace or self.pace, worker.level.pace)
