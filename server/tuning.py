"""Choosing H and the codecs for local steps.

Quality suffers with the lag: how many steps pass before what one worker learns reaches the others. It is the wait
for the next push, plus the time on the link, plus what a sparse codec holds back for later rounds. Of the settings
that the link can hide behind computing, the one with the least lag is taken.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from gradwire.compression.codec import Shapes
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan
from gradwire.core.settings import Settings
from gradwire.core.text import format_duration, format_rate
from gradwire.server.measuring import Measurements, Path

_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_DENSITIES = {"none": math.inf, "int8": 1.0} | {f"topk:{share}": share for share in (0.2, 0.1, 0.05, 0.02, 0.01)}
_HELD_BACK = 0.03  # at this density, a codec doubles the wait for the next push
_LINK_SHARE = 0.75  # of a round; the rest is slack for jitter
_CODEC_SHARE = {True: 0.03, False: 0.08}  # of a worker's time; SGD suffers more from long rounds than Adam does
_LAG_FOR_A_SLOW_LINK = 32  # steps; past this, one slow link costs the others more than its worker adds
_WORTH_A_CHANGE = 0.75
_FIRST_STEPS = 4
_ASSUMED_STEP_SECONDS = 0.05


@dataclass(frozen=True)
class Choice:
    steps: int
    up: str
    down: str


def tune(settings: Settings, measured: Measurements, current: Plan | None) -> tuple[Choice, str]:
    ups, downs = ([parse_codec(spec).spec] if spec else list(_DENSITIES) for spec in (settings.up, settings.down))
    if settings.local_steps and settings.up and settings.down:
        return Choice(settings.local_steps, ups[0], downs[0]), "as set"
    if measured.slowest is None or measured.typical is None:
        first = Choice(settings.local_steps or _FIRST_STEPS, settings.up or "topk:0.05", settings.down or "topk:0.1")
        return first, "until the link is measured"
    for path in (measured.slowest, measured.typical):
        costs = _Costs(measured, path)
        best = costs.best([settings.local_steps] if settings.local_steps else costs.affordable_steps(), ups, downs)
        if costs.lag(best) <= _LAG_FOR_A_SLOW_LINK:
            break
    if current and measured.step_seconds:
        kept = Choice(current.local_steps, current.up, current.down)
        if costs.is_bearable(kept, bool(settings.local_steps)) and costs.lag(best) > _WORTH_A_CHANGE * costs.lag(kept):
            best = kept
    return best, costs.explain(best)


class _Costs:
    def __init__(self, measured: Measurements, path: Path) -> None:
        self._measured, self._path = measured, path
        self._step = measured.step_seconds or _ASSUMED_STEP_SECONDS
        self._least_steps = measured.codec_seconds / (_CODEC_SHARE[measured.is_adaptive] * self._step)

    def affordable_steps(self) -> list[int]:
        least = self._least_steps if self._measured.codec_seconds else _FIRST_STEPS
        return [steps for steps in _STEPS if steps >= least] or [_STEPS[-1]]

    def best(self, candidates: list[int], ups: list[str], downs: list[str]) -> Choice:
        best: Choice | None = None
        for steps in candidates:
            if best and steps / 2 > self.lag(best):
                break
            up = self._best_codec(ups, steps, self._path.up_rate)
            choice = Choice(steps, up, self._best_codec(downs, steps, self._path.down_rate))
            if self._delay(choice) <= _LINK_SHARE * steps and (best is None or self.lag(choice) < self.lag(best)):
                best = choice
        return best or Choice(candidates[-1], ups[-1], downs[-1])

    def lag(self, choice: Choice) -> float:
        return choice.steps / 2 * (1 + _held_back(choice.up) + _held_back(choice.down)) + self._delay(choice)

    def is_bearable(self, choice: Choice, steps_are_set: bool) -> bool:
        """Looser than what a new choice must meet, so that noise in the measurements changes nothing."""
        return self._delay(choice) <= choice.steps and (steps_are_set or choice.steps >= 0.7 * self._least_steps)

    def explain(self, choice: Choice) -> str:
        path, delay = self._path, self._delay(choice)
        step = f"a step takes {format_duration(self._step)}; " if self._measured.step_seconds else ""
        verdict = "hides behind" if delay <= choice.steps else "outlasts"
        return (
            f"{step}updates cross at {format_rate(path.up_rate)} up and {format_rate(path.down_rate)} down, "
            f"round trip {format_duration(path.round_trip)}; {format_duration(delay * self._step)} {verdict} the steps"
        )

    def _best_codec(self, specs: list[str], steps: int, rate: float) -> str:
        fitting = [spec for spec in specs if self._sending(spec, rate) <= _LINK_SHARE / 2 * steps] or specs[-1:]
        return min(fitting, key=lambda spec: steps / 2 * _held_back(spec) + self._sending(spec, rate))

    def _sending(self, spec: str, rate: float) -> float:
        return _payload_bytes(spec, self._measured.shapes) / rate / self._step

    def _delay(self, choice: Choice) -> float:
        """In steps, from a push to its update."""
        path = self._path
        fixed = (path.round_trip + self._measured.codec_seconds) / self._step
        return fixed + self._sending(choice.up, path.up_rate) + self._sending(choice.down, path.down_rate)


def _held_back(spec: str) -> float:
    return _HELD_BACK / _DENSITIES.get(spec, 1.0)  # a codec of the user's is no choice, so its figure does not matter


@functools.lru_cache(maxsize=64)
def _payload_bytes(spec: str, shapes: Shapes) -> float:
    return parse_codec(spec).bytes_per_weight(shapes) * sum(map(math.prod, shapes))
