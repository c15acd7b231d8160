"""A worker's buffers, such as BatchNorm's statistics, which travel as absolute values."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from gradwire.core.model.layout import Layout
from gradwire.core.tensors.raw import copy_into, same_bits
from gradwire.core.tensors.transfer import to_device, to_host

Changed = tuple[list[int], bytes]


class Buffers:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.view = [buffer.detach().clone() for buffer in layout.tensors(layout.buffers)]
        self._shared = list(self.view)  # each as it was when the server last saw or set it
        self._newer: set[int] = set()

    @property
    def has_updates(self) -> bool:
        return bool(self._newer)

    def snapshot(self) -> Callable[[], Changed]:
        """The function gives those that have changed since the last snapshot. Only it waits for the device."""
        before, owned = self._shared, self._layout.tensors(self._layout.buffers)
        self._shared = [
            old if own.is_cpu and same_bits(own, old) else own.detach().clone()
            for own, old in zip(owned, before, strict=True)
        ]
        pairs = list(zip(self._shared, before, strict=True))

        def changed() -> Changed:
            indices = [index for index, (new, old) in enumerate(pairs) if new is not old and not same_bits(new, old)]
            entries = [self._layout.buffers[index] for index in indices]
            return indices, b"".join(self._layout.bytes_of(entries, (to_host(pairs[index][0]) for index in indices)))

        return changed

    def update_view(self, values: dict[int, Tensor]) -> None:
        for index, value in values.items():
            self.view[index] = to_device(value.to(self.view[index].dtype), self.view[index].device)
        self._newer.update(values)

    @torch.no_grad()
    def merge(self, held: Collection[int] = ()) -> None:
        """Take the server's values and keep the progress made since the push, without leaving the range of the two."""
        indices, layout = sorted(self._newer.difference(held)), self._layout
        for index, own in zip(indices, layout.tensors(layout.buffers[i] for i in indices), strict=True):
            copy_into(own, _merged(own, self._shared[index], self.view[index], layout.buffers[index].is_averaged))
            layout.note_written(layout.buffers[index])
            self._shared[index] = self.view[index]
        self._newer.intersection_update(held)

    def restart(self) -> None:
        self._shared, self._newer = list(self.view), set()
        self.restore()

    def restore(self) -> None:
        """A forward pass that failed may have left NaN in running statistics."""
        self._layout.reset_buffers(self._shared)


def _merged(own: Tensor, old: Tensor, new: Tensor, is_averaged: bool) -> Tensor:
    if not is_averaged:
        return torch.where((own == old).all(), new, own)
    moved = (new + (own - old)).clamp(torch.minimum(own, new), torch.maximum(own, new))  # so a variance stays positive
    return torch.where(own == old, new, moved)
