"""From settings and measurements to a Plan and a reason. Pure functions; explicit settings always win."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

from gradwire.algorithms.algorithm import Choice
from gradwire.algorithms.measurements import Measurements, Route
from gradwire.algorithms.planning import wording
from gradwire.algorithms.planning.tuning import Estimates
from gradwire.algorithms.registry import ALGORITHMS, MODE_OPTIONS
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.plan import Plan
from gradwire.core.settings.declared import DECLARED, Settings
from gradwire.core.text import suggestion

_PLANNED = ("auto", "local")  # any other mode has dense codecs, unless it is given others
_GOOD = Choice("local", "topk:0.01", "topk:0.02", 2)  # the thinnest that is known to cost little quality
_STEPS_TO_CHOOSE_WORKERS = 8  # before the first push on a thin link; until then, some can stand by at no cost
_COSTLY = 0.8  # of what the other workers add under that one

# Of the current plan: it was made before the steps and codecs were timed, or just now, or a while ago.
Standing = Literal["guessed", "settling", "settled"]
# How much sooner another choice must be. Noise in the measurements then changes nothing, and a guess leaves no trace.
_BETTER: dict[Standing, float] = {"guessed": 1.0, "settling": 1.3, "settled": 1.03}
_WORTH_SERVING = 0.25  # of the time that a worker would save on a typical link, which it must save on its own
_ALIKE = 1.05  # in cost; the measurements of equal links differ too
_FOR_ANOTHER_MODE = 1.07  # on top: a switch takes a flush, and the optimizer's state stays behind


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    reason: str = "as set"
    is_measured: bool = True
    warning: str | None = None  # if the link forces a plan that costs quality


def choose_mode(settings: Settings) -> str:
    """It stays `auto` unless an option of one mode is given."""
    mode, known = settings.mode, ("auto", *ALGORITHMS)
    if mode not in known:
        raise UsageError(f"--mode {mode!r}: expected one of {', '.join(known)}{suggestion(mode, known)}")
    given = [name for name in MODE_OPTIONS if getattr(settings, name) is not None]
    mode = MODE_OPTIONS[given[-1]][0] if given and mode == "auto" else mode
    for name in (name for name in given if mode not in MODE_OPTIONS[name]):
        modes = " or ".join(MODE_OPTIONS[name])
        raise UsageError(f"{DECLARED[name].flag} applies to --mode {modes}, and the mode is {mode}")
    return mode


def is_scaled(settings: Settings) -> bool:
    """Whoever asks for gradients, or for an outer optimizer, has a recipe in mind, and by default gets just that."""
    has_outer_step = settings.outer_lr is not None or settings.outer_momentum is not None
    has_recipe = has_outer_step or choose_mode(settings) not in _PLANNED
    return settings.scaling == "auto" if settings.scaling else not has_recipe


def is_left_to_gradwire(settings: Settings) -> bool:
    return choose_mode(settings) == "auto" and not settings.up and not settings.down


def is_all_set(settings: Settings) -> bool:
    """Whether no choice depends on the link."""
    return choose_mode(settings) not in _PLANNED or bool(settings.local_steps and settings.up and settings.down)


def make_plan(
    settings: Settings, measured: Measurements, current: Plan | None = None, standing: Standing = "settled"
) -> Proposal:
    """The quickest way to one machine's quality."""

    def planned(choice: Choice) -> Plan:
        return ALGORITHMS[choice.mode].plan(choice, settings, measured, current)

    if is_all_set(settings):
        return Proposal(planned(_dense(choose_mode(settings), settings)._replace(steps=settings.local_steps or 1)))
    if measured.slowest is None or measured.typical is None:
        given = (settings.up or _GOOD.up, settings.down or _GOOD.down, settings.local_steps or _GOOD.steps)
        return Proposal(planned(Choice("local", *given)), "until the link is measured", is_measured=False)
    if measured.step_seconds is None and current:
        estimates, choice = Estimates(measured, measured.slowest), Choice.of(current)
    else:
        estimates, choice = _for_the_slowest_worth_serving(settings, measured, measured.slowest, measured.typical)
    is_first_guess = measured.step_seconds is None and is_left_to_gradwire(settings) and choice.mode == "local"
    if is_first_guess and (choice.steps > 1 or sum(estimates.link_seconds(choice)) > 2 * estimates.step):
        choice = choice._replace(steps=max(choice.steps, _STEPS_TO_CHOOSE_WORKERS))
    if current and _may_stay(Choice.of(current), choice, settings, estimates, standing):
        choice = Choice.of(current)
    reason, is_timed = wording.reason_for(estimates.route, measured.step_seconds), measured.step_seconds is not None
    return Proposal(planned(choice), reason, is_timed, _warning(choice, estimates))


def _dense(mode: str, settings: Settings) -> Choice:
    """Sparse raw gradients hurt under Adam, so they stay dense unless told otherwise."""
    up, down = (parse_codec(spec or "int8").spec for spec in (settings.up, settings.down))
    return Choice(mode, up, down)


def _allows_lockstep(settings: Settings, measured: Measurements) -> bool:
    lockstep = _dense("sync", settings)
    codecs = (parse_codec(lockstep.up), parse_codec(lockstep.down), *measured.own_codecs)
    is_free = choose_mode(settings) == "auto" and measured.workers > 1 and not measured.model.steps_locally
    # Caches would save more than the gradients' bytes, and lockstep defeats them.
    return is_free and all(codec.is_fine for codec in codecs) and measured.cacheable_bytes <= measured.model.size


def _best(settings: Settings, estimates: Estimates) -> Choice:
    lockstep = [_dense("sync", settings)] if _allows_lockstep(settings, estimates.measured) else []
    return min((*lockstep, *estimates.local_choices(settings)), key=estimates.cost)


def _for_the_slowest_worth_serving(
    settings: Settings, measured: Measurements, slowest: Route, typical: Route
) -> tuple[Estimates, Choice]:
    """A link is served unless that costs the others more than its worker adds. A far one may still get thin updates."""
    routes = dict.fromkeys((slowest, dataclasses.replace(slowest, round_trip=typical.round_trip), typical))
    options = [(each, _best(settings, each)) for each in (Estimates(measured, route) for route in routes)]
    allowed = _ALIKE * options[-1][0].cost(options[-1][1])
    if len(options) > 1 and measured.workers > 1:
        rest = max(1.0, measured.effective_workers - 1)
        others = Estimates(dataclasses.replace(measured, workers=measured.workers - 1, effective_workers=rest), typical)
        without = others.cost(_best(settings, others))
        allowed = max(allowed, without - _WORTH_SERVING * (without - allowed))
    estimates, choice = next((each, choice) for each, choice in options if each.cost(choice) <= allowed)
    if choice.mode == "sync" and estimates.route != slowest:  # lockstep would wait for the slowest all the same
        choice = min(estimates.local_choices(settings), key=estimates.cost)
    return estimates, choice


def _may_stay(kept: Choice, best: Choice, settings: Settings, estimates: Estimates, standing: Standing) -> bool:
    measured, is_for_several = estimates.measured, kept.waits or kept.overlaps
    if kept.steps > max(best.steps, 1.5 * estimates.most_steps) or (is_for_several and measured.workers == 1):
        return False
    if kept.mode == "local" and estimates.must_wait and not kept.waits:
        return False
    if kept.mode == "sync" and not (_allows_lockstep(settings, measured) and estimates.route == measured.slowest):
        return False
    margin = _BETTER[standing] * (_FOR_ANOTHER_MODE if kept.mode != best.mode and standing != "guessed" else 1)
    return estimates.cost(kept) <= margin * estimates.cost(best)


def _warning(choice: Choice, estimates: Estimates) -> str | None:
    route, room = estimates.route, _GOOD.steps * estimates.step
    up, down = estimates.link_seconds(_GOOD)
    is_forced = estimates.measured.workers > 1 and route.round_trip + up + down > room
    if not is_forced or estimates.worth(choice) - 1 > _COSTLY * (estimates.worth(_GOOD) - 1):
        return None
    return wording.warning_for(choice.steps, choice.up, route, estimates.step, is_latency=route.round_trip > up + down)
