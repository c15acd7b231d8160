"""A large model whose forward and backward passes are a sleep, as they are to the host of an accelerator."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gradwire

TENSORS = 25


class Accelerator(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, seconds: float, noise: Tensor, *weights: Tensor) -> Tensor:
        time.sleep(seconds)
        starts = torch.randint(len(noise) - len(weights[0]), (len(weights),)).tolist()
        context.gradients = [noise[start : start + len(weights[0])] for start in starts]
        return torch.ones(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.gradients


def job(weights: int = 25_000_000, step_seconds: float = 0.15, batches: int = 80) -> gradwire.Job:
    noise = torch.randn(2 * weights // TENSORS)
    return gradwire.Job(
        model=lambda: nn.ParameterList(torch.zeros(weights // TENSORS) for _ in range(TENSORS)),
        train=lambda: TensorDataset(torch.zeros(batches)),
        loss=lambda model, batch: Accelerator.apply(step_seconds, noise, *model),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-3),
        batch_size=1,
    )
