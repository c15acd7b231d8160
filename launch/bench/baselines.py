"""What gradwire is compared with: one machine, and DDP with and without PowerSGD under gradwire's scaling rule.

Their arithmetic runs in one process, since no link changes it. Their time is worked out, and favours them: every host
has a link of the full rate to itself, and compressing takes no time.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.algorithms.modes.lockstep import Lockstep
from gradwire.algorithms.scaling.gain import Gain
from gradwire.algorithms.scaling.noise import NoiseMeter
from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.compression.delta import DenseDelta
from gradwire.core import clock
from gradwire.core.errors import UsageError
from gradwire.core.job.building import build_model
from gradwire.core.job.datasets import Data
from gradwire.core.job.definition import Job
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.seeding import derive_seed, load_seed
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.plan import Plan
from gradwire.core.settings.declared import Settings
from gradwire.core.settings.values import link_figures
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.server.guard.directions import sketch_of
from gradwire.server.job.model_copy import ModelCopy
from gradwire.server.job.validation import Validator
from gradwire.server.model.global_model import ModelValues
from gradwire.worker.job.engine import Result, TorchEngine

POWER_SGD_RANK = 4
_BACKWARD_SHARE = 2 / 3  # of a step; DDP's all-reduce runs beside it
_DENSE = Plan(mode="sync", payload="gradient", closing="batches", up="none", down="none")


@dataclass(frozen=True)
class Trained:
    loss: float
    seconds: float  # of this process
    bytes_a_step: int  # that each rank hands to the all-reduce


class _PowerSgd:
    """Of one matrix. It is linear, so the ranks' mean gradient and mean error stand for them all."""

    def __init__(self, matrix: Tensor) -> None:
        start = torch.randn(matrix.shape[1], POWER_SGD_RANK, generator=torch.Generator().manual_seed(0))
        self._right, self._error = start.to(matrix), torch.zeros_like(matrix)

    def approximate(self, matrix: Tensor) -> Tensor:
        self._error += matrix
        left = torch.linalg.qr(self._error @ self._right).Q
        self._right = self._error.T @ left
        sent: Tensor = left @ self._right.T
        self._error -= sent
        return sent


def train_plainly(job: Job, steps: int, ranks: int, is_low_rank: bool, seed: int, device: torch.device) -> Trained:
    """On the first `steps` batches that a run with this seed has."""
    if job.val is None:
        raise UsageError("the benchmark judges quality on held-out data, and the job has no val=")
    model = move_model(build_model(job, seed), device)
    layout = Layout(model)
    weights = Weights(layout, device)
    stepper, scaler, gain, noise = Stepper(job, model, weights), Scaler(), Gain(), NoiseMeter()
    gain.note_workers(ranks)
    matrices = {index: piece.flatten(1) for index, piece in enumerate(weights.pieces) if is_low_rank and piece.ndim > 1}
    low_rank = {i: _PowerSgd(each) for i, each in matrices.items() if 2 * _low_rank_size(each) < each.numel()}
    results, began = _results(job, weights, seed), clock.now()
    for done in range(0, steps - ranks + 1, ranks):
        computed = list(itertools.islice(results, ranks))
        gradients = computed[0].gradients
        if ranks > 1:
            for rank, result in enumerate(computed):
                gain.note_batch(str(rank), result.loss)
            flat = [_flat(result, weights.pieces) for result in computed]
            sketches = [sketch_of(DenseDelta(layout.size, lambda each=each: [each], [each])) for each in flat[:4]]  # type: ignore[misc]
            if measured := noise.note_round(sketches):
                gain.note_noise(measured)
            gradients = list(layout.split(torch.stack(flat).mean(0)))
        for index, compressor in low_rank.items():
            if (gradient := gradients[index]) is not None:
                gradient.copy_(compressor.approximate(gradient.flatten(1)).view_as(gradient))
        factor = rate_factor(job.schedule, job.warmup, done / steps, (done + ranks) / steps)
        stepper.schedulers.advance_to(done)
        scale = Lockstep().scale(_DENSE, gain.value, gain.averaged, stepper.is_adaptive) if ranks > 1 else None
        stepper.step(gradients, scaler.adaptation(scale, factor))
    seconds = clock.now() - began
    saved = sum(matrices[index].numel() - _low_rank_size(matrices[index]) for index in low_rank)
    return Trained(held_out_loss(job, weights, seed), seconds, 4 * (layout.size - saved))


def all_reduce_step_seconds(step_seconds: float, size: int, ranks: int, link: str, is_low_rank: bool) -> float:
    """By a ring. PowerSGD takes two turns of it, after the backward pass."""
    down_rate, up_rate, round_trip = link_figures(link)
    carrying = 2 * (ranks - 1) / ranks * size / min(down_rate, up_rate)
    latency = (ranks - 1) * round_trip
    if is_low_rank:
        return step_seconds + carrying + 2 * latency
    return step_seconds + max(0.0, carrying + latency - _BACKWARD_SHARE * step_seconds)


def _results(job: Job, weights: Weights, seed: int) -> Iterator[Result]:
    data, engine = Data(job, "train", seed), TorchEngine(job, weights, weights.device, Settings())
    feeder = Feeder(DataShape.of(job, data), seed, epochs=None)
    for ref in itertools.chain.from_iterable(feeder.take()[0] for _ in itertools.count()):
        place = (ref.epoch, ref.index)
        batch = ref.content if ref.indices is None else data.batch(ref.indices.tolist(), load_seed(seed, *place))
        yield engine.compute(batch, ref.samples, derive_seed(seed, "compute", *place))


def _flat(result: Result, pieces: Sequence[Tensor]) -> Tensor:
    pairs = zip(result.gradients, pieces, strict=True)
    return torch.cat([(torch.zeros_like(piece) if own is None else own.to_dense()).flatten() for own, piece in pairs])


def _low_rank_size(matrix: Tensor) -> int:
    return POWER_SGD_RANK * sum(matrix.shape)


def held_out_loss(job: Job, weights: Weights, seed: int) -> float:
    layout = weights.layout
    validator = Validator(job, Data(job, "val", seed), ModelCopy(job, seed, layout, weights.device), None)
    scored = validator.run(ModelValues(weights.read(), layout.tensors(layout.buffers), {}, {}), 0, 0, threading.Event())
    assert scored
    return scored.loss
