"""The job of teams.py as a plain loop: team_script.py SETTING STEPS OWN_STEPS SEED RESULT.json

With `shared` data, the loops use run.batches(). With `private` data, each draws from a random third of the samples.
With `skewed`, it has most of three or four classes and little of the others. `silent`, `silent-private` and
`silent-skewed` are the same three without run.report(loss).
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

import gradwire
import slowed_job
from gradwire.core.job.schedule import rate_factor
from teams import BASE_JOB

_PARTS = 3
_SKEW = 0.8  # the share of a class that goes straight to one loop


def private_batches(data: TensorDataset, index: int, skew: float, steps: int, size: int) -> Iterator[Any]:
    labels, lots = data.tensors[1].long(), torch.Generator().manual_seed(0)
    is_skewed = torch.rand(len(labels), generator=lots) < skew
    owners = torch.where(is_skewed, labels % _PARTS, torch.randint(_PARTS, labels.shape, generator=lots))
    own = (owners == index % _PARTS).nonzero()[:, 0]
    return (data[own[torch.randint(len(own), (size,))]] for _ in range(steps))


def score(job: gradwire.Job, model: torch.nn.Module) -> float:
    images, labels = job.transform(job.val().tensors, False)
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    return float((guesses == labels).float().mean())


def loss_of(job: gradwire.Job, model: torch.nn.Module, batch: Any) -> Tensor:
    loss = job.loss(model, batch) if job.loss else torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
    return loss[0] if isinstance(loss, tuple) else loss


def main(sharing: str, steps: int, own_steps: int, seed: int, result: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    job = slowed_job.job(BASE_JOB)
    model, data, size = job.model(), job.train(), job.batch_size
    optimizer = job.optimizer(model)
    # A loop may get more than its share of shared batches, so its rate never quite reaches zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0.05, rate_factor("linear", job.warmup, step / own_steps, (step + 1) / own_steps))
    )
    with gradwire.join(model, optimizer, batch_size=10**9 if os.environ["FAULT"] == "weight" else size) as run:
        if sharing in ("shared", "silent"):
            batches = run.batches(Subset(data, range(min(len(data), steps * size))), size)
        else:
            batches = private_batches(data, run.index, _SKEW * sharing.endswith("skewed"), own_steps, size)
        for batch in batches:
            loss = loss_of(job, model, job.transform(batch, True))
            loss.backward()
            if not sharing.startswith("silent"):
                run.report(loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    if run.index == 0:
        result.write_text(json.dumps({"accuracy": score(job, model)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
