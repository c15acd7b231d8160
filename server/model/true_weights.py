"""The server's weights. It never runs its model, so that can live inside the vector and cost no memory of its own."""

from __future__ import annotations

import torch

from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import FlatWeights


class TrueWeights(FlatWeights):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.copy_from_model()

    def release(self) -> None:
        """Give each parameter memory of its own again, as savers such as safetensors expect."""
        for piece, parameter in zip(self.pieces, self.parameters, strict=True):
            if parameter.data_ptr() == piece.data_ptr():
                parameter.data = piece.clone()

    def _take(self, index: int) -> None:
        super()._take(index)
        if self._can_be_piece(self.parameters[index]):
            self.parameters[index].data = self.pieces[index]
