"""The server's weights. It never runs its model, so that can live inside the vector and cost no memory of its own."""

from __future__ import annotations

import torch

from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import FlatWeights
from gradwire.core.tensors.spool import is_large


class TrueWeights(FlatWeights):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout, device)
        self.copy_from_model()

    def release(self) -> None:
        """Give each parameter a storage of its own again, as savers expect. In a large model, with no copy."""
        is_shared = is_large(self.layout.size) and self.flat.is_cpu
        for piece, parameter in zip(self.pieces, self.parameters, strict=True):
            if parameter.data_ptr() == piece.data_ptr():
                parameter.data = torch.from_numpy(piece.numpy()) if is_shared else piece.clone()

    def _take(self, index: int) -> None:
        super()._take(index)
        if self._can_be_piece(self.parameters[index]):
            self.parameters[index].data = self.pieces[index]
