"""`sync`: workers send the gradients of one version, and the server steps the job's optimizer with their mean."""

from __future__ import annotations

from gradwire.algorithms.algorithm import SPAN_POWER, Algorithm, Choice
from gradwire.algorithms.measurements import Measurements
from gradwire.core.plan import Plan, Scale
from gradwire.core.settings.declared import Settings


class Lockstep(Algorithm):
    mode = "sync"
    options = ("round_batches",)

    def plan(self, choice: Choice, settings: Settings, measured: Measurements, current: Plan | None) -> Plan:
        batches = settings.round_batches or measured.workers
        return Plan(
            mode=self.mode, payload="gradient", closing="batches", up=choice.up, down=choice.down, round_batches=batches
        )

    def scale(self, plan: Plan, gain: float, averaged: float, is_adaptive: bool) -> Scale:
        return Scale(gain, gain**SPAN_POWER, averaged=min(gain, averaged))

    def steps_ahead(self, plan: Plan, steps: int, workers: int) -> int:
        return 0
