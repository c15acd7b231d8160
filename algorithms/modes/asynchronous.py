"""`async`: workers send each gradient without waiting for each other, and the server steps with each as it comes."""

from __future__ import annotations

import math

from gradwire.algorithms.algorithm import Algorithm, Choice
from gradwire.algorithms.measurements import Measurements
from gradwire.core.plan import Plan, Scale
from gradwire.core.settings.declared import Settings


class Asynchronous(Algorithm):
    mode = "async"
    options = ("staleness",)

    def plan(self, choice: Choice, settings: Settings, measured: Measurements, current: Plan | None) -> Plan:
        staleness = _staleness(measured, current) if settings.staleness is None else settings.staleness
        return Plan(
            mode=self.mode, payload="gradient", closing="push", up=choice.up, down=choice.down, staleness=staleness
        )

    def scale(self, plan: Plan, gain: float, averaged: float, is_adaptive: bool) -> Scale:
        """Every batch has a whole step already. But stale gradients act as momentum, so the optimizer needs less."""
        return Scale(span=gain)

    def steps_ahead(self, plan: Plan, steps: int, workers: int) -> int:
        """Computing during a push doubles the staleness, so only where the bound allows that."""
        return int(plan.staleness >= 2 * workers)


def _staleness(measured: Measurements, current: Plan | None) -> int:
    """In powers of two, so that it does not flicker with the workers' pace."""
    staleness: int = 2 ** math.ceil(math.log2(3 * measured.pushes_per_slowest_step))
    return current.staleness if current and staleness <= current.staleness <= 2 * staleness else staleness
