"""The reference workloads, and the batches, schedule and scoring that every entrant shares with gradwire."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradwire.core.datasets import Data
from gradwire.core.job_file import open_job
from gradwire.core.loss import prepare, score
from gradwire.core.schedule import rate_factor
from gradwire.core.weights import build_model
from gradwire.server.feeder import Feeder
from gradwire.server.validation import Validator

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    job: str
    judged_by: str  # "accuracy" or "loss"
    args: dict[str, str] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        return [self.job, *(word for key, value in self.args.items() for word in ("--arg", f"{key}={value}"))]


WORKLOADS = {
    "fashion": Workload("fashion", "accuracy"),
    "text": Workload("text", "loss", {"train_windows": "6400", "val_windows": "600"}),
    "resnet": Workload(str(Path(__file__).resolve().parents[1] / "examples" / "resnet.py"), "accuracy"),
}


class Recipe:
    """One of `ranks` plain PyTorch trainers, on the samples and schedule of a gradwire run with this seed."""

    def __init__(self, workload: Workload, seed: int, ranks: int, epochs: float = 1) -> None:
        self.job = job = open_job(workload.job).build(workload.args)
        self.model = build_model(job, seed)
        self.optimizer = job.optimizer(self.model)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._data, self._seed, self._ranks = Data(job, "train", seed), seed, ranks
        self._tickets, feeder, is_last = [], Feeder(job, self._data, seed, epochs), False
        while not is_last:
            tickets, is_last = feeder.take()
            self._tickets += tickets
        self.steps = len(self._tickets) // ranks

    def losses(self, model: torch.nn.Module, step: int, ranks: list[int]) -> Iterator[torch.Tensor]:
        factor = rate_factor(self.job.schedule, self.job.warmup, step / self.steps, (step + 1) / self.steps)
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        for rank in ranks:
            ticket = self._tickets[step * self._ranks + rank]
            batch = prepare(self.job, self._data.batch(ticket.indices.tolist(), None), CPU, training=True)
            yield score(self.job, model, batch, ticket.samples).loss

    def quality(self) -> dict[str, Any]:
        validator = Validator(self.job, Data(self.job, "val", self._seed), self.model, CPU, None)
        result = validator.run(0, 0, threading.Event())
        return {"loss": result.loss, "accuracy": result.metrics["accuracy"]}

    def train_dense(self) -> dict[str, Any]:
        """What DDP computes, by accumulation in one process."""
        for step in range(self.steps):
            for loss in self.losses(self.model, step, list(range(self._ranks))):
                (loss / self._ranks).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.quality()
