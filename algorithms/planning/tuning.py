"""How long a choice takes to reach one machine's quality: its time for a step, over what such a step is worth."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from gradwire.algorithms.algorithm import Choice
from gradwire.algorithms.measurements import Measurements, Route
from gradwire.algorithms.planning import costs, quality
from gradwire.compression.registry import parse_codec
from gradwire.core.settings.declared import Settings

_STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_DENSITIES = (0.1, 0.05, 0.03, 0.02, 0.014, 0.01, 0.007, 0.005, 0.0035, 0.002, 0.001)  # of pushes
_MOST_EVEN_DENSITY = 0.02  # up to which a push may be as dense as an update
_LEAST_ROUNDS = 32
_MOST_OVERLAPPING_STEPS = 4
_LONGEST_LONE_SECONDS = 30.0  # a round's work is what a killed worker loses
_BUSY_SHARE = 0.8  # of a round, for the link or the server; the rest is slack for jitter
_ASSUMED_STEP_SECONDS = 0.02
_ASSUMED_SECONDS_PER_WEIGHT = 2e-9
_WHEN_ALONE = 2.5e-4  # for each step of a round: a lone worker loses no quality, but the server's copy lags


class Estimates:
    def __init__(self, measured: Measurements, route: Route) -> None:
        self.measured, self._model, self.route = measured, measured.model, route
        assumed = max(_ASSUMED_STEP_SECONDS, _ASSUMED_SECONDS_PER_WEIGHT * measured.model.size)
        self.step = measured.step_seconds or assumed
        self._times: dict[tuple[str, str], tuple[float, float, float]] = {}

    @property
    def most_steps(self) -> float:
        most = max(1.0, self.measured.run_steps / _LEAST_ROUNDS)
        return most if self.measured.workers > 1 else min(most, max(1.0, _LONGEST_LONE_SECONDS / self.step))

    @property
    def must_wait(self) -> bool:
        """With late updates, workers swing against each other at a rate that one machine can still bear."""
        return self.measured.is_fragile and self._may_wait

    @property
    def _may_wait(self) -> bool:
        """Or overlap its pushes. Fragments overlap by themselves, and one worker has nobody to wait for."""
        return self.measured.workers > 1 and self._model.fragments == 1

    def local_choices(self, settings: Settings) -> Iterator[Choice]:
        lengths = [settings.local_steps] if settings.local_steps else [h for h in _STEPS if h <= self.most_steps]
        for steps, pair in itertools.product(lengths, _codec_pairs(settings, self.measured.workers)):
            if not self.must_wait:
                yield Choice("local", *pair, steps)
            if self.must_wait or (self._may_wait and steps == 1):
                yield Choice("local", *pair, steps, waits=True)
            if self._may_wait and steps <= _MOST_OVERLAPPING_STEPS and not self.must_wait:
                yield Choice("local", *pair, steps, overlaps=True)

    def cost(self, choice: Choice) -> float:
        """The time to one machine's quality, where 1 is that of the fastest worker alone."""
        cost = self.step_seconds(choice) / self.step / self.worth(choice)
        if self.measured.workers > 1:
            return cost
        density = min(parse_codec(choice.up).density, parse_codec(choice.down).density)
        return cost * (1 + _WHEN_ALONE * (choice.steps - 1 + (density < 1) * (40 + 0.2 / density)))

    def worth(self, choice: Choice) -> float:
        """Of a step of the fastest worker, and of what the others do meanwhile."""
        late = 0 if choice.waits or choice.mode == "sync" else math.ceil(self._late_seconds(choice) / self.step)
        return quality.worth(choice, self.measured, min(late, choice.steps * (1 + choice.overlaps)))

    def step_seconds(self, choice: Choice) -> float:
        """Of the fastest worker, with its share of a round's work and waiting."""
        own, wait, busiest = self._seconds(choice)
        computing, measured = choice.steps * (self.measured.computing_seconds or self.step), self.measured
        busiest = max(busiest, self.link_seconds(choice)[1] / _BUSY_SHARE + choice.steps * self.route.data_seconds)
        if choice.mode == "sync" or (choice.waits and measured.workers > 1):
            return max(computing + measured.straggling + self.worker_seconds(choice) + wait, busiest) / choice.steps
        if self._model.fragments > 1:  # its codecs may run beside the steps, so only the steps hide the link
            busiest = max(busiest, own + self.route.round_trip + sum(self.link_seconds(choice)))
        return max(computing + own, self._late_seconds(choice) / (1 + choice.overlaps), busiest) / choice.steps

    def likely_step_seconds(self, choice: Choice) -> float:
        """Where the link holds a plan up, rounds stretch: a worker waits only after twice its steps."""
        planned = self.step_seconds(choice)
        if choice.mode != "local" or choice.waits:
            return planned
        unhindered = (self.measured.computing_seconds or self.step) + self._seconds(choice)[0] / choice.steps
        return min(planned, max(unhindered, self.step_seconds(choice._replace(steps=2 * choice.steps))))

    def _late_seconds(self, choice: Choice) -> float:
        """An update that just misses the end of a step is a whole step later, so this allows for jitter."""
        return self._seconds(choice)[1] / _BUSY_SHARE + self.worker_seconds(choice)

    def link_seconds(self, codecs: costs.Codecs) -> tuple[float, float]:
        """Up and down."""
        sizes = (costs.payload_bytes(self._model, spec) + costs.STEP_BYTES for spec in (codecs.up, codecs.down))
        up, down = sizes
        return up / self.route.up_rate, down / self.route.down_rate

    def worker_seconds(self, codecs: costs.Codecs) -> float:
        coding = self.measured.worker_slowness * costs.worker_seconds(self._model, codecs, self.measured.workers)
        return coding + self._sending_seconds(codecs)

    def server_seconds(self, codecs: costs.Codecs) -> float:
        workers = self.measured.workers
        coding = self.measured.server_slowness * costs.server_seconds(self._model, codecs, workers)
        return coding + workers * self._sending_seconds(codecs)

    def _seconds(self, codecs: costs.Codecs) -> tuple[float, float, float]:
        """Of a round: what it takes from a worker, the wait for an update, and the busier of uplink and server."""
        if (key := (codecs.up, codecs.down)) not in self._times:
            (up, down), server = self.link_seconds(codecs), self.server_seconds(codecs)
            own = self.worker_seconds(codecs) + self.measured.server_share * server
            wait = self.route.round_trip + (up + server + down) / self._model.fragments
            self._times[key] = own, wait, max(up, server) / _BUSY_SHARE
        return self._times[key]

    def _sending_seconds(self, codecs: costs.Codecs) -> float:
        return costs.sending_seconds(self._model, codecs.up) + costs.sending_seconds(self._model, codecs.down)


def _codec_pairs(settings: Settings, workers: int) -> list[tuple[str, str]]:
    """An update carries what several workers sent, so it is twice as dense as a push, where the link has room."""
    ratio = 2 if workers > 1 else 1
    pairs = [("int8", "int8"), *((f"topk:{share!r}", f"topk:{ratio * share!r}") for share in _DENSITIES)]
    pairs += [(f"topk:{share!r}",) * 2 for share in _DENSITIES if share <= _MOST_EVEN_DENSITY]
    up, down = (parse_codec(spec) if spec else None for spec in (settings.up, settings.down))
    if up and not down and up.density < 1:  # a thinner update is the only choice left
        shares = (min(1.0, ratio * up.density), up.density)
        return [(up.spec, f"topk:{share!r}") for share in shares]
    return list(dict.fromkeys((up.spec if up else u, down.spec if down else d) for u, d in pairs))
