"""Calling the job's optimizer()."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.job.user_code import user_code
from gradwire.core.optimizers.rates import is_optimizer, searches_line


def build_optimizers(job: Job, model: nn.Module) -> tuple[list[Optimizer], list[LRScheduler]]:
    with user_code("the job's optimizer()"):
        returned = job.optimizer(model) if job.optimizer else torch.optim.AdamW(model.parameters(), lr=1e-3)
    parts = list(unnested(returned))
    for part in parts:
        if isinstance(part, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs validation figures at each worker: use gradwire.join, or --early-stop"
            )
        if not (is_optimizer(part) or isinstance(part, LRScheduler)):
            raise UsageError(
                f"the job's optimizer() returned a {type(part).__name__}, not a torch optimizer or scheduler"
            )
    optimizers = [part for part in parts if is_optimizer(part)]
    for optimizer in optimizers:
        if searches_line(optimizer):
            raise UsageError(
                f"{type(optimizer).__name__} computes the loss again inside each step, which a job cannot offer; "
                "use an optimizer whose step() needs no closure, or keep your own loop with gradwire.join"
            )
    return optimizers, [part for part in parts if isinstance(part, LRScheduler)]


def unnested(given: Any) -> Iterator[Any]:
    if isinstance(given, list | tuple):
        for part in given:
            yield from unnested(part)
    else:
        yield given


def check_holdings(optimizers: Sequence[Optimizer], model: nn.Module, may_be_frozen: bool = False) -> None:
    own = set(map(id, model.parameters()))
    held = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    if foreign := [weight for weight in held if weight.requires_grad and id(weight) not in own]:
        raise UsageError(
            f"the optimizer holds a weight that is not the model's (of shape {list(foreign[0].shape)}), and so would "
            "never be shared: keep every trained weight in the model, and build the optimizer from that"
        )
    if not may_be_frozen and not any(weight.requires_grad for weight in held):
        raise UsageError("the optimizer holds none of the model's trained weights")
