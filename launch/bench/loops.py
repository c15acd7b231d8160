"""A job's model, data and recipe as the script that a user would write for one machine, with the one added line."""

from __future__ import annotations

import contextlib
import functools
import io
import runpy
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Subset

from gradwire.core.job.building import build_model
from gradwire.core.job.definition import Job
from gradwire.core.job.loss import prepare, score
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.source import built_in_path, open_job
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.building import build_optimizers
from gradwire.launch.bench.baselines import held_out_loss
from gradwire.simulation.run import ADDRESS, Simulation
from gradwire.simulation.scheduler import sleep


class _Script:
    """Alone, it has no server and its steps do not wait."""

    def __init__(self, job: Job, steps: int, seed: int, device: torch.device, step_seconds: float | None) -> None:
        self.job, self.steps, self.seed, self.device, self._seconds = job, steps, seed, device, step_seconds
        self.model = move_model(build_model(job, seed), device)
        self.where = {} if step_seconds is None else {"server": ADDRESS, "log": "quiet"}
        self.data, self.size = job.train(), int(job.batch_size or 1)
        # Whole epochs, of a part of the data that makes them come to so many steps.
        self.epochs = next(
            n for n in range(1, steps + 1) if steps % n == 0 and steps // n * self.size <= len(self.data)
        )
        rows = torch.randperm(len(self.data), generator=torch.Generator().manual_seed(seed))
        self.data = Subset(self.data, rows[: steps // self.epochs * self.size].tolist())
        (self.optimizer, *_), _ = build_optimizers(job, self.model)
        self.scheduler = LambdaLR(
            self.optimizer,
            lambda done: rate_factor(job.schedule, job.warmup, min(1, done / steps), min(1, (done + 1) / steps)),
        )

    def loss(self, model: nn.Module, batch: Any) -> Any:
        sleep(self._seconds) if self._seconds else None
        return score(self.job, model, prepare(self.job, batch, self.device, training=True), self.size).loss


def _train(kind: str, script: _Script) -> None:
    runpy.run_path(str(built_in_path("bench/scripts")))[kind](script)


def train_alone(kind: str, job: Job, steps: int, seed: int, device: torch.device) -> float:
    """The held-out loss."""
    script = _Script(job, steps, seed, device, None)
    with contextlib.redirect_stdout(io.StringIO()):
        _train(kind, script)
    return _held_out(script)


def train_copies(
    kind: str, job: Job, steps: int, seed: int, device: torch.device, paces: list[float], link: str
) -> tuple[float, dict[str, Any]]:
    """In the simulator. The held-out loss, and the run's summary."""
    scripts = [_Script(job, steps, seed, device, seconds) for seconds in paces]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        Simulation(open_job(None), link, min_workers=len(paces), seed=seed) as run,
    ):
        for number, script in enumerate(scripts):
            run.spawn(f"copy-{number}", functools.partial(_train, kind, script))
        summary = run.finish()
    return _held_out(scripts[0]), summary


def _held_out(script: _Script) -> float:
    return held_out_loss(script.job, Weights(Layout(script.model), script.device), script.seed)
