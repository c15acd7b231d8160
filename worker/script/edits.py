"""Finding what a script does to its weights between two steps, and telling an edit from a part of its steps."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.core.model.edits import TensorEdit, describe_edit, encode_edit, zeroing
from gradwire.core.model.layout import Layout
from gradwire.core.tensors.raw import digest
from gradwire.protocol.messages import SKETCH_WIDTH, Edit
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.session import Proposal

# A change that keeps coming, as a clamp, a mask or an EMA does, is a part of the steps from its third time on.
_TIMES_TO_BE_ROUTINE = 3
_MOST_STEPS_APART = 16
_MOST_GROWTH = 4.0  # over the earlier ones; a load among clamps is far larger
_ROUNDINGS = 4  # what adding something and taking it away again may leave
_VALUES_AT_ONCE = 1 << 20


@dataclass
class _Series:
    """The changes of one tensor that came one soon after the other."""

    step: int
    times: int = 0
    size: float = 0.0  # of the largest edit after the first, which may have had much to catch up on
    zeroed: Tensor | None = None  # the weights that it has set to zero

    def goes_on_at(self, step: int) -> bool:
        return step - self.step <= _MOST_STEPS_APART


class Edits:
    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._count = 0

    def find(self, mirror: Mirror, layout: Layout, version: int, steps: int, is_final: bool = False) -> Proposal | None:
        """Afterwards the mirror holds what is no edit, and will overrule the rest with the run's outcome."""
        edited: list[int] = []
        for index in mirror.changed():
            if self._is_edit(layout.trained[index].name, *mirror.then_and_now(index), steps):
                edited.append(index)
            else:
                mirror.take([index])
        tensors = list(self._kept_at_zero(layout, steps)) if is_final else []
        if not edited and not tensors:
            return None
        sketch = torch.zeros(SKETCH_WIDTH, dtype=torch.float64)
        for index in edited:
            name, (then, now) = layout.trained[index].name, mirror.then_and_now(index)
            before, after = (each.cpu().float().reshape(-1) for each in (then, now))
            tensors.append(describe_edit(name, before, after, torch.finfo(now.dtype).eps))
            _add_to_sketch(sketch, name, after.double() - before)
        # After a load, the running statistics belong to the weights.
        is_load = 2 * sum(len(each.values) for each in tensors) > 4 * layout.size
        buffers = layout.bytes_of(layout.buffers) if is_load else []
        payload, self._count = encode_edit(tensors), self._count + 1
        message = Edit(
            id=self._count,
            base=version,
            payload_bytes=len(payload),
            buffers=list(range(len(buffers))),
            direction=(sketch / sketch.norm()).nan_to_num().tolist(),
            digest=digest(layout.values(layout.trained[index]) for index in edited),
            is_relative=all(each.slope for each in tensors),
            steps=steps,
            is_final=is_final,
        )
        mirror.overrule(edited)
        return Proposal(message, [payload, *buffers])

    def _kept_at_zero(self, layout: Layout, steps: int) -> Iterator[TensorEdit]:
        """What the loop has masked up to its end stays zero, whatever the others' last steps do."""
        for entry in layout.trained:
            series = self._series.get(entry.name)
            if series and series.zeroed is not None and series.times > 1 and series.goes_on_at(steps):
                yield zeroing(entry.name, (series.zeroed & (layout.values(entry) == 0).cpu()).reshape(-1))

    def _is_edit(self, name: str, then: Tensor, now: Tensor, steps: int) -> bool:
        change, rounding = (now.float() - then.float()).abs_(), _ROUNDINGS * torch.finfo(now.dtype).eps
        noise = rounding * then.abs().float() + _ROUNDINGS * torch.finfo(torch.float32).eps * then.abs().max().float()
        is_zeroing = not now[change > 0].any()
        if not change.isfinite().all() or ((change <= noise).all() and not is_zeroing):  # a push tells of the former
            return False
        series, size = self._series.get(name), float(change.norm())
        if series is None or not series.goes_on_at(steps):
            series = self._series[name] = _Series(steps)
        series.step, series.times = steps, series.times + 1
        if is_zeroing:
            series.zeroed = (change > 0).cpu() | (False if series.zeroed is None else series.zeroed)
        if series.times >= _TIMES_TO_BE_ROUTINE and size <= _MOST_GROWTH * series.size:
            return False
        series.size = max(series.size, size) if series.times > 1 else 0.0
        return True


def _add_to_sketch(sketch: Tensor, name: str, change: Tensor) -> None:
    """Each weight goes to a place and a sign that a hash picks, which roughly keeps the angle between two changes."""
    for number, values in enumerate(change.split(_VALUES_AT_ONCE)):
        hashes = torch.arange(len(values)).add_((zlib.crc32(name.encode()) << 30) + number * _VALUES_AT_ONCE)
        for _ in range(2):
            hashes.mul_(0x5851F42D4C957F2D).bitwise_xor_(hashes >> 29)
        sketch.index_add_(0, (hashes >> 1) % SKETCH_WIDTH, values * (1 - 2 * (hashes & 1)))
