"""What a step on the server does besides moving the trained weights: hooks and custom optimizers may do anything."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.frozen import FrozenWatch
from gradwire.core.model.layout import Layout
from gradwire.core.tensors.raw import same_bits


class SideEffects:
    def __init__(self, layout: Layout, extra: ExtraState) -> None:
        self._layout, self._extra, self._frozen = layout, extra, FrozenWatch(layout)
        self.changed: list[str] = []  # frozen weights
        self.set_by_step: dict[str, Any] = {}  # attributes, by the last step

    @contextlib.contextmanager
    def watching(self, buffers: list[Tensor]) -> Iterator[None]:
        """The step sees `buffers`, and those that it changes are replaced in the list."""
        layout, before = self._layout, self._extra.attributes()
        layout.assign(layout.buffers, buffers)
        yield
        layout.check_buffers()
        for index, own in enumerate(layout.tensors(layout.buffers)):
            if not same_bits(own.cpu(), buffers[index]):
                buffers[index] = own.detach().to("cpu", copy=True)
        self.set_by_step = {
            place: value for place, value in self._extra.attributes().items() if before.get(place) != value
        }
        self.changed = self._frozen.changed()
