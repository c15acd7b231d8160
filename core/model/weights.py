"""Reading and writing the trained weights as spans of one fp32 vector, while each tensor stays where it is."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from gradwire.core.errors import UsageError
from gradwire.core.model.layout import Layout

_CROSSING_AT_ONCE = 1 << 23  # weights


class Weights:
    """A parameter that is contiguous fp32 on this device is its own piece. Others have a copy that is."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, torch.empty(0, device=device).device  # with its index
        self.parameters = layout.tensors(layout.trained)
        self.pieces = self._make_pieces()

    def parts(self, span: slice) -> list[Tensor]:
        """Flat tensors that make up the span, end to end. After changing them, call `copy_to_model`."""
        starts = self.layout.starts
        cuts = (
            (index, max(0, span.start - starts[index]), span.stop - starts[index])
            for index in self.layout.indices_in(span)
        )
        flat = ((self.pieces[index].view(-1), start, stop) for index, start, stop in cuts)
        return [piece[start:stop] if start or stop < len(piece) else piece for piece, start, stop in flat]

    def read(self) -> Tensor:
        """All of them, as a new vector."""
        return torch.cat(self.parts(slice(0, self.layout.size)))

    def write(self, vector: Tensor) -> None:
        for piece, value in zip(self.pieces, self.layout.split(vector), strict=True):
            piece.copy_(value)
        self.copy_to_model()

    def copy_to_model(self, indices: Iterable[int] | None = None) -> None:
        for index in self._apart(indices):
            set_from_piece(self.parameters[index], self.pieces[index])

    def copy_from_model(self) -> None:
        """Take in what the user's code did to the parameters: in place, by assigning `.data`, or by replacing them."""
        self.find_parameters()
        for index in self._apart():
            self._take(index)

    def settle(self) -> bool:
        """After a step. Whether the pieces have just moved to a GPU that has room for them."""
        return False

    def find_parameters(self) -> None:
        layout = self.layout
        for index, (entry, now) in enumerate(zip(layout.trained, layout.tensors(layout.trained), strict=True)):
            if not isinstance(now, nn.Parameter) or now.shape != entry.shape:
                raise UsageError(
                    f"{entry.name} was resized or removed during training, which workers cannot share. To prune it, "
                    "set weights to zero in place, or call torch.nn.utils.prune before training"
                )
            self.parameters[index] = now

    @contextlib.contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Inside, every parameter is its piece. So an optimizer steps the user's own objects, whatever their type."""
        swapped = [(index, self.parameters[index], self.parameters[index].data) for index in self._apart()]
        for index, parameter, _ in swapped:
            parameter.grad, parameter.data = None, self.pieces[index]
        try:
            yield
            self.copy_from_model()
        finally:
            for parameter in self.parameters:
                parameter.grad = None
            for index, parameter, own in swapped:
                parameter.data = own.copy_(self.pieces[index])

    def _make_pieces(self) -> list[Tensor]:
        return [parameter.data.to(self.device, torch.float32).contiguous() for parameter in self.parameters]

    def _take(self, index: int) -> None:
        if self._can_be_piece(parameter := self.parameters[index]):
            self.pieces[index] = parameter.data
        else:
            set_piece(self.pieces[index], parameter)

    def _can_be_piece(self, parameter: Tensor) -> bool:
        return parameter.dtype == torch.float32 and parameter.device == self.device and parameter.is_contiguous()

    def _apart(self, indices: Iterable[int] | None = None) -> list[int]:
        among = range(len(self.pieces)) if indices is None else indices
        return [index for index in among if self.parameters[index].data_ptr() != self.pieces[index].data_ptr()]


class FlatWeights(Weights):
    """The pieces are views of one vector, and none is the model's own."""

    def parts(self, span: slice) -> list[Tensor]:
        return [self.flat[span]]

    def _make_pieces(self) -> list[Tensor]:
        self.flat = torch.empty(self.layout.size, dtype=torch.float32, device=self.device)
        pairs = zip(self.layout.split(self.flat), self.parameters, strict=True)
        return [piece.copy_(parameter.data) for piece, parameter in pairs]

    def _take(self, index: int) -> None:
        set_piece(self.pieces[index], self.parameters[index])


def blocks_of(piece: Tensor, own: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """A GPU works on a piece far faster than the host does, but may have room for only a part of it."""
    if piece.device == own.device or own.numel() <= _CROSSING_AT_ONCE:
        return [(piece, own)]
    rows = max(1, _CROSSING_AT_ONCE * len(own) // own.numel())
    return zip(piece.split(rows), own.split(rows), strict=True)


def set_piece(piece: Tensor, parameter: Tensor) -> None:
    """Where nothing changed, the digits that a narrower type lacks are kept."""
    if parameter.element_size() >= piece.element_size():
        piece.copy_(parameter.data)
        return
    device = parameter.device if piece.is_cpu else piece.device
    for kept, values in blocks_of(piece, parameter.data):
        near, own = kept.to(device), values.to(device)
        kept.copy_(torch.where(own != near.to(own.dtype), own.float(), near, out=near))


def set_from_piece(parameter: Tensor, piece: Tensor) -> None:
    """Where nothing changed, the digits that a wider type has are kept."""
    own = parameter.data
    if own.element_size() > piece.element_size():
        piece = piece.to(own.device)
        piece = torch.where(own.float() == piece, own, piece)
    own.copy_(piece)
