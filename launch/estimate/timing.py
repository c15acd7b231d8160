"""What a few timed steps show of a job or a script."""

from __future__ import annotations

import itertools
import statistics
import time

import msgspec

from gradwire.core.model.fragments import Shapes

_MOST_STEPS, _ENOUGH_STEPS = 24, 3
_ENOUGH_SECONDS, _MOST_SECONDS = 3.0, 15.0


class Timed(msgspec.Struct, frozen=True, kw_only=True):
    shapes: Shapes
    is_adaptive: bool
    unscaled: str
    steps_locally: bool
    step_seconds: float
    cpu_seconds: float  # of a step, over all cores
    steps: float | None  # of one machine, if that is known
    epoch_steps: int | None = None
    is_divided: bool = True  # or else each worker takes all of those steps
    is_script: bool = False
    validates: bool = False  # on the server
    batch_bytes: float = 0.0  # that the server sends, on average


class StepTimer:
    """Call `lap` after each step. The first is not timed, since it compiles and allocates."""

    def __init__(self) -> None:
        self._laps: list[tuple[float, float]] = []

    def lap(self) -> bool:
        """Whether that is enough."""
        self._laps.append((time.perf_counter(), time.process_time()))
        steps, seconds = len(self._laps) - 1, self._laps[-1][0] - self._laps[0][0]
        return steps >= _MOST_STEPS or seconds >= (_ENOUGH_SECONDS if steps >= _ENOUGH_STEPS else _MOST_SECONDS)

    @property
    def has_steps(self) -> bool:
        return len(self._laps) > 1

    def seconds(self) -> tuple[float, float]:
        """Of a step: on the clock, and of all cores."""
        clock, cpu = zip(*self._laps, strict=True)
        usual = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock))
        return usual, (cpu[-1] - cpu[0]) / (len(cpu) - 1)
