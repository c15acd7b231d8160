"""Choosing H and the codecs for local steps: the least time for each step, times the steps that quality then takes.

For the same bytes, short and sparse rounds beat long and dense ones. docs/performance.md has the measurements.
"""

from __future__ import annotations

import itertools
import math

from gradwire.algorithms.planning import costs
from gradwire.algorithms.planning.costs import Choice
from gradwire.algorithms.planning.measurements import Measurements, Route
from gradwire.compression.registry import parse_codec
from gradwire.core.settings.declared import Settings

_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_DENSITIES = (0.1, 0.05, 0.02, 0.014, 0.01, 0.007, 0.005, 0.0035, 0.002, 0.001)  # of pushes
_LEAST_ROUNDS = 32
_LONGEST_LONE_SECONDS = 30.0  # a round's work is what a killed worker loses
_BUSY_SHARE = 0.8  # of a round, for the link or the server; the rest is slack for jitter
_ASSUMED_STEP_SECONDS = 0.02
_ASSUMED_SECONDS_PER_WEIGHT = 2e-9

# Extra steps to reach the loss of dense training, as a share, with four workers.
_PER_LOCAL_STEP = 0.05
_FOR_HOLDING_BACK = 0.012  # times the root of H / density, the steps between two sendings of a weight
_WHEN_ALONE = 0.005  # of all that: a lone worker loses no quality, but the server's copy lags


class Estimates:
    def __init__(self, measured: Measurements, route: Route) -> None:
        self._measured, self._model, self.route = measured, measured.model, route
        assumed = max(_ASSUMED_STEP_SECONDS, _ASSUMED_SECONDS_PER_WEIGHT * measured.model.size)
        self.step = measured.step_seconds or assumed
        self._times: dict[tuple[str, str], tuple[float, float]] = {}

    @property
    def most_steps(self) -> float:
        most = max(1.0, self._measured.run_steps / _LEAST_ROUNDS)
        return most if self._measured.workers > 1 else min(most, max(1.0, _LONGEST_LONE_SECONDS / self.step))

    def best(self, settings: Settings) -> Choice:
        lengths = [settings.local_steps] if settings.local_steps else [h for h in _STEPS if h <= self.most_steps]
        pairs = _codec_pairs(settings, self._measured.workers)
        return min((Choice(steps, *pair) for steps, pair in itertools.product(lengths, pairs)), key=self.cost)

    def cost(self, choice: Choice) -> float:
        """The time to dense quality, where 1 is that of dense training on a link that costs nothing."""
        if (choice.up, choice.down) not in self._times:
            own = self.worker_seconds(choice) + self._measured.server_share * self.server_seconds(choice)
            hidden = self._hidden_seconds(choice)
            if self._model.fragments > 1:  # its codecs may run beside the steps, so only the steps hide the link
                hidden = max(hidden, own + self.route.round_trip + sum(self.link_seconds(choice)))
            self._times[choice.up, choice.down] = (own, hidden)
        own, hidden = self._times[choice.up, choice.down]
        computing = choice.steps * self.step
        return max(computing + own, hidden) / computing * (1 + self.extra_steps(choice))

    def extra_steps(self, choice: Choice) -> float:
        """What is at stake is the work of the other workers."""
        density = min(parse_codec(choice.up).density, parse_codec(choice.down).density)
        others, extra = self._measured.workers - 1, _PER_LOCAL_STEP * (choice.steps - 1)
        if not others:
            return _WHEN_ALONE * (extra + (density < 1) * (2 + 0.01 / density))
        return others / 3 * (extra + (density < 1) * _FOR_HOLDING_BACK * math.sqrt(choice.steps / density))

    def link_seconds(self, codecs: costs.Codecs) -> tuple[float, float]:
        """Up and down."""
        up, down = (costs.payload_bytes(self._model, spec) for spec in (codecs.up, codecs.down))
        return up / self.route.up_rate, down / self.route.down_rate

    def worker_seconds(self, codecs: costs.Codecs) -> float:
        coding = self._measured.worker_slowness * costs.worker_seconds(self._model, codecs, self._measured.workers)
        return coding + self._sending_seconds(codecs)

    def server_seconds(self, codecs: costs.Codecs) -> float:
        workers = self._measured.workers
        coding = self._measured.server_slowness * costs.server_seconds(self._model, codecs, workers)
        return coding + workers * self._sending_seconds(codecs)

    def _hidden_seconds(self, codecs: costs.Codecs) -> float:
        """What the steps of a round must cover: the wait for each fragment's update, and the busiest stage."""
        (up, down), server = self.link_seconds(codecs), self.server_seconds(codecs)
        wait = self.route.round_trip + (up + server + down) / self._model.fragments
        return max(wait, max(up, server, down / self.route.spare) / _BUSY_SHARE)

    def _sending_seconds(self, codecs: costs.Codecs) -> float:
        sent = costs.payload_bytes(self._model, codecs.up) + costs.payload_bytes(self._model, codecs.down)
        return costs.SENDING_SECONDS * sent + costs.ROUND_SECONDS * self._model.fragments


def _codec_pairs(settings: Settings, workers: int) -> list[tuple[str, str]]:
    """An update carries what several workers sent, so it is twice as dense as a push. More than that costs quality."""
    ratio = 2 if workers > 1 else 1
    pairs = [("int8", "int8"), *((f"topk:{share!r}", f"topk:{ratio * share!r}") for share in _DENSITIES)]
    up, down = (parse_codec(spec) if spec else None for spec in (settings.up, settings.down))
    if up and not down and up.density < 1:  # a thinner update is the only choice left
        shares = (min(1.0, ratio * up.density), up.density)
        return [(up.spec, f"topk:{share!r}") for share in shares]
    return list(dict.fromkeys((up.spec if up else u, down.spec if down else d) for u, d in pairs))
