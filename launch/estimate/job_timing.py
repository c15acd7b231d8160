"""Timing a few steps of a job."""

from __future__ import annotations

import itertools
import math
from statistics import fmean

from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core.job.building import build_model
from gradwire.core.job.datasets import Data
from gradwire.core.job.seeding import load_seed
from gradwire.core.job.source import JobSource
from gradwire.core.job.user_code import user_code
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.rates import scaled_rates
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import pick_device
from gradwire.core.tensors.transfer import on_gpu
from gradwire.launch.estimate.timing import StepTimer, Timed
from gradwire.launch.processes.threads import cpu_threads
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.server.job.loading import pack_batch
from gradwire.worker.job.engine import TorchEngine

_NEGLIGIBLE_RATE = 1e-3  # as in a warm-up, so that no step diverges
_BATCHES = 3  # that take turns; the server loads them, so that is no part of a worker's step


def time_job(source: JobSource, settings: Settings) -> Timed:
    job, device, seed = source.build(settings.args or {}), pick_device(settings.device), settings.seed
    with on_gpu(device), cpu_threads(settings.threads):
        model = move_model(build_model(job, seed), device)
        weights, data = Weights(Layout(model), device), Data(job, "train", seed)
        stepper, engine = Stepper(job, model, weights), TorchEngine(job, weights, device, settings)
        refs = Feeder(DataShape.of(job, data), seed, epochs=None).take()[0][:_BATCHES]
        batches = [
            each.content if each.indices is None else data.batch(each.indices.tolist(), load_seed(seed, 0, each.index))
            for each in refs
        ]
        timer, turns = StepTimer(), itertools.cycle(zip(batches, refs, strict=True))
        while True:
            batch, ref = next(turns)
            with user_code("a training step"):
                result = engine.compute(batch, ref.samples, seed)
                stepper.step(result.gradients, lambda each: scaled_rates(each, _NEGLIGIBLE_RATE), result.norm)
            if timer.lap():
                break
    epoch_steps = round(1 / refs[0].share) if refs[0].share else None
    epochs = settings.epochs or (math.inf if settings.steps or settings.max_time else 1.0)
    steps = min(settings.steps or math.inf, epochs * epoch_steps if epoch_steps else math.inf)
    is_cached = job.static and not job.collate and not data.is_stream and epoch_steps and steps < math.inf
    passes = max(1.0, steps / epoch_steps) if is_cached and epoch_steps else 1.0
    step_seconds, cpu_seconds = timer.seconds()
    return Timed(
        shapes=weights.layout.shapes,
        is_adaptive=stepper.is_adaptive,
        unscaled=unknown_among(stepper.optimizers),
        steps_locally=bool(stepper.hooks),
        step_seconds=step_seconds,
        cpu_seconds=cpu_seconds,
        steps=steps if steps < math.inf else None,
        epoch_steps=epoch_steps,
        validates=bool(job.val),
        batch_bytes=0.0 if settings.local_data else fmean(len(pack_batch(each)[0]) for each in batches) / passes,
    )
