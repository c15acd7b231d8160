"""Gradients that wait for their push."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.compression.codec import Codec
from gradwire.compression.feedback import ErrorFeedback
from gradwire.core.model.layout import Layout
from gradwire.core.tensors.weighted_sum import RelativeWeights


class GradientSum:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._shapes = layout.shapes
        self._sum = torch.zeros(layout.size, dtype=torch.float32, device=device)
        self._pieces = layout.split(self._sum)
        self._weights = RelativeWeights()
        self._feedback = ErrorFeedback()
        self.has_remainder = False  # that is worth a step of its own

    def add(self, gradients: Sequence[Tensor | None], weight: float) -> None:
        share = self._weights.admit(weight, self._sum)
        for total, gradient in zip(self._pieces, gradients, strict=True):
            if gradient is not None:
                total.add_(gradient, alpha=share)

    def encode(self, codec: Codec, is_final: bool) -> bytes:
        """The mean since the last call. The last payload takes along what earlier ones left out."""
        total, self._weights = self._weights.total, RelativeWeights()
        try:
            if total not in (0, 1):
                self._sum.div_(total)
            if is_final and (residual := self._feedback.take()) is not None:
                self._sum += residual
            if is_final or not total:  # the server ignores a push in which nothing counted
                self.has_remainder &= not is_final
                return codec.encode(self._sum, self._shapes)
            self.has_remainder = not codec.is_fine
            return self._feedback.encode(codec, self._sum, self._shapes)
        finally:
            self._sum.zero_()
