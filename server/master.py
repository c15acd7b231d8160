"""The true weights, the view that every worker knows, and the steps that move them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire.compression.codec import NonFiniteError
from gradwire.compression.delta import Delta
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import GradwireError
from gradwire.core.job_file import user_code
from gradwire.core.layout import Layout
from gradwire.core.plan import Plan
from gradwire.core.tensors import Buffer, checksum, raw_bytes
from gradwire.core.weights import Stepper, Weights
from gradwire.server.crew import effective_count


@dataclass(frozen=True)
class Contribution:
    """A decoded push."""

    delta: Delta
    weight: float
    samples: int
    untouched: frozenset[int]
    buffers: dict[int, Tensor]


@dataclass(frozen=True)
class Publication:
    payload: bytes
    buffers: list[int]
    buffer_bytes: bytes
    checksum: int


class Master:
    def __init__(self, layout: Layout, weights: Weights, stepper: Stepper) -> None:
        self.layout = layout
        self.stepper = stepper
        self.true = weights.flat
        self.view = self.true.clone()
        self.view_checksum = checksum(self.view)
        self.buffers = [buffer.detach().to("cpu", copy=True) for buffer in layout.tensors(layout.buffers)]
        self._published_buffers = list(self.buffers)  # buffers are replaced, never changed in place
        self._frozen = [tensor.detach() for tensor in layout.tensors(layout.frozen)]
        self._momentum: Tensor | None = None
        self._sum = torch.zeros_like(self.true)
        self._sums = layout.split(self._sum)
        self._weights: list[float] = []
        self._untouched: frozenset[int] = frozenset()
        self._buffer_sums: dict[int, tuple[Tensor, int]] = {}

    def add(self, contribution: Contribution) -> None:
        """Pushes are summed as they come, so memory does not grow with the number of workers."""
        if contribution.weight:
            contribution.delta.add_to(self._sum, contribution.weight)
            self._untouched = self._untouched & contribution.untouched if self._weights else contribution.untouched
            self._weights.append(contribution.weight)
        for index, value in contribution.buffers.items():
            total, samples = self._buffer_sums.get(index, (None, 0))
            if value.is_floating_point():
                weighted = value.double() * contribution.samples
                total = weighted if total is None else total + weighted
                self._buffer_sums[index] = (total, samples + contribution.samples)
            elif contribution.samples > samples:  # counters and flags have no mean: the busiest worker's stands
                self._buffer_sums[index] = (value, contribution.samples)

    def step(self, plan: Plan, rate_factor: float) -> None:
        if self._weights:
            self._step_on_gradient(rate_factor) if plan.payload == "gradient" else self._step_on_change(plan)
            self._sum.zero_()
        for index, (total, samples) in self._buffer_sums.items():
            self.buffers[index] = (total / samples if total.is_floating_point() else total).to(
                self.buffers[index].dtype
            )
        self._weights, self._buffer_sums = [], {}

    def publish(self, codec: str) -> Publication:
        """Move the view towards the true weights. What the codec drops stays in their difference for later."""
        assert not self._weights, "the sum doubles as scratch space"
        try:
            difference = torch.sub(self.true, self.view, out=self._sum)
            payload, delta = parse_codec(codec).encode_with_delta(difference, self.layout.shapes)
        except NonFiniteError:
            raise GradwireError(
                "training diverged: the weights are no longer finite; lower the learning rate"
            ) from None
        self._sum.zero_()
        delta.add_to(self.view)
        self.view_checksum = checksum(self.view)
        changed = [index for index, buffer in enumerate(self.buffers) if buffer is not self._published_buffers[index]]
        self._published_buffers = list(self.buffers)
        buffer_bytes = b"".join(raw_bytes(self.buffers[index]) for index in changed)
        return Publication(payload, changed, buffer_bytes, self.view_checksum)

    def is_finite(self) -> bool:
        return all(math.isfinite(extreme) for extreme in self.true.aminmax())

    def copy_for_pull(self) -> list[Buffer]:
        return [raw_bytes(tensor) for tensor in (self.view.clone(), *self._published_buffers)]

    def frozen_for_pull(self) -> list[Buffer]:
        return [raw_bytes(tensor) for tensor in self._frozen]

    def state_dict(self) -> dict[str, Any]:
        """Live tensors: copy them before the next step."""
        return {
            "true": self.true,
            "view": self.view,
            "buffers": list(self.buffers),
            "momentum": self._momentum,
            "optimizer": self.stepper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.true.copy_(state["true"])
        self.view.copy_(state["view"])
        self.view_checksum = checksum(self.view)
        self.buffers, self._published_buffers = list(state["buffers"]), list(state["buffers"])
        self._momentum = state["momentum"]
        self.stepper.load_state_dict(state["optimizer"])

    def _step_on_gradient(self, rate_factor: float) -> None:
        self._sum.div_(sum(self._weights))
        gradients = [None if index in self._untouched else total for index, total in enumerate(self._sums)]
        with user_code("the optimizer's step", GradwireError):
            self.stepper.step(gradients, rate_factor)

    def _step_on_change(self, plan: Plan) -> None:
        """Nesterov momentum on the mean change. It fades out as one worker comes to carry the round alone."""
        for index in self._untouched:
            self._sums[index].zero_()  # a dense codec leaves noise there
        company = min(1.0, 2 * (effective_count(self._weights) - 1))
        rate, momentum = 1 + (plan.outer_lr - 1) * company, plan.outer_momentum * company
        mean = 1 / sum(self._weights)
        self.true.add_(self._sum, alpha=rate * mean)
        if momentum > 1e-6:
            if self._momentum is None:
                self._momentum = torch.zeros_like(self.true)
            self._momentum.mul_(momentum).add_(self._sum, alpha=mean)
            self.true.add_(self._momentum, alpha=rate * momentum)
