"""A worker's copy of the view, and the passes over it that can run beside a step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from gradwire.compression.delta import Delta
from gradwire.core.model.fragments import Fragment
from gradwire.core.tensors.checksum import Checksum, checksum_value
from gradwire.core.tensors.transfer import Readback
from gradwire.worker.sync.task_queue import TaskQueue

_MAX_UNCHECKED = 16  # updates; each holds its decoded values until it is added


class View:
    def __init__(self, weights: Tensor, passes: TaskQueue) -> None:
        """It keeps `weights`."""
        self._flat, self._passes = weights, passes
        self._checksum = Checksum(self._flat)
        self._unchecked: deque[tuple[Future[Readback], int]] = deque()

    @property
    def flat(self) -> Tensor:
        """With every update so far."""
        self._passes.wait()
        return self._flat

    def checksum(self) -> int:
        """Of all of it, worked out anew."""
        self._unchecked.clear()
        return checksum_value(self._passes.submit(self._checksum.refresh).result())

    def add(self, delta: Delta, fragment: Fragment, checksum: int) -> None:
        """`agrees` tells later whether the result has this checksum."""

        def add_and_sum() -> Readback:
            delta.add_to(self._flat[fragment.span])
            return self._checksum.refresh(fragment.span)

        self._unchecked.append((self._passes.submit(add_and_sum), checksum))

    def change(self, function: Callable[[Tensor], None], checksum: int) -> None:
        """As `add`, for any change of the whole vector."""

        def change_and_sum() -> Readback:
            function(self._flat)
            return self._checksum.refresh()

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
            for own, shared, out in zip(
                parts, self._flat[fragment.span].split(sizes), change.split(sizes), strict=True
            ):
                torch.sub(own, shared, out=out)
            return change

        return self._passes.submit(subtract)
