"""Noticing that the training loss has turned upwards."""

from __future__ import annotations

import math
from dataclasses import dataclass

_STEPS_REMEMBERED = 20  # of one worker
_LEAST_STEPS = 4
_LEAST_BATCHES = 8  # of the run, that an alarm rests on
_MOST_DEVIATIONS = 3.0  # so that one hard batch is no alarm
_ALARM_DEVIATIONS = 1.5  # noise alone gives about 0.25
_STEPS_TO_COME_DOWN = 10  # after an alarm


@dataclass
class _Track:
    """Of one worker, since on private data each has a loss of its own."""

    last: float
    mean: float
    lowest: float = math.inf  # of the mean
    deviation: float = 0.0  # from one batch to the next, so that a trend hardly counts
    steps: int = 1


class LossWatch:
    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._excess = 0.0
        self._bars: dict[str, float] = {}  # under which each worker's loss lay before an alarm

    def is_unstable(self, worker: str, loss: float) -> bool:
        """Takes one batch's loss. After an alarm, the next comes if the losses rise anew or do not come down."""
        if (track := self._tracks.get(worker)) is None:
            self._tracks[worker] = _Track(loss, loss)
            return False
        if track.steps >= _LEAST_STEPS and track.deviation:
            track.lowest = min(track.lowest, track.mean)
            excess = max(-1.0, min(_MOST_DEVIATIONS, (loss - track.lowest) / track.deviation))
            self._excess += (excess - self._excess) / max(_LEAST_BATCHES, len(self._tracks))
        jump = abs(loss - track.last)
        if track.steps >= _LEAST_STEPS and track.deviation:
            jump = min(jump, _MOST_DEVIATIONS * track.deviation)
        track.deviation += (jump - track.deviation) / min(track.steps, _STEPS_REMEMBERED)
        track.steps, track.last = track.steps + 1, loss
        track.mean += (loss - track.mean) / min(track.steps, _STEPS_REMEMBERED)
        if track.steps == _STEPS_TO_COME_DOWN and track.mean <= self._bars.get(worker, math.inf):
            self._bars.pop(worker, None)
        stays_up = track.steps >= _STEPS_TO_COME_DOWN and worker in self._bars
        if self._excess < _ALARM_DEVIATIONS and not stays_up:
            return False
        bars = {name: each.lowest + _MOST_DEVIATIONS * each.deviation for name, each in self._tracks.items()}
        self._tracks, self._excess, self._bars = {}, 0.0, bars | self._bars
        return True

    def accept_level(self) -> None:
        """The losses need not come down, since the cause is not in the steps."""
        self._bars = {}

    def forget(self, worker: str) -> None:
        self._tracks.pop(worker, None)
        self._bars.pop(worker, None)
