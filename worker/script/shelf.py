"""Copies of some of a model's trained tensors. Past a small share of a large model, they wait on disk."""

from __future__ import annotations

import torch
from torch import Tensor

from gradwire.core.model.layout import Layout
from gradwire.core.tensors.spool import is_large, scratch_folder
from gradwire.core.tensors.vector import Vector, new_vector

_SHARE_IN_MEMORY = 1 / 32


class Shelf:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        saves_memory = is_large(layout.size) and device.type != "cuda"
        self._room = _SHARE_IN_MEMORY * layout.size if saves_memory else layout.size
        self._held: dict[int, Tensor | None] = {}  # None for one on disk
        self._disk: Vector | None = None

    def __contains__(self, index: int) -> bool:
        return index in self._held

    def moved_to(self, device: torch.device) -> Shelf:
        moved = Shelf(self._layout, device)
        for index in self._held:
            moved.put(index, self.get(index))
        return moved

    def put(self, index: int, values: Tensor) -> None:
        self.drop(index)
        if values.numel() <= self._room:
            self._held[index], self._room = values.to(self._device, copy=True), self._room - values.numel()
            return
        self._disk = self._disk or new_vector(self._layout.size, self._device, scratch_folder)
        self._disk.write(self._layout.span_of(index), values.float().reshape(-1))
        self._held[index] = None

    def get(self, index: int) -> Tensor:
        """In its own type, or in fp32. It lasts until the next call, and may be changed only before a `put`."""
        if (values := self._held[index]) is not None:
            return values
        assert self._disk
        return self._disk.read(self._layout.span_of(index)).view(self._layout.shapes[index])

    def drop(self, index: int) -> None:
        if (values := self._held.pop(index, None)) is not None:
            self._room += values.numel()
