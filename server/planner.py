"""From settings and measurements to a Plan and a reason. Pure functions; explicit settings always win."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.plan import Plan
from gradwire.core.settings import DECLARED, Settings

_ONLY_IN = {
    "local_steps": ("local",),
    "outer_lr": ("local",),
    "outer_momentum": ("local",),
    "staleness": ("local", "async"),
    "round_batches": ("sync",),
}


@dataclass(frozen=True, kw_only=True)
class Measurements:
    weights: int
    is_adaptive: bool
    workers: int = 1
    effective_workers: float = 1.0
    step_seconds: float | None = None  # of the fastest worker
    pushes_per_slowest_step: float = 1.0
    up_rate: float | None = None
    down_rate: float | None = None
    round_trip: float = 0.0
    batch_bytes: float = 0.0
    codec_seconds: float = 0.0


def choose_mode(settings: Settings) -> str:
    mode = settings.mode
    if mode == "auto":
        mode = "sync" if settings.round_batches else "local"
    for name, modes in _ONLY_IN.items():
        if getattr(settings, name) is not None and mode not in modes:
            raise UsageError(f"{DECLARED[name].flag} applies to --mode {' or '.join(modes)}, and the mode is {mode}")
    return mode


def make_plan(settings: Settings, measured: Measurements, current: Plan | None = None) -> tuple[Plan, str]:
    mode = choose_mode(settings)
    if mode == "local":
        return _local_plan(settings, measured)
    # Sparse raw gradients hurt under Adam, so these modes stay dense unless told otherwise.
    up, down = (parse_codec(spec or "int8").spec for spec in (settings.up, settings.down))
    if mode == "sync":
        batches = settings.round_batches or measured.workers
        return Plan(mode=mode, payload="gradient", closing="batches", up=up, down=down, round_batches=batches), "as set"
    staleness = 4 * math.ceil(measured.pushes_per_slowest_step) if settings.staleness is None else settings.staleness
    return Plan(mode=mode, payload="gradient", closing="push", up=up, down=down, staleness=staleness), "as set"


def _local_plan(settings: Settings, measured: Measurements) -> tuple[Plan, str]:
    steps = settings.local_steps or (8 if measured.is_adaptive else 2)
    rate, momentum = (0.8, 0.5) if measured.is_adaptive and steps > 2 else (1.0, 0.0)
    plan = Plan(
        mode="local",
        payload="change",
        closing="deadline",
        up=parse_codec(settings.up or "topk:0.05").spec,
        down=parse_codec(settings.down or "topk:0.1").spec,
        local_steps=steps,
        staleness=max(4, 32 // steps) if settings.staleness is None else settings.staleness,
        outer_lr=settings.outer_lr or rate,
        outer_momentum=momentum if settings.outer_momentum is None else settings.outer_momentum,
    )
    return plan, "for this kind of optimizer"
