"""From settings and measurements to a Plan and a reason. Pure functions; explicit settings always win."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from gradwire.algorithms.planning import wording
from gradwire.algorithms.planning.costs import Choice
from gradwire.algorithms.planning.measurements import Measurements, Route
from gradwire.algorithms.planning.recipe import with_recipe
from gradwire.algorithms.planning.tuning import Estimates
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.plan import Plan
from gradwire.core.settings.declared import DECLARED, Settings

_ONLY_IN = {
    "local_steps": ("local",),
    "outer_lr": ("local",),
    "outer_momentum": ("local",),
    "staleness": ("local", "async"),
    "round_batches": ("sync",),
}
_MAX_STALE_STEPS = 32
_GOOD = Choice(2, "topk:0.01", "topk:0.02")  # the thinnest that is known to cost little quality
_COSTLY = 1.5  # times the extra steps of that one
_NEGLIGIBLE_SECONDS = 0.02  # a round; on steps shorter than this, messages cost as much in any mode


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    reason: str = "as set"
    is_measured: bool = True
    warning: str | None = None  # if the link forces a plan that costs quality


def choose_mode(settings: Settings) -> str:
    """It stays `auto` unless an option of one mode is given."""
    mode = settings.mode
    if mode == "auto":
        given = [modes[0] for name, modes in _ONLY_IN.items() if getattr(settings, name) is not None]
        mode = given[-1] if given else mode
    for name, modes in _ONLY_IN.items():
        if getattr(settings, name) is not None and mode not in modes:
            raise UsageError(f"{DECLARED[name].flag} applies to --mode {' or '.join(modes)}, and the mode is {mode}")
    return mode


def is_all_set(settings: Settings) -> bool:
    """Whether no choice depends on the link."""
    return choose_mode(settings) in ("sync", "async") or bool(settings.local_steps and settings.up and settings.down)


def make_plan(
    settings: Settings, measured: Measurements, current: Plan | None = None, is_settling: bool = False
) -> Proposal:
    """While `current` is settling, only a much better plan replaces it."""
    mode = choose_mode(settings)
    # Sparse raw gradients hurt under Adam, so these modes stay dense unless told otherwise.
    up, down = (parse_codec(spec or "int8").spec for spec in (settings.up, settings.down))
    batches = settings.round_batches or measured.workers
    lockstep = Plan(mode="sync", payload="gradient", closing="batches", up=up, down=down, round_batches=batches)
    if mode == "sync":
        return Proposal(lockstep)
    if mode == "async":
        staleness = _async_staleness(measured, current) if settings.staleness is None else settings.staleness
        return Proposal(Plan(mode=mode, payload="gradient", closing="push", up=up, down=down, staleness=staleness))
    if is_all_set(settings):
        return Proposal(_local_plan(settings, measured, Choice(settings.local_steps or 1, up, down)))
    if measured.slowest is None or measured.typical is None:
        first = Choice(settings.local_steps or _GOOD.steps, settings.up or _GOOD.up, settings.down or _GOOD.down)
        return Proposal(_local_plan(settings, measured, first), "until the link is measured", is_measured=False)
    estimates, is_timed = Estimates(measured, measured.slowest), measured.step_seconds is not None
    is_in_lockstep = current is not None and current.payload == "gradient"
    is_in_its_place = current is not None and measured.model.steps_locally and current.local_steps <= _GOOD.steps
    is_kept = is_in_lockstep or is_in_its_place
    if (
        mode == "auto"
        and (is_kept or not is_settling)
        and _affords(lockstep, measured, estimates, 2.0 if is_kept else 1.0)
    ):
        plan = lockstep
        if measured.model.steps_locally:  # the nearest that local steps come to it
            choices = (Choice(steps, up, down) for steps in range(1, _GOOD.steps + 1))
            best = min(choices, key=estimates.cost)
            kept = Choice(current.local_steps, up, down) if current and is_in_its_place else best
            plan = _local_plan(settings, measured, _steadied(kept, best, estimates, is_settling))
        return Proposal(plan, wording.reason_for(estimates.route, measured.step_seconds), is_timed)
    estimates, choice = _for_the_slowest_worth_serving(settings, measured, measured.slowest, measured.typical)
    if current and not is_in_lockstep:
        choice = _steadied(Choice(current.local_steps, current.up, current.down), choice, estimates, is_settling)
    reason = wording.reason_for(estimates.route, measured.step_seconds)
    return Proposal(_local_plan(settings, measured, choice), reason, is_timed, _warning(choice, measured, estimates))


def _for_the_slowest_worth_serving(
    settings: Settings, measured: Measurements, slowest: Route, typical: Route
) -> tuple[Estimates, Choice]:
    """A link is served unless that costs the others more than its worker adds. A far one may still get thin updates."""
    routes = dict.fromkeys((slowest, dataclasses.replace(slowest, round_trip=typical.round_trip), typical))
    options = [(each, each.best(settings)) for each in (Estimates(measured, route) for route in routes)]
    allowed = options[-1][0].cost(options[-1][1]) / (1 - 1 / max(2, measured.workers))
    return next((estimates, choice) for estimates, choice in options if estimates.cost(choice) <= allowed)


def _affords(lockstep: Plan, measured: Measurements, estimates: Estimates, slack: float) -> bool:
    """Whether dense gradients at every step, for which everyone waits, are the quickest way to their quality."""
    codecs = (parse_codec(lockstep.up), parse_codec(lockstep.down), *measured.own_codecs)
    if measured.workers == 1 or not all(codec.is_fine for codec in codecs):
        return False
    if measured.cacheable_bytes > measured.model.size:  # caches would save more than that, and lockstep defeats them
        return False
    step, link = estimates.step, estimates.route.round_trip + sum(estimates.link_seconds(lockstep))
    waiting = link + estimates.worker_seconds(lockstep) + estimates.server_seconds(lockstep)
    is_even = measured.straggling <= slack * (step / 2 + _NEGLIGIBLE_SECONDS / 4)
    is_carried = link <= slack * max(step, _NEGLIGIBLE_SECONDS) / 2
    return is_even and is_carried and waiting <= slack**2 * max(step / 2, _NEGLIGIBLE_SECONDS)


def _steadied(kept: Choice, best: Choice, estimates: Estimates, is_settling: bool) -> Choice:
    """Noise in the measurements must change nothing."""
    if kept.steps > max(best.steps, 1.5 * estimates.most_steps):
        return best
    now, then = estimates.cost(kept), estimates.cost(best)
    is_worth_it = now > 1.4 * then if is_settling else now - 1 > 1.25 * (then - 1) + 0.005
    return best if is_worth_it else kept


def _warning(choice: Choice, measured: Measurements, estimates: Estimates) -> str | None:
    route, room = estimates.route, _GOOD.steps * estimates.step
    up, down = estimates.link_seconds(_GOOD)
    is_forced = route.round_trip + up + down > room
    if measured.workers == 1 or not is_forced or estimates.extra_steps(choice) < _COSTLY * estimates.extra_steps(_GOOD):
        return None
    return wording.warning_for(choice.steps, choice.up, route, is_latency=route.round_trip > up + down)


def _async_staleness(measured: Measurements, current: Plan | None) -> int:
    """In powers of two, so that it does not flicker with the workers' pace."""
    staleness: int = 2 ** math.ceil(math.log2(3 * measured.pushes_per_slowest_step))
    return current.staleness if current and staleness <= current.staleness <= 2 * staleness else staleness


def _local_plan(settings: Settings, measured: Measurements, choice: Choice) -> Plan:
    plan = Plan(
        mode="local",
        payload="change",
        closing="deadline",
        up=choice.up,
        down=choice.down,
        local_steps=choice.steps,
        staleness=max(4, _MAX_STALE_STEPS // choice.steps) if settings.staleness is None else settings.staleness,
        outer_lr=settings.outer_lr or 1.0,
        outer_momentum=settings.outer_momentum or 0.0,
    )
    return with_recipe(plan, measured) if settings.outer_lr is None and settings.outer_momentum is None else plan
