"""What the server knows of one admitted worker."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradwire.server.ledger import Ticket


@dataclass
class LinkFigures:
    """Rates are in bytes a second."""

    up_rate: float | None = None  # while a message is arriving
    down_rate: float | None = None
    round_trip: float = 0.0
    _deliveries: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    @property
    def delivery_rate(self) -> float | None:
        """Of updates from sending to receipt, so with the time that they queue behind batches and other workers."""
        return statistics.median_low(self._deliveries) if self._deliveries else None

    def time_delivery(self, size: int, seconds: float) -> None:
        self._deliveries.append(size / max(seconds - self.round_trip, 1e-4))


@dataclass(eq=False)
class Member:
    peer: int
    worker_id: str
    name: str
    has_data: bool = False
    lacks_frozen: bool = False

    term: int = 0
    ready: bool = False  # it has acknowledged this term, so it may hold leases
    present: bool = False  # it counts as a worker of the run, also while it restarts
    stalled: bool = False
    restart_due: bool = True
    orders_due: bool = True
    flushed: bool = False

    leased: dict[int, Ticket] = field(default_factory=dict)  # not computed yet
    computed: dict[int, Ticket] = field(default_factory=dict)  # not pushed yet
    last_push: int = 0
    head_start: int = 0  # batches it computed while it waited for the last round to close

    cursor: int | None = None  # the version that it has, or that is on its way
    pulling: int | None = None
    in_transit: deque[tuple[int, int, float]] = field(default_factory=deque)  # (version, bytes, when it was sent)
    arrived_at: float = 0.0
    settled_at: int = 0  # the version that includes its last push

    active_at: float = 0.0
    lapses: int = 0
    strikes: int = 0
    pace: float | None = None  # seconds a batch
    codec_history: deque[float] = field(default_factory=lambda: deque(maxlen=15))  # seconds a round
    batch_bytes: float = 0.0  # as sent, smoothed; none for samples that it holds
    link: LinkFigures = field(default_factory=LinkFigures)
    cached: NDArray[np.bool_] | None = None
    _step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=31))

    @property
    def has_work(self) -> bool:
        return bool(self.leased or self.computed)

    def time_step(self, seconds: float) -> None:
        """A worker is no faster than its batches arrive."""
        arrival_seconds = self.batch_bytes / self.link.down_rate if self.link.down_rate else 0.0
        self._step_seconds.append(max(seconds, arrival_seconds, 1e-5))
        self.pace = statistics.median_low(self._step_seconds)  # a first step is slow, and so is one after a pause
