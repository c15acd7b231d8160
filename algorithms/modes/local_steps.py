"""`local`: each worker steps its own optimizer and sends how its weights have changed. The server adds the mean.

Until the update comes, a worker's own steps stand in for the others'. That is right on average, so the mean suffers no
delay. But each worker strays by its own noise, and the more so the later the update is and the more a codec holds back.
"""

from __future__ import annotations

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from gradwire.algorithms.algorithm import SPAN_POWER, Algorithm, Choice
from gradwire.algorithms.measurements import Measurements
from gradwire.algorithms.merging.merge import Merge
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan, Scale
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.weighted_sum import effective_count

_MAX_STALE_STEPS = 32
_THIN_RATE, _AMPLE_RATE = 0.005, 0.05  # the share of its weights that a worker sends for each step
_DECAY_PER_RATE = 2.5
_OTHERS_FOR_FULL_DECAY = 3
# The share of the gain that the merge gives, times its power. Not all, since workers often send the same weights.
_GIVEN_BY_THE_MERGE, _GIVEN_UNDER_SGD = 0.9, 0.7
_LATE_GAIN_POWER, _LATE_SPAN_POWER = 0.85, 0.5  # of the gain; short steps and momentum keep a worker from straying


class LocalSteps(Algorithm):
    mode = "local"
    options = ("local_steps", "outer_lr", "outer_momentum", "staleness")

    def plan(self, choice: Choice, settings: Settings, measured: Measurements, current: Plan | None) -> Plan:
        plan = Plan(
            mode=self.mode,
            payload="change",
            closing="deadline",
            up=choice.up,
            down=choice.down,
            local_steps=choice.steps,
            waits=choice.waits,
            overlaps=choice.overlaps,
            staleness=max(4, _MAX_STALE_STEPS // choice.steps) if settings.staleness is None else settings.staleness,
            outer_lr=settings.outer_lr or 1.0,
            outer_momentum=settings.outer_momentum or 0.0,
        )
        has_outer_step = settings.outer_lr is not None or settings.outer_momentum is not None
        return plan if has_outer_step else _with_merge(plan, measured)

    def scale(self, plan: Plan, gain: float, averaged: float, is_adaptive: bool) -> Scale:
        if plan.merge_power:
            given = _GIVEN_BY_THE_MERGE if is_adaptive else _GIVEN_UNDER_SGD
            return Scale(gain ** (1 - given * plan.merge_power), gain**SPAN_POWER)
        if plan.waits and plan.local_steps == 1:
            return Scale(gain, gain**SPAN_POWER)
        return Scale(gain ** max(0.5, _LATE_GAIN_POWER - math.log2(plan.local_steps) / 16), gain**_LATE_SPAN_POWER)

    def steps_ahead(self, plan: Plan, steps: int, workers: int) -> int:
        """Steps taken before the others' update arrives cost quality. A lone worker has no others, so it may run on."""
        return 3 * steps + 2 if workers <= 1 else 0 if plan.waits else 2 * steps


def _with_merge(plan: Plan, measured: Measurements) -> Plan:
    """In a sparse round, a weight that one worker sent counts N ** merge_power times as much as in the plain mean.

    That gain comes without the workers' straying further, so a thin codec gets more of its gain this way.
    """
    workers, density = measured.effective_workers, parse_codec(plan.up).density
    if measured.workers == 1 or density == 1:
        return plan
    if not measured.model.is_adaptive:  # more overshoots, and drift decay slows SGD down
        return replace(plan, merge_power=0.5)
    rate = density / plan.local_steps
    thinness = min(1.0, max(0.0, math.log(_AMPLE_RATE / rate) / math.log(_AMPLE_RATE / _THIN_RATE)))
    power = 0.5 + thinness / math.log2(max(2.0, workers))
    decay = _DECAY_PER_RATE * min(rate, _THIN_RATE) * (rate <= _AMPLE_RATE if measured.is_scaled else thinness**2)
    # The decay gives up some of a worker's own work, which pays only as far as others repeat that work.
    others = min(1.0, max(1, round(workers) - 1) / _OTHERS_FOR_FULL_DECAY)
    return replace(plan, merge_power=min(1.0, round(power, 1)), drift_decay=others * decay)


class OuterStep:
    """Nesterov momentum, where the user asks for it, fades out as one worker comes to carry the round alone."""

    def __init__(self) -> None:
        self.momentum: Tensor | None = None  # checkpoints hold it

    def restore(self, momentum: Tensor | None) -> None:
        self.momentum = momentum

    def take(self, true: Tensor, span: slice, merge: Merge, plan: Plan, share: float) -> None:
        fading = min(1.0, 2 * (effective_count(merge.weights) - 1))
        rate, momentum = share * (1 + (plan.outer_lr - 1) * fading), plan.outer_momentum * fading
        if momentum <= 1e-6:
            merge.add_to(true[span], rate)
            return
        self.momentum = torch.zeros_like(true) if self.momentum is None else self.momentum
        change = merge.as_vector()
        velocity = self.momentum[span].mul_(momentum).add_(change)
        true[span].add_(change, alpha=rate).add_(velocity, alpha=rate * momentum)
