"""An edit is a script's change of weights between two steps, such as a load or a pruning.

It says what the weights become, not how far they move, so the server and every worker can apply it to their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor

from gradwire.core.errors import PeerError
from gradwire.core.model.layout import Layout
from gradwire.core.tensors.raw import Buffer, from_raw_bytes, raw_bytes

_FITTED_VALUES = 4096

_Opened = tuple[Tensor | None, Tensor | None, float, float]  # as in TensorEdit


class TensorEdit(msgspec.Struct, frozen=True, array_like=True):
    """The marked weights become `values` or, if there are none, slope * weight + offset."""

    name: str
    marks: bytes  # a bit for each weight; empty if all are marked
    values: bytes = b""
    slope: float = 0.0
    offset: float = 0.0


def describe_edit(name: str, before: Tensor, after: Tensor, rounding: float) -> TensorEdit:
    """Both are flat fp32 on the CPU. A scaling or a shift is kept as one, so it spares the steps that are under way."""
    changed = before != after
    slope, offset = _line_through(before[changed][:_FITTED_VALUES].double(), after[changed][:_FITTED_VALUES].double())
    fits = (before * slope + offset - after).abs() <= 2 * rounding * (after.abs() + abs(offset)) * bool(slope)
    marks = np.packbits(changed.numpy()).tobytes()
    if fits[changed].all():
        return TensorEdit(name, b"" if fits.all() else marks, slope=slope, offset=offset)
    if 2 * int(changed.sum()) > len(changed):
        return TensorEdit(name, b"", bytes(raw_bytes(after)))
    return TensorEdit(name, marks, bytes(raw_bytes(after[changed])))


def zeroing(name: str, marked: Tensor) -> TensorEdit:
    return TensorEdit(name, np.packbits(marked.numpy()).tobytes())


def _line_through(before: Tensor, after: Tensor) -> tuple[float, float]:
    spread = before - before.mean()
    if len(before) < 3 or not spread.any() or (after == after[0]).all():
        return 0.0, float(after[0])
    slope = float(np.float32(spread @ after / (spread @ spread)))
    offset = float((after - slope * before).mean())
    return slope, offset if abs(offset) > 1e-6 * float(after.abs().mean()) else 0.0


def encode_edit(tensors: Sequence[TensorEdit]) -> bytes:
    return msgspec.msgpack.encode(tensors)


class DecodedEdit:
    def __init__(self, payload: Buffer, layout: Layout) -> None:
        """Raises PeerError."""
        try:
            edits = msgspec.msgpack.decode(payload, type=list[TensorEdit])
        except (msgspec.DecodeError, ValueError) as error:
            raise PeerError(f"an edit is malformed: {str(error)[:200]}") from None
        places = {entry.name: index for index, entry in enumerate(layout.trained)}
        if not places.keys() >= {edit.name for edit in edits}:
            raise PeerError("an edit names a tensor that the model does not train")
        opened = [(places[each.name], _opened(each, layout.trained[places[each.name]].size)) for each in edits]
        self._edits: dict[int, list[_Opened]] = {}
        for index, edit in opened:
            self._edits.setdefault(index, []).append(edit)
        self.indices = sorted(self._edits)

    def apply_to(self, index: int, weights: Tensor) -> None:
        """To one trained tensor, flat and in fp32. A product and then a sum round alike on every device."""
        for marked, values, slope, offset in self._edits[index]:
            where = slice(None) if marked is None else marked.to(weights.device)
            if values is not None:
                weights[where] = values.to(weights.device)
            else:
                weights[where] = (weights[where] * slope).add_(offset) if slope else offset


def _opened(edit: TensorEdit, size: int) -> _Opened:
    if len(edit.marks) not in (0, -(-size // 8)):
        raise PeerError("an edit does not fit its tensor")
    marked = (
        torch.from_numpy(np.unpackbits(np.frombuffer(edit.marks, np.uint8), count=size)).bool() if edit.marks else None
    )
    count = size if marked is None else int(marked.sum())
    values = from_raw_bytes(edit.values, torch.float32, (count,)) if edit.values else None
    if not math.isfinite(edit.slope + edit.offset) or (values is not None and not values.isfinite().all()):
        raise PeerError("an edit is not finite")
    return marked, values, edit.slope, edit.offset
