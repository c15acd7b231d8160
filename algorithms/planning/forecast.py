"""How much sooner than one machine a plan reaches that machine's quality, and what keeps it from being sooner."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from gradwire.algorithms.algorithm import Choice
from gradwire.algorithms.measurements import Measurements, Route
from gradwire.algorithms.planning import costs
from gradwire.algorithms.planning.planner import make_plan
from gradwire.algorithms.planning.tuning import Estimates
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan
from gradwire.core.settings.declared import Settings

Limit = Literal["compute", "link", "data", "rounds", "noise", "steps"]

_NOTABLE = 1.15  # times the speed-up, if one limit were lifted
CLEARLY = 1.1  # sooner, or later
_TO_CHANGE_COUNT = 1.25  # times sooner that another number of workers must be, where these beat one machine
_FREE_LINK = Route(1e12, 1e12)


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    step_seconds: float  # of the fastest worker, with its share of the rounds
    flush_seconds: float
    run_steps: float
    worth: float  # of such a step, in steps of one machine
    alone_seconds: float  # for one of those
    stretch: float  # of its rounds; that saves time, and costs about as much in quality

    @property
    def seconds(self) -> float:
        return self.run_steps * self.step_seconds / self.stretch + self.flush_seconds

    @property
    def speed_up(self) -> float:
        return self.worth * self.alone_seconds / (self.step_seconds + self.flush_seconds / max(1.0, self.run_steps))


def forecast(settings: Settings, measured: Measurements, plan: Plan | None = None) -> Forecast:
    """Of the plan that would be chosen, unless one is given."""
    route = measured.typical or _FREE_LINK
    plan = plan or make_plan(settings, dataclasses.replace(measured, slowest=route, typical=route)).plan
    estimates, choice = Estimates(measured, route), Choice.of(plan)
    step = estimates.step_seconds(choice)
    stretch = step / estimates.likely_step_seconds(choice)
    if plan.closing == "batches":
        step += (math.ceil(plan.round_batches / measured.workers) - 1) * estimates.step
        step *= measured.workers / plan.round_batches
    has_remainder = plan.payload == "change" or not parse_codec(plan.up).is_fine
    flush = route.round_trip + costs.payload_bytes(measured.model, "int8") / route.up_rate if has_remainder else 0.0
    alone = measured.computing_seconds or estimates.step
    return Forecast(plan, step, flush, measured.run_steps, estimates.worth(choice), alone, stretch)


def limit_of(settings: Settings, measured: Measurements) -> Limit:
    """What would gain the most if it cost nothing."""
    replace, alone = dataclasses.replace, measured.computing_seconds or measured.step_seconds
    route = measured.typical or _FREE_LINK
    lifted: dict[Limit, Measurements] = {
        "link": replace(measured, typical=replace(_FREE_LINK, batch_bytes=route.data_seconds * _FREE_LINK.down_rate)),
        "data": replace(measured, step_seconds=alone, typical=replace(route, batch_bytes=0.0)),
        "rounds": replace(measured, worker_slowness=0.0, server_slowness=0.0),
        "noise": replace(measured, swinging=0.0),
    }
    gains = {limit: forecast(settings, each).speed_up for limit, each in lifted.items()}
    most, enough = max(gains, key=gains.__getitem__), _NOTABLE * forecast(settings, measured).speed_up
    if gains[most] > enough:
        return most
    # A longer run forgives any of those, so its length comes last.
    return "steps" if forecast(settings, replace(measured, run_steps=math.inf)).speed_up > enough else "compute"


def is_link_the_limit(settings: Settings, measured: Measurements) -> bool:
    return limit_of(settings, measured) in ("link", "data")


def best_count(settings: Settings, measured: Measurements, most: int) -> int:
    """Of workers on one shared link. It is the present one unless another is clearly sooner."""
    counts = sorted({measured.workers, most, *(2**power for power in range(most.bit_length()))})
    speed_ups = {count: forecast(settings, with_workers(measured, count)).speed_up for count in counts}
    best, present = max(counts, key=speed_ups.__getitem__), speed_ups[measured.workers]
    margin = _TO_CHANGE_COUNT if present >= 1 else CLEARLY
    return best if speed_ups[best] > margin * present else measured.workers


def with_workers(measured: Measurements, count: int, is_link_shared: bool = True) -> Measurements:
    """The same run with so many such workers."""
    growth = count / measured.workers
    crowding = growth if is_link_shared else 1.0

    def shared(route: Route | None) -> Route | None:
        return route and dataclasses.replace(
            route, up_rate=route.up_rate / crowding, down_rate=route.down_rate / crowding
        )

    step = measured.step_seconds
    if step and measured.computing_seconds and step > measured.computing_seconds:  # batches set the pace
        step = max(measured.computing_seconds, step * crowding)
    return dataclasses.replace(
        measured,
        workers=count,
        effective_workers=max(1.0, measured.effective_workers * growth),
        step_seconds=step,
        run_steps=measured.run_steps / growth,
        slowest=shared(measured.slowest),
        typical=shared(measured.typical),
    )
