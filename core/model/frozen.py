"""Noticing that frozen weights thaw or move, as a backbone or an EMA teacher does. They then join the trained ones."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradwire.core import clock
from gradwire.core.errors import UsageError
from gradwire.core.model.layout import Layout, plain_name
from gradwire.core.model.packed import is_absent, is_packed, quantisation_of
from gradwire.core.tensors.raw import word_sums

_SHARE_OF_TIME = 0.005
_FREE_SECONDS = 2e-4
_SECONDS_PER_BYTE, _SECONDS_PER_NAME = 1e-10, 5e-5  # of a look, where a virtual clock shows none
_FIRST_LOOKS = 2


class FrozenWatch:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._looks, self._next_look = 0, 0.0
        self._known = {entry.name for entry in layout.entries}
        self._merges = bool(touched_by_modes(layout))
        self.reset()

    def reset(self) -> None:
        """After a change that is no training, such as a pull."""
        tensors = self._layout.tensors(self._layout.untrained)
        self._marks, self._sums = _marks(tensors), _sums(tensors)
        self._types = [tensor.dtype for tensor in tensors]
        self._quantised = {index: tensor for index, tensor in enumerate(tensors) if quantisation_of(tensor)}
        self._found: list[str] = []

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For a trip through eval mode. Layers that merge an adapter there come back with other rounding."""
        has_moved = self._merges and bool(self.changed(thorough=True))
        yield
        if self._merges and not has_moved:
            self.reset()

    def thawed(self) -> list[str]:
        frozen = self._layout.untrained
        return [e.name for e, t in zip(frozen, self._layout.tensors(frozen), strict=True) if t.requires_grad]

    def changed(self, thorough: bool = False) -> list[str]:
        """A write through `.data` leaves no mark, so the values are also read as often as their size allows."""
        frozen, began = self._layout.untrained, clock.now()
        tensors = self._layout.tensors(frozen)
        marks, self._marks = self._marks, _marks(tensors)
        if (
            not (thorough or self._found)
            and marks == self._marks
            and self._looks >= _FIRST_LOOKS
            and began < self._next_look
        ):
            return []
        self._refuse_additions()
        found = self._found = []
        for index, (entry, tensor, now) in enumerate(zip(frozen, tensors, _sums(tensors), strict=True)):
            if self._quantised.get(index, tensor) is not tensor:
                raise UsageError(f"the quantised {entry.name} was replaced during training, which workers cannot share")
            if tensor.dtype != self._types[index]:  # a cast, as bitsandbytes makes of biases, is no training
                self._types[index], self._sums[index] = tensor.dtype, now
            then = self._sums[index]
            if then != now and not (tensor.is_floating_point() and tensor.shape == entry.shape):
                raise UsageError(f"the frozen {entry.name} changes during training; register it as a buffer")
            if then != now or tensor.requires_grad:
                found.append(entry.name)
        seconds, self._looks = clock.now() - began, self._looks + 1
        seconds = seconds or _SECONDS_PER_BYTE * sum(entry.nbytes for entry in frozen) + _SECONDS_PER_NAME * len(
            self._known
        )
        self._next_look = began + seconds / _SHARE_OF_TIME if seconds > _FREE_SECONDS or not frozen else 0.0
        return found

    def _refuse_additions(self) -> None:
        model = self._layout.model
        names = {plain_name(name) for name, _ in (*model.named_parameters(), *model.named_buffers())}
        if (new := names - self._known) and (stored := new.intersection(map(plain_name, model.state_dict()))):
            raise UsageError(
                f"{min(stored)} was added during training, and workers can share only what the model had at the "
                "start: make it there, or register a mere cache with persistent=False"
            )
        self._known |= new


def touched_by_modes(layout: Layout) -> set[int]:
    """The ids of the frozen tensors that a module with its own `train` holds, itself or in a child."""
    own_rules = (module for module in layout.model.modules() if type(module).train is not nn.Module.train)
    near = (p for module in own_rules for part in (module, *module.children()) for p in part.parameters(recurse=False))
    return set(map(id, near)) & set(map(id, layout.tensors(layout.untrained)))


def _marks(tensors: list[Tensor]) -> list[tuple[int, int, bool]]:
    return [(0, 0, t.requires_grad) if is_packed(t) else (t._version, t.data_ptr(), t.requires_grad) for t in tensors]


def _sums(tensors: list[Tensor]) -> list[int]:
    """Packed tensors have none, since their libraries repack them as they like."""
    return word_sums([torch.empty(0) if is_packed(tensor) or is_absent(tensor) else tensor for tensor in tensors])
