"""A script's weights as gradwire last saw or set them. Updates go here first, and into the model when that is safe."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from gradwire.algorithms.planning import memory
from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import FlatWeights, blocks_of, set_from_piece
from gradwire.core.tensors.devices import has_ample_room, room_in_memory
from gradwire.core.tensors.heap import give_back_freed_memory
from gradwire.core.tensors.raw import differ
from gradwire.core.tensors.spool import is_large
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.shelf import Shelf


class Mirror(FlatWeights):
    def __init__(self, layout: Layout, optimizers: Optimizers) -> None:
        """Raises UsageError if there is no room for it."""
        super().__init__(layout, _first_place(layout))
        self._optimizers, self._is_settled = optimizers, False
        self._newer: set[int] = set()  # pieces with updates that the model lacks
        self._behind = Shelf(layout, self.device)  # what the model held instead, when the loop last went on

    @property
    def has_updates(self) -> bool:
        return bool(self._newer)

    def copy_to_model(self, indices: Iterable[int] | None = None) -> None:
        """Only `land` touches the model."""
        self._newer.update(range(len(self.pieces)) if indices is None else indices)

    def copy_from_model(self) -> None:
        self.find_parameters()
        self.take(range(len(self.pieces)))
        if is_large(self.layout.size):
            give_back_freed_memory()

    def settle(self) -> bool:
        was_settled, self._is_settled, device = self._is_settled, True, self.parameters[0].device
        if was_settled or not has_ample_room(device, self.layout.size):
            return False
        self.flat, self.device, self._behind = self.flat.to(device), device, self._behind.moved_to(device)
        self.pieces = self.layout.split(self.flat)
        return True

    def land(self, held: Collection[int] = ()) -> None:
        """Give the model its updates, except in the `held` tensors. Call it each time before the loop goes on."""
        for index in sorted(self._newer):
            parameter, piece = self.parameters[index], self.pieces[index]
            if index in held or self._is_hidden(index):
                if index not in self._behind:
                    self._behind.put(index, parameter.data)
                continue
            for follower in self._copies_of(index):
                follower.data.add_((piece.to(parameter) - parameter.data).to(follower))
            set_from_piece(parameter, piece)
            self.layout.note_written(self.layout.trained[index])
            self._newer.remove(index)
            self._behind.drop(index)

    def changed(self) -> list[int]:
        """The tensors in which the model is no longer as it was last seen."""
        self.find_parameters()
        return differ(
            (index, *_alike(then, now, now.device))
            for index, parameter in enumerate(self.parameters)
            if not self._is_hidden(index)
            for then, now in blocks_of(self._last_seen(index), parameter.data)
        )

    def then_and_now(self, index: int) -> tuple[Tensor, Tensor]:
        """As last seen and as it is, in fp32 or in the model's narrower type."""
        return _alike(self._last_seen(index), self.parameters[index].data, self.device)

    def gradients(self, moved: Collection[int]) -> list[Tensor | None]:
        """Given the ids of the weights that a step has moved."""
        return [each.grad if id(each) in moved else None for each in self.parameters]

    def take(self, indices: Iterable[int]) -> None:
        """What the model's tensors have changed by counts as training."""
        for index in indices:
            self._take(index)

    def overrule(self, indices: Collection[int]) -> None:
        """What the model's tensors have changed by does not count, and the next landing undoes it."""
        self._newer.update(indices)
        for index in indices:
            self._behind.put(index, self.parameters[index].data)

    def in_open_graphs(self, moved: Collection[int]) -> set[int]:
        """The tensors that a backward pass may still need. None needs those that an optimizer has just `moved`."""
        return {index for index, each in enumerate(self.parameters) if index not in moved and _is_in_graph(each)}

    def _is_hidden(self, index: int) -> bool:
        return self._optimizers.hides(self.parameters[index])

    def _copies_of(self, index: int) -> list[Tensor]:
        return self._optimizers.copies_of(self.parameters[index])

    def _last_seen(self, index: int) -> Tensor:
        return self._behind.get(index) if index in self._behind else self.pieces[index]

    def _take(self, index: int) -> None:
        parameter = self.parameters[index]
        if self._is_hidden(index):
            return
        if index not in self._behind:
            super()._take(index)
        else:
            behind = self._behind.get(index).float()
            self.pieces[index].sub_(behind.sub_(parameter.data.to(behind)))
            self._behind.put(index, parameter.data)


def _first_place(layout: Layout) -> torch.device:
    """Not a GPU, since only a step shows how much of that the script needs."""
    device = layout.tensors(layout.trained[:1])[0].device
    alone = 2 * sum(entry.nbytes for entry in layout.trained) * (device.type != "cuda")  # weights and gradients
    needed = memory.worker_bytes(layout.size, is_script=True) + alone
    memory.check_fit("this worker", layout.size, needed, room_in_memory())
    return torch.device("cpu") if device.type == "cuda" else device


def _alike(then: Tensor, now: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    if then.dtype == now.dtype == torch.float32 and then.device == now.device:
        return then, now
    now = now.to(device, torch.float32 if now.dtype == torch.float64 else None)
    return then.to(device).to(now), now


class _Token:
    pass


def _is_in_graph(parameter: Tensor) -> bool:
    """The node that gathers a parameter's gradient lives only as long as some graph leads to it."""
    if not parameter.requires_grad:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    token = weakref.ref(node.metadata.setdefault("gradwire", _Token()))  # type: ignore[attr-defined]
    del node
    return token() is not None
