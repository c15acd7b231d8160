"""How many of one machine's steps a step of all workers is worth. docs/performance.md says how well it fits.

With a waste of w, N workers are worth (N + w) / (1 + w): all of them at no waste, and never less than one.
"""

from __future__ import annotations

import math

from gradwire.algorithms.algorithm import Choice
from gradwire.algorithms.measurements import Measurements
from gradwire.algorithms.scaling.noise import useful_gain
from gradwire.compression.registry import parse_codec

# The waste of four workers that take 500 steps each.
_WORKERS, _STEPS = 4, 500
_IN_LOCKSTEP = 0.14
_FOR_OWN_OPTIMIZERS = 0.1
_PER_STEP_OF_LAG = 0.25
_FOR_HOLDING_BACK = 0.004  # times H / density, the steps between two sendings of a weight
_WHEN_UNSCALED = 1.2
_LONGEST_STEPS = 2 * _STEPS  # longer runs forgive more, but that is measured only so far


def worth(choice: Choice, measured: Measurements, late_steps: float) -> float:
    """`late_steps` are taken between a push and its update."""
    workers = measured.effective_workers
    up, down = (parse_codec(spec).density for spec in (choice.up, choice.down))
    density = 1.0 if up == down == 1 else math.sqrt(min(up, down) * min(up, down / 2))  # an update merges several
    waste = _IN_LOCKSTEP + _PER_STEP_OF_LAG * (choice.steps - 1 + late_steps)
    waste += _FOR_OWN_OPTIMIZERS * (choice.mode == "local") + (density < 1) * _FOR_HOLDING_BACK * choice.steps / density
    waste *= math.sqrt(_STEPS / max(1.0, min(measured.run_steps, _LONGEST_STEPS)))
    waste = (waste + _WHEN_UNSCALED * (not measured.is_scaled)) * (workers - 1) / (_WORKERS - 1)
    return (useful_gain(workers, measured.swinging) + waste) / (1 + waste)
