"""One of torch's own optimizers as plain data, so that a peer with no job file can build the same one."""

from __future__ import annotations

from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.model.layout import plain_name
from gradwire.core.optimizers.building import build_optimizers


class Group(msgspec.Struct, frozen=True):
    weights: list[str]
    options: dict[str, bool | int | float | str | list[float | None] | None]


class OptimizerRecipe(msgspec.Struct, frozen=True):
    kind: str
    groups: list[Group]

    @classmethod
    def of(cls, job: Job, model: nn.Module) -> OptimizerRecipe:
        (optimizer, *others), schedulers = build_optimizers(job, model)
        hooks = (getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
        if others or schedulers or job.after_step or any(hooks):
            raise UsageError(
                "in local mode the nodes step the optimizer, and they cannot be sent a second one, a scheduler or a "
                'hook: use mode="sync" or mode="async", or a job file'
            )
        kind = type(optimizer).__name__
        if _built_in(kind) is not type(optimizer):
            raise UsageError(
                f"in local mode the nodes step the optimizer, and {kind} is not one of torch.optim's, which they could "
                'build: use mode="sync" or mode="async", or a job file'
            )
        names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
        groups = [
            Group(
                [names[id(parameter)] for parameter in group["params"] if id(parameter) in names],
                {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")},
            )
            for group in optimizer.param_groups
        ]
        return cls(kind, groups)

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        kind = _built_in(self.kind)
        if kind is None:
            raise UsageError(f"the server's optimizer is {self.kind!r}, which torch {torch.__version__} does not have")
        weights = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        groups = [{**group.options, "params": [weights[name] for name in group.weights]} for group in self.groups]
        optimizer: torch.optim.Optimizer = kind(groups)
        return optimizer


def _built_in(name: str) -> Any:
    kind = getattr(torch.optim, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) else None


def _plain(option: Any) -> Any:
    if isinstance(option, tuple | list):
        return [_plain(item) for item in option]
    return option.item() if isinstance(option, Tensor) or hasattr(option, "dtype") else option
