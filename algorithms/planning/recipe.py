"""How local steps are scaled and merged, so that together they move the model about as dense training would."""

from __future__ import annotations

import math

from msgspec.structs import replace

from gradwire.algorithms.planning.measurements import Measurements
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan

_MAX_INNER_SCALE = 3.0  # eight workers are the most that it has been measured with
_THIN_RATE, _AMPLE_RATE = 0.005, 0.05  # the share of its weights that a worker sends for each step
_DECAY_PER_RATE = 2.5
_OTHERS_FOR_FULL_DECAY = 3


def with_recipe(plan: Plan, measured: Measurements) -> Plan:
    """Adam divides by the size of its own noisy gradient, which is sqrt(N) times that of N workers' mean gradient.

    So the plain mean of their steps is that much too short, where under SGD it is right. Dense pushes make up for it
    with a higher rate. Sparse ones cannot, since workers then drift apart. There, a weight that one worker sent
    counts N ** merge_power times as much as in the plain mean. What a thin codec holds back makes about twice the
    dense step worthwhile, and more overshoots.
    """
    workers, is_adaptive = measured.effective_workers, measured.model.is_adaptive
    density = parse_codec(plan.up).density
    if measured.workers == 1:
        return plan
    if density == 1:
        return replace(plan, inner_scale=min(_MAX_INNER_SCALE, round(math.sqrt(workers), 1)) if is_adaptive else 1.0)
    rate = density / plan.local_steps
    thinness = min(1.0, max(0.0, math.log(_AMPLE_RATE / rate) / math.log(_AMPLE_RATE / _THIN_RATE)))
    power = 0.5 + thinness / math.log2(max(2.0, workers)) if is_adaptive else 0.5 * thinness
    decay = _DECAY_PER_RATE * min(rate, _THIN_RATE) * thinness**2 if is_adaptive else 0.0  # it slows SGD down
    # The decay gives up some of a worker's own work, which pays only as far as others repeat that work.
    others = min(1.0, max(1, round(workers) - 1) / _OTHERS_FOR_FULL_DECAY)
    return replace(plan, merge_power=min(1.0, round(power, 1)), drift_decay=others * decay)
