"""The reference workloads, and the batches, schedule and scoring that every entrant shares with gradwire."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradwire.core.job.building import build_model
from gradwire.core.job.datasets import Data
from gradwire.core.job.loss import prepare, score
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.source import built_in_path, open_job
from gradwire.core.model.layout import Layout
from gradwire.core.optimizers.stepper import fuse
from gradwire.core.tensors.devices import pick_device
from gradwire.core.tensors.heap import keep_freed_memory
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.server.job.model_copy import ModelCopy
from gradwire.server.job.validation import Validator
from gradwire.server.model.global_model import ModelValues

GPT_JOB = str(built_in_path("bench/gpt"))
_CODE = {"task": "code", "batch_size": "16", "context": "256", "vocabulary": "256"}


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
    "recall": Workload(GPT_JOB, "loss"),
    "gpt": Workload(GPT_JOB, "loss", _CODE | {"width": "448", "layers": "6", "rate": "2e-3"}),
    "gpt-124m": Workload(
        GPT_JOB,
        "loss",
        _CODE | {"width": "768", "layers": "12", "vocabulary": "50304", "rate": "6e-4", "batches": "1000"},
    ),
    "sleep-25m": Workload(str(Path(__file__).with_name("pace_job.py")), "loss"),
}


class Recipe:
    """One of `ranks` plain PyTorch trainers, on the samples and schedule of a gradwire run with this seed."""

    def __init__(
        self, workload: Workload, seed: int, ranks: int, epochs: float = 1, rate: float = 1, device: str = "cpu"
    ) -> None:
        """`rate` multiplies the job's learning rate."""
        self.job = job = open_job(workload.job).build(workload.args)
        self.device = pick_device(device)
        self.model = build_model(job, seed).to(self.device)
        self.optimizer = job.optimizer(self.model)
        fuse(self.optimizer)  # as gradwire does
        keep_freed_memory()  # likewise
        self._base_rates = [rate * group["lr"] for group in self.optimizer.param_groups]
        self._data, self._seed, self._ranks = Data(job, "train", seed), seed, ranks
        self._refs, feeder, is_last = [], Feeder(DataShape.of(job, self._data), seed, epochs), False
        while not is_last:
            refs, is_last = feeder.take()
            self._refs += refs
        self.steps = len(self._refs) // ranks

    def losses(self, model: torch.nn.Module, step: int, ranks: list[int]) -> Iterator[torch.Tensor]:
        factor = rate_factor(self.job.schedule, self.job.warmup, step / self.steps, (step + 1) / self.steps)
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        refs = [self._refs[step * self._ranks + rank] for rank in ranks]
        has_batch_norm = any(isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in self.model.modules())
        for group in [[ref] for ref in refs] if has_batch_norm else [refs]:
            indices = [index for ref in group for index in ref.indices.tolist()]
            batch = prepare(self.job, self._data.batch(indices, None), self.device, training=True)
            yield score(self.job, model, batch, len(indices)).loss * (len(group) / len(refs))

    def step(self) -> None:
        if self.job.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.job.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def quality(self) -> dict[str, Any]:
        data, layout = Data(self.job, "val", self._seed), Layout(self.model)
        trained = torch.cat([weight.detach().reshape(-1) for weight in layout.tensors(layout.trained)])
        values = ModelValues(trained, layout.tensors(layout.buffers), {}, {})
        validator = Validator(self.job, data, ModelCopy(self.job, self._seed, layout, self.device), None)
        result = validator.run(values, 0, 0, threading.Event())
        return {"loss": result.loss, "accuracy": result.metrics["accuracy"]}

    def train_dense(self) -> dict[str, Any]:
        """What DDP computes, in one process."""
        began = time.perf_counter()
        for step in range(self.steps):
            for loss in self.losses(self.model, step, list(range(self._ranks))):
                loss.backward()
            self.step()
        self.wait_for_device()
        return {"seconds": time.perf_counter() - began, **self.quality()}
