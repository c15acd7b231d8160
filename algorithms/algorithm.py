"""What an algorithm is. Each file of modes/ holds one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from gradwire.algorithms.measurements import Measurements
from gradwire.core.plan import Plan, Scale
from gradwire.core.settings.declared import Settings

# Momentum counts in steps, and a gain of k takes 1/k as many. The full power k leaves too little to damp a swing.
SPAN_POWER = 0.8


class Choice(NamedTuple):
    """What the planner decides."""

    mode: str
    up: str
    down: str
    steps: int = 1
    waits: bool = False
    overlaps: bool = False

    @classmethod
    def of(cls, plan: Plan) -> Choice:
        return cls(plan.mode, plan.up, plan.down, plan.local_steps, plan.waits, plan.overlaps)


class Algorithm(ABC):
    """Its plan says what a worker sends, when a round closes, and how the pushes are merged."""

    mode: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()  # the settings that it reads, and most other modes refuse

    @abstractmethod
    def plan(self, choice: Choice, settings: Settings, measured: Measurements, current: Plan | None) -> Plan: ...

    @abstractmethod
    def scale(self, plan: Plan, gain: float, averaged: float, is_adaptive: bool) -> Scale:
        """Of each optimizer step, so that a step of all workers stands for `gain` steps of one machine.

        The square of their mean push is `averaged` times smaller than that of one.
        """

    @abstractmethod
    def steps_ahead(self, plan: Plan, steps: int, workers: int) -> int:
        """That a worker which pushes every `steps` may take while a push waits for its update."""
