"""Computing one batch's gradient: precision, micro-batches and running out of memory."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradwire.core import clock
from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.job.dividing import COUPLED, AmbiguousBatchError, couples_samples, slice_batch
from gradwire.core.job.loss import Score, checked_weight, prepare, score
from gradwire.core.job.seeding import seed_everything
from gradwire.core.model.modes import enter_training_mode
from gradwire.core.model.weights import Weights
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors import transfer
from gradwire.core.tensors.heap import keep_freed_memory
from gradwire.core.tensors.norms import total_norm, unread_norm
from gradwire.core.tensors.tree import map_tensors

log = logging.getLogger(__name__)

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_LIMIT = 2**62
_FIRST_LOSS_SCALE = 2.0**14
_STEPS_TO_DOUBLE_SCALE = 1000


@dataclass
class Result:
    loss: float
    weight: float
    metrics: dict[str, float]
    gradients: list[Tensor | None]  # of the mean loss, one for each trained tensor
    norm: float
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0


@dataclass
class Unread:
    """A batch that is queued on the device."""

    gradients: list[Tensor | None]
    norm: Tensor  # not finite if the batch must not count
    read: Callable[[], Result]  # waits for the device, and raises as `compute` does; the result has no gradients


class Engine(Protocol):
    def compute(self, batch: Any, samples: int, seed: int) -> Result:
        """The gradient at the model's present weights. It is finite, or this raises."""


class TorchEngine:
    def __init__(self, job: Job, weights: Weights, device: torch.device, settings: Settings) -> None:
        model, parameters = weights.layout.model, weights.parameters
        self._job, self._device = job, device
        self._layout, self._model, self._parameters = weights.layout, model, parameters
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        self._autocast = _AUTOCAST.get(settings.precision)
        self._micro_batch = settings.micro_batch or _NO_LIMIT
        self._is_coupled: bool | None = None
        self._is_scaled = self._autocast == torch.float16 or any(p.dtype == torch.float16 for p in parameters)
        self._loss_scale = _FIRST_LOSS_SCALE if self._is_scaled else 1.0  # small gradients vanish in fp16
        self._steps_at_scale = 0
        enter_training_mode(model)
        keep_freed_memory()
        model.zero_grad()
        if self._micro_batch < (job.batch_size or _NO_LIMIT):
            self._warn_of_batch_norm()

    def compute(self, batch: Any, samples: int, seed: int) -> Result:
        """An overflow in fp16 or a lack of memory costs a second try, never the batch."""
        while True:
            try:
                parts = self._parts(batch, samples)
                seed_everything(seed, self._device)
                result = self._attempt(parts)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error) or min(self._micro_batch, samples) == 1:
                    raise
                self._micro_batch = math.ceil(min(self._micro_batch, samples) / 2)
                log.warning("out of memory: computing %d samples at once from now on", self._micro_batch)
                self._warn_of_batch_norm()
                continue
            finally:
                for parameter in self._parameters:
                    parameter.grad = None
            if not math.isfinite(result.loss):
                raise FloatingPointError(f"the loss is {result.loss}")
            if math.isfinite(result.norm):
                self._steps_at_scale += 1
                if self._is_scaled and self._steps_at_scale % _STEPS_TO_DOUBLE_SCALE == 0:
                    self._loss_scale *= 2
                return result
            if self._loss_scale <= 1:
                self._loss_scale = _FIRST_LOSS_SCALE if self._is_scaled else 1.0
                raise FloatingPointError("the gradient is not finite")
            self._loss_scale, self._steps_at_scale = self._loss_scale / 2, 0

    def start(self, batch: Any, samples: int, seed: int) -> Unread | None:
        """Queue a batch and wait for nothing. None where it takes `compute`, which can try again."""
        if not transfer.runs_ahead(self._device) or self._is_scaled or self._micro_batch < samples:
            return None
        seed_everything(seed, self._device)
        try:
            began = transfer.Moment(self._device)
            scored = self._forward(batch, samples)
            halfway = transfer.Moment(self._device)
            scored.loss.backward()
            gradients = [_scaled(parameter.grad, 1) for parameter in self._parameters]
            norm = unread_norm([gradient for gradient in gradients if gradient is not None])
        except (RuntimeError, MemoryError):  # `compute` tells a lack of memory or of a gradient from a fault
            return None
        finally:
            for parameter in self._parameters:
                parameter.grad = None
        if scored.loss.device != norm.device:
            return None
        ended, names = transfer.Moment(self._device), list(scored.metrics)
        read_numbers = transfer.read_numbers([scored.loss, scored.weight, norm, *scored.metrics.values()])

        def read() -> Result:
            loss, weight, size, *metrics = read_numbers()
            if not checked_weight(weight):
                return Result(0.0, 0.0, {}, [], 0.0)
            if not math.isfinite(loss) or not math.isfinite(size):
                raise FloatingPointError("the gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}")
            seconds = began.seconds_until(halfway), halfway.seconds_until(ended)
            return Result(loss, weight, dict(zip(names, metrics, strict=True)), [], size, *seconds)

        counts = scored.loss.isfinite() & (scored.weight > 0)
        return Unread(gradients, torch.where(counts.reshape(()), norm, math.nan), read)

    def couples_samples(self, batch: Any, samples: int) -> bool:
        """Whether the loss looks across the batch, which therefore cannot be computed in parts."""
        if self._is_coupled is None:
            self._is_coupled = couples_samples(self._job, self._layout, self._device, batch, samples, self._micro_batch)
        return self._is_coupled

    def _parts(self, batch: Any, samples: int) -> list[tuple[Any, int]]:
        """Even ones, since BatchNorm cannot take a last part of a single sample."""
        count = math.ceil(samples / self._micro_batch)
        spans = list(itertools.pairwise(samples * index // count for index in range(count + 1)))
        try:
            if count > 1 and self.couples_samples(batch, samples):
                raise UsageError(
                    f"this worker computes {self._micro_batch} of a batch's {samples} samples at once, but {COUPLED}"
                )
            by_job = self._job.collate is not None
            return [(batch if count == 1 else slice_batch(batch, samples, a, b, by_job), b - a) for a, b in spans]
        except AmbiguousBatchError:
            return [(batch, samples)]

    def _forward(self, batch: Any, samples: int) -> Score:
        batch = map_tensors(batch, torch.clone)  # the job may change it in place, and a second try needs it intact
        prepared = prepare(self._job, batch, self._device, training=True)
        mixed = torch.autocast(self._device.type, self._autocast) if self._autocast else contextlib.nullcontext()
        with torch.enable_grad(), mixed:
            return score(self._job, self._model, prepared, samples)

    def _attempt(self, parts: list[tuple[Any, int]]) -> Result:
        loss = weight = forward_seconds = 0.0
        began = clock.now()
        metrics: dict[str, float] = defaultdict(float)
        unit = None  # the first part's weight, so that an undivided batch needs no scaling at all
        for part, samples in parts:
            forward_seconds -= clock.now()
            scored = self._forward(part, samples)
            part_loss, part_weight, part_metrics = scored.read()  # it waits for the device, so the times are true
            forward_seconds += clock.now()
            if not part_weight:
                continue
            unit = unit or part_weight
            scored.loss.backward(torch.full_like(scored.loss, self._loss_scale * part_weight / unit))
            weight += part_weight
            loss += part_loss * part_weight
            for name, value in part_metrics.items():
                metrics[name] += value * part_weight
        if unit is None:
            return Result(0.0, 0.0, {}, [None] * len(self._parameters), 0.0)
        gradients = [_scaled(parameter.grad, unit / weight / self._loss_scale) for parameter in self._parameters]
        norm = total_norm([gradient for gradient in gradients if gradient is not None])
        means = {name: total / weight for name, total in metrics.items()}
        backward_seconds = clock.now() - began - forward_seconds
        return Result(loss / weight, weight, means, gradients, norm, forward_seconds, backward_seconds)

    def _warn_of_batch_norm(self) -> None:
        if self.has_batch_norm:
            log.warning("BatchNorm now sees %d samples at once, which changes the result", self._micro_batch)


def _scaled(gradient: Tensor | None, factor: float) -> Tensor | None:
    if gradient is None:
        return None
    return gradient.float() if factor == 1 else gradient.float() * factor


def _is_out_of_memory(error: Exception) -> bool:
    wordings = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or any(
        w in str(error).lower() for w in wordings
    )
