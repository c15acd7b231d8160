"""What the planner is told."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from gradwire.compression.codec import Codec, total_size
from gradwire.core.model.fragments import Shapes, fragment_count


@dataclass(frozen=True, eq=False)
class ModelFacts:
    shapes: Shapes
    is_adaptive: bool  # its optimizer
    pull_bytes: int = 0
    steps_locally: bool = False  # scripts must, and hooks are best run beside the forward passes that they may steer
    unscaled: str = ""  # its optimizers that the scaling rule does not know

    @functools.cached_property
    def size(self) -> int:
        return total_size(self.shapes)

    @functools.cached_property
    def fragments(self) -> int:
        return fragment_count(self.size)


@dataclass(frozen=True)
class Route:
    """One worker's share of the links between it and the server, in bytes a second."""

    up_rate: float
    down_rate: float
    round_trip: float = 0.0
    batch_bytes: float = 0.0  # that go down for each step, beside the updates

    @property
    def data_seconds(self) -> float:
        return self.batch_bytes / self.down_rate


@dataclass(frozen=True, kw_only=True)
class Measurements:
    model: ModelFacts
    workers: int = 1
    effective_workers: float = 1.0  # the batches that all compute while the fastest computes one
    step_seconds: float | None = None  # of the fastest worker
    computing_seconds: float | None = None  # the same, if it never had to wait for a batch
    is_scaled: bool = True
    swinging: float = 0.0  # see scaling/noise.py
    is_fragile: bool = False  # see scaling/gain.py
    straggling: float = 0.0  # seconds by which the slowest worker's step exceeds the fastest's
    pushes_per_slowest_step: float = 1.0
    worker_slowness: float = 1.0  # of the codecs, against the estimates in costs.py
    server_slowness: float = 1.0
    server_share: float = 0.0  # of the server's time, which the average worker loses where they share busy cores
    run_steps: float = math.inf  # of the fastest worker, over the whole run
    cacheable_bytes: float = 0  # of a batch, where workers keep samples for later epochs; infinite until known
    own_codecs: tuple[Codec, ...] = ()  # that workers insist on
    slowest: Route | None = None
    typical: Route | None = None
