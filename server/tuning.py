"""Choosing H and the codecs for local steps.

Quality suffers with the lag: how many steps pass before what one worker learns reaches the others. It is the wait
for the next push, plus the time on the link, plus what a sparse codec holds back for later rounds. Of the settings
that the link can hide behind computing, the one with the least lag is taken.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from gradwire.compression.codec import Shapes, total_size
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
_WORTH_A_CHANGE = 0.7
_CPU_SECONDS_PER_BYTE = 5e-9  # to encrypt and send, which the worker's own timing of its codecs does not see
_FIRST_STEPS = 4
_LEAST_ROUNDS = 8  # saving the codecs' time is not worth a run in which the workers hardly meet
_ASSUMED_STEP_SECONDS = 0.05
_ASSUMED_SECONDS_PER_WEIGHT = 1e-8  # a CPU's pace: too slow a guess costs one round some time, too fast a one quality


class Choice(NamedTuple):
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
        best = costs.best(settings.local_steps, ups, downs)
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
        weights = total_size(measured.shapes)
        self._step = measured.step_seconds or max(_ASSUMED_STEP_SECONDS, _ASSUMED_SECONDS_PER_WEIGHT * weights)
        self._sizes: dict[str, float] = {}

    def best(self, set_steps: int | None, ups: list[str], downs: list[str]) -> Choice:
        # A worker takes back its whole push when the update comes, so a push denser than the update sets it back.
        pairs = list(itertools.product(ups, downs))
        pairs = [(up, down) for up, down in pairs if _DENSITIES.get(up, 0) <= _DENSITIES.get(down, math.inf)] or pairs
        best: Choice | None = None
        for up, down in pairs:
            least = max(self._delay(up, down) / _LINK_SHARE, 0 if set_steps else self._affordable_steps(up, down))
            steps = set_steps or _STEPS[min(bisect.bisect_left(_STEPS, least), len(_STEPS) - 1)]
            choice = Choice(steps, up, down)
            if steps >= least and (best is None or self.lag(choice) < self.lag(best)):
                best = choice
        return best or Choice(set_steps or _STEPS[-1], *pairs[-1])

    def lag(self, choice: Choice) -> float:
        steps, up, down = choice
        return steps / 2 * (1 + _held_back(up) + _held_back(down)) + self._delay(up, down)

    def is_bearable(self, choice: Choice, steps_are_set: bool) -> bool:
        """Looser than what a new choice must meet, so that noise in the measurements changes nothing."""
        steps, up, down = choice
        return self._delay(up, down) <= steps and (steps_are_set or steps >= 0.75 * self._affordable_steps(up, down))

    def explain(self, choice: Choice) -> str:
        path, delay = self._path, self._delay(choice.up, choice.down)
        step = f"a step takes {format_duration(self._step)}; " if self._measured.step_seconds else ""
        verdict = "hides behind" if delay <= choice.steps else "outlasts"
        return (
            f"{step}updates cross at {format_rate(path.up_rate)} up and {format_rate(path.down_rate)} down, "
            f"round trip {format_duration(path.round_trip)}; {format_duration(delay * self._step)} {verdict} the steps"
        )

    def _affordable_steps(self, up: str, down: str) -> float:
        allowed = _CODEC_SHARE[self._measured.is_adaptive] * self._step
        sending = _CPU_SECONDS_PER_BYTE * (self._bytes(up) + self._bytes(down)) / allowed
        longest = max(_FIRST_STEPS, self._measured.run_steps / _LEAST_ROUNDS)
        steps = max(sending, min(longest, sending + self._measured.codec_seconds / allowed))
        return steps if self._measured.codec_seconds else max(steps, _FIRST_STEPS)

    def _delay(self, up: str, down: str) -> float:
        """In steps, from a push to its update."""
        path = self._path
        sending = self._bytes(up) / path.up_rate + self._bytes(down) / path.down_rate
        return (path.round_trip + self._measured.codec_seconds + sending) / self._step

    def _bytes(self, spec: str) -> float:
        if spec not in self._sizes:
            self._sizes[spec] = _payload_bytes(spec, self._measured.shapes)
        return self._sizes[spec]


def _held_back(spec: str) -> float:
    return _HELD_BACK / _DENSITIES.get(spec, 1.0)  # a codec of the user's is no choice, so its figure does not matter


@functools.lru_cache(maxsize=64)
def _payload_bytes(spec: str, shapes: Shapes) -> float:
    return parse_codec(spec).bytes_per_weight(shapes) * total_size(shapes)
