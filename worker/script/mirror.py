"""A script's weights as gradwire last saw or set them. Updates go here first, and into the model when that is safe."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import FlatWeights, set_from_piece
from gradwire.core.tensors.raw import differ
from gradwire.worker.script.optimizers import Optimizers


class Mirror(FlatWeights):
    def __init__(self, layout: Layout, optimizers: Optimizers, device: torch.device) -> None:
        super().__init__(layout, device)
        self._optimizers = optimizers
        self._newer: set[int] = set()  # pieces with updates that the model lacks
        self._behind: dict[int, Tensor] = {}  # what the model held instead, when the loop last went on

    @property
    def has_updates(self) -> bool:
        return bool(self._newer)

    def copy_to_model(self, indices: Iterable[int] | None = None) -> None:
        """Only `land` touches the model."""
        self._newer.update(range(len(self.pieces)) if indices is None else indices)

    def copy_from_model(self) -> None:
        self.find_parameters()
        self.take(range(len(self.pieces)))

    def land(self, held: Collection[int] = ()) -> None:
        """Give the model its updates, except in the `held` tensors. Call it each time before the loop goes on."""
        for index in sorted(self._newer):
            parameter, piece = self.parameters[index], self.pieces[index]
            if index in held or self._optimizers.hides(parameter):
                if index not in self._behind:
                    self._behind[index] = parameter.data.clone()
                continue
            for follower in self._optimizers.copies_of(parameter):
                follower.data.add_((piece.to(parameter) - parameter.data).to(follower))
            set_from_piece(parameter, piece)
            self.layout.note_written(self.layout.trained[index])
            self._newer.remove(index)
            self._behind.pop(index, None)

    def changed(self) -> list[int]:
        """The tensors in which the model is no longer as it was last seen."""
        self.find_parameters()
        shown = [index for index, each in enumerate(self.parameters) if not self._optimizers.hides(each)]
        return [
            index for index, differs in zip(shown, differ([*map(self.then_and_now, shown)]), strict=True) if differs
        ]

    def then_and_now(self, index: int) -> tuple[Tensor, Tensor]:
        """As last seen and as it is, in fp32 or in the model's narrower type."""
        then, now = self._behind.get(index, self.pieces[index]), self.parameters[index].data
        if then.dtype == now.dtype == torch.float32 and then.device == now.device:
            return then, now
        now = now.to(self.device, torch.float32 if now.dtype == torch.float64 else None)
        return then.to(now), now

    def take(self, indices: Iterable[int]) -> None:
        """What the model's tensors have changed by counts as training."""
        for index in indices:
            self._take(index)

    def overrule(self, indices: Collection[int]) -> None:
        """What the model's tensors have changed by does not count, and the next landing undoes it."""
        self._newer.update(indices)
        self._behind |= {index: self.parameters[index].data.clone() for index in indices}

    def in_open_graphs(self, moved: Collection[int]) -> set[int]:
        """The tensors that a backward pass may still need. None needs those that an optimizer has just `moved`."""
        return {index for index, each in enumerate(self.parameters) if index not in moved and _is_in_graph(each)}

    def _take(self, index: int) -> None:
        parameter = self.parameters[index]
        if self._optimizers.hides(parameter):
            return
        if (behind := self._behind.get(index)) is None:
            super()._take(index)
        else:
            self.pieces[index].add_((parameter.data.float() - behind.float()).to(self.device))
            behind.copy_(parameter.data)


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
