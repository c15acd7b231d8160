"""From settings and measurements to a Plan and a reason. Pure functions; explicit settings always win."""

from __future__ import annotations

import math

from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.plan import Plan
from gradwire.core.settings import DECLARED, Settings
from gradwire.server.measuring import Measurements
from gradwire.server.tuning import tune

_ONLY_IN = {
    "local_steps": ("local",),
    "outer_lr": ("local",),
    "outer_momentum": ("local",),
    "staleness": ("local", "async"),
    "round_batches": ("sync",),
}
_MAX_INNER_SCALE = 3.0  # eight workers are the most that it has been measured with
_MAX_STALE_STEPS = 32


def choose_mode(settings: Settings) -> str:
    """`auto` takes local steps on any link: with one step a round they cost no more, and nobody waits."""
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
        return _local_plan(settings, measured, current)
    # Sparse raw gradients hurt under Adam, so these modes stay dense unless told otherwise.
    up, down = (parse_codec(spec or "int8").spec for spec in (settings.up, settings.down))
    if mode == "sync":
        batches = settings.round_batches or measured.workers
        return Plan(mode=mode, payload="gradient", closing="batches", up=up, down=down, round_batches=batches), "as set"
    staleness = settings.staleness
    if staleness is None:  # in powers of two, so that it does not flicker with the workers' pace
        staleness = 2 ** math.ceil(math.log2(3 * measured.pushes_per_slowest_step))
        staleness = current.staleness if current and staleness <= current.staleness <= 2 * staleness else staleness
    return Plan(mode=mode, payload="gradient", closing="push", up=up, down=down, staleness=staleness), "as set"


def _local_plan(settings: Settings, measured: Measurements, current: Plan | None) -> tuple[Plan, str]:
    choice, reason = tune(settings, measured, current)
    rate, momentum = (0.8, 0.3) if measured.is_adaptive and choice.steps > 2 else (1.0, 0.0)
    # Adam divides by the size of its own noisy gradient, which is sqrt(N) times that of N workers' mean gradient.
    # Left alone, the mean of their steps would be that much shorter than the step of one process.
    scales = measured.is_adaptive and settings.outer_lr is None and settings.outer_momentum is None
    plan = Plan(
        mode="local",
        payload="change",
        closing="deadline",
        up=choice.up,
        down=choice.down,
        local_steps=choice.steps,
        staleness=max(4, _MAX_STALE_STEPS // choice.steps) if settings.staleness is None else settings.staleness,
        inner_scale=min(_MAX_INNER_SCALE, math.sqrt(measured.effective_workers)) if scales else 1.0,
        outer_lr=settings.outer_lr or rate,
        outer_momentum=momentum if settings.outer_momentum is None else settings.outer_momentum,
    )
    return plan, reason
