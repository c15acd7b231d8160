"""Finds plateaus and the trend of the loss, and writes `run.trend`."""

from collections.abc import Iterator

from gradwire.core import events
from gradwire.core.records import Finding, Points
from gradwire.server.stats.curves import recent_fall
from gradwire.server.stats.health import Evidence

_MIN_STRETCH = 8
_CLEAR = 3.0  # standard errors; more than the usual two, since the question is asked again and again
_SLIGHT_RISE = 0.02  # of the loss; a healthy run wanders by as much
_STALE_VALIDATIONS = 5
_WINDOWS_BEFORE_PLATEAU = 8


def check(event: events.Event, seen: Evidence) -> Iterator[Finding]:
    run, health = seen.run, seen.health
    if isinstance(event, events.Validated):
        health.note_validation(run.validation is run.best_validation, event.worker or "")
        if health.stale_validations >= (seen.patience or _STALE_VALIDATIONS):
            text = f"A plateau: the last {health.stale_validations} validations did not beat the best."
            yield Finding("plateau", text if seen.patience else f"{text} --early-stop would end the run.")
    elif isinstance(event, events.Assessed):
        was_rising, run.trend = run.trend and run.trend.kind == "rising", loss_trend(seen.losses)
        if run.trend and run.trend.kind == "rising" and run.steps >= seen.window and not was_rising:
            yield run.trend
        is_long = run.steps >= _WINDOWS_BEFORE_PLATEAU * seen.window
        was_level, health.is_level = health.is_level, is_long and has_levelled_off(seen.losses)
        if health.is_level and not was_level and run.validation is None:
            yield Finding("plateau", "A plateau: the loss has not fallen over the run's last two thirds.")


def loss_trend(points: Points) -> Finding | None:
    if (stretch := len(points) // 3) < _MIN_STRETCH:
        return None
    fall, error = recent_fall(points, stretch)
    is_slight_rise = 0 < -fall < _SLIGHT_RISE * abs(points[-stretch][1])
    if abs(fall) <= _CLEAR * error or is_slight_rise:
        since_start, its_error = recent_fall([*points[:stretch], *points[-stretch:]], stretch)
        has_fallen = since_start > _CLEAR * its_error
        if has_fallen and fall > error / 2:
            return Finding(
                "falling", f"The loss is falling, by {since_start:.3g} from the run's first third to its last."
            )
        if has_fallen:
            return Finding(
                "levelled", f"The loss has fallen by {since_start:.3g}, and any recent change is within its noise."
            )
        return Finding("flat", "The loss is flat: its change is within its noise.")
    kind = "falling" if fall > 0 else "rising"
    return Finding(kind, f"The loss is {kind}, by {abs(fall):.3g} from the run's middle third to its last.")


def has_levelled_off(points: Points) -> bool:
    """Stricter than a flat trend: not even a hint of a fall, and no rise."""
    if (stretch := len(points) // 3) < _MIN_STRETCH:
        return False
    fall, error = recent_fall(points, stretch)
    return -_CLEAR * error <= fall <= error / 2
