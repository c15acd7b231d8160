"""A worker's copy of the view, and the passes over it that can run beside a step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from gradwire.compression.delta import Delta
from gradwire.compression.shards import cut
from gradwire.core.model.fragments import Fragment
from gradwire.core.tensors.checksum import checksum_value
from gradwire.core.tensors.transfer import Readback
from gradwire.core.tensors.vector import Vector
from gradwire.worker.sync.task_queue import TaskQueue

_MAX_UNCHECKED = 16  # updates; each holds its decoded values until it is added

SumUp = Callable[[Tensor, Fragment], Readback]  # the checksum, given the new values of one fragment


class View:
    def __init__(self, vector: Vector, parts: Sequence[Fragment], sum_up: SumUp, passes: TaskQueue) -> None:
        """It works on one of the `parts` at a time."""
        self._vector, self._parts, self._sum_up, self._passes = vector, parts, sum_up, passes
        self._unchecked: deque[tuple[Future[Readback], int]] = deque()

    def read(self, span: slice) -> Tensor:
        """With every update so far. The result must not be changed, and lasts until the next call."""
        self._passes.wait()
        return self._vector.read(span)

    def write(self, span: slice, values: Tensor) -> None:
        """Call `checksum` after the last."""
        self._passes.wait()
        self._vector.write(span, values)

    def move(self, vector: Vector, passes: TaskQueue) -> None:
        for part in self._parts:
            vector.write(part.span, self.read(part.span))
        self._vector, self._passes = vector, passes

    def checksum(self) -> int:
        """Of all of it, worked out anew."""
        self._unchecked.clear()
        return checksum_value(self._passes.submit(self._sum_up_all).result())

    def add(self, delta: Delta, fragment: Fragment, checksum: int) -> None:
        """`agrees` tells later whether the result has this checksum."""
        parts = self._parts if fragment.index is None else [fragment]

        def add_and_sum() -> Readback:
            deltas = cut(delta, [part.size for part in parts]) if len(parts) > 1 else [delta]
            for part, added in zip(parts, deltas, strict=True):
                with self._vector.changing(part.span) as values:
                    added.add_to(values)
                    sums = self._sum_up(values, part)
            return sums

        self._unchecked.append((self._passes.submit(add_and_sum), checksum))

    def change(self, changes: Iterable[tuple[slice, Callable[[Tensor], None]]], checksum: int) -> None:
        """As `add`, for any change of some spans."""

        def change_and_sum() -> Readback:
            for span, change in changes:
                with self._vector.changing(span) as values:
                    change(values)
            return self._sum_up_all()

        self._unchecked.append((self._passes.submit(change_and_sum), checksum))

    def agrees(self, wait: bool = False) -> bool:
        """Whether the checksums that have come since the last call were right."""
        while self._unchecked:
            sums, expected = self._unchecked[0]
            if not (wait or len(self._unchecked) > _MAX_UNCHECKED or (sums.done() and sums.result().has_arrived)):
                break
            self._unchecked.popleft()
            if checksum_value(sums.result()) != expected:
                self._unchecked.clear()
                return False
        return True

    def subtract_from(self, parts: Sequence[Tensor], fragment: Fragment, room: Tensor) -> Future[Tensor]:
        """`parts` make up the fragment, and must not change until this is done."""

        def subtract() -> Tensor:
            change, sizes = room[: fragment.size], [len(part) for part in parts]
            view = self._vector.read(fragment.span)
            for own, shared, out in zip(parts, view.split(sizes), change.split(sizes), strict=True):
                torch.sub(own, shared, out=out)
            return change

        return self._passes.submit(subtract)

    def _sum_up_all(self) -> Readback:
        for part in self._parts:
            sums = self._sum_up(self._vector.read(part.span), part)
        return sums
