"""The run's gain: how many of one machine's steps a step of all workers stands for. Ideally, one for each worker."""

from __future__ import annotations

import math
from typing import Literal

from gradwire.algorithms.scaling.instability import LossWatch
from gradwire.algorithms.scaling.noise import Noise, averaging, useful_gain

Limit = Literal["workers", "noise", "instability"]

_RAMP_STEPS = 12  # to the full gain, from 1; the first gradients are large, and many recipes have no warm-up
# Scripts on private data are judged by how their early losses go. A high gain lets a faulty one spoil that evidence.
_WARY_RAMP_STEPS = 128
_RECOVERY_STEPS = 40  # in which a ceiling doubles; twice as many after each further alarm
_LEAST_CHANGE = 1.1  # that workers are told of


class Gain:
    def __init__(self) -> None:
        self.value = 1.0
        self.noise = Noise()
        self.alarms = 0
        self.is_fragile = False  # the loss rose with next to no gain left, so late updates may be the cause
        self._workers = self._level = 1.0
        self._ceiling = math.inf
        self._losses = LossWatch()

    @property
    def averaged(self) -> float:
        return averaging(self._workers, self.noise.agreed)

    @property
    def limit(self) -> Limit:
        """What holds it down."""
        useful = useful_gain(self._workers, self.noise.swinging)
        if min(useful, self._ceiling) * _LEAST_CHANGE >= self._workers:
            return "workers"
        return "noise" if useful <= self._ceiling else "instability"

    def note_workers(self, workers: float) -> None:
        """The batches that all of them compute while the fastest computes one."""
        self._workers = max(1.0, workers)
        self._follow(0.0)

    def note_noise(self, noise: Noise) -> None:
        self.noise = noise
        self._follow(0.0)

    def note_batch(self, worker: str, loss: float | None, is_wary: bool = False) -> None:
        if loss is not None and self._losses.is_unstable(worker, loss):
            self.back_off()
        steps = 1 / self._workers
        self._ceiling *= 2 ** (steps / (_RECOVERY_STEPS * 2 ** max(0, min(self.alarms, 8) - 1)))
        self._follow(steps / (_WARY_RAMP_STEPS if is_wary else _RAMP_STEPS))

    def back_off(self) -> None:
        if self.is_fragile or self._workers == 1:
            self._losses.accept_level()
        self.is_fragile |= self.alarms > 0 and self._level < 2 and self._workers > 1
        if self._level > 1:
            self._ceiling, self.alarms = max(1.0, self._level / 2), self.alarms + 1
            self._follow(0.0)

    def forget(self, worker: str) -> None:
        self._losses.forget(worker)

    def _follow(self, ramp_share: float) -> None:
        """Down at once, and up slowly."""
        target = min(useful_gain(self._workers, self.noise.swinging), self._ceiling)
        self._level = min(target, self._level * self._workers**ramp_share)
        is_whole = self._level in (1.0, self._workers) and abs(self._level - self.value) > 0.02 * self._level
        if is_whole or not 1 / _LEAST_CHANGE < self._level / self.value < _LEAST_CHANGE:
            self.value = round(self._level, 2)
