"""What a merge rule is: how the pushes of one round become one vector. rules.py lists the rules."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from gradwire.compression.delta import Delta
from gradwire.core.plan import Plan
from gradwire.core.tensors.checksum import BLOCK
from gradwire.core.tensors.spool import Spool


class Zeros:
    """Lends vectors of zeros, which must come back as zeros. Fresh ones would cost a page fault for each 4 kB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Tensor] = []

    def take(self, size: int) -> Tensor:
        """Fragments differ by a block at most, and so share their vectors."""
        fitting = (index for index, each in enumerate(self._free) if size <= len(each) <= size + 2 * BLOCK)
        if (found := next(fitting, None)) is not None:
            return self._free.pop(found)[:size]
        return torch.zeros(size + BLOCK * (size >= BLOCK), dtype=torch.float32, device=self._device)[:size]

    def give_back(self, vector: Tensor) -> None:
        self._free.append(vector if vector._base is None else vector._base)


class Merge(ABC):
    """One round's. It gets each push by `add`, then one call of `add_to` or `as_vector`, then `release`."""

    def __init__(self, plan: Plan, size: int, zeros: Zeros) -> None:
        self.weights: list[float] = []  # of the pushes so far
        self._plan, self._size, self._zeros = plan, size, zeros

    @staticmethod
    def suits(plan: Plan) -> bool:
        return True

    @abstractmethod
    def add(self, delta: Delta, weight: float, sender: str) -> None: ...

    @abstractmethod
    def as_vector(self) -> Tensor: ...

    def add_to(self, target: Tensor, rate: float = 1.0) -> None:
        target.add_(self.as_vector(), alpha=rate)

    @property
    def nbytes(self) -> int:
        """That `park` would free."""
        return 0

    def park(self, spool: Spool) -> None:  # noqa: B027
        """Keep what it has on disk, until it is next used."""

    def release(self) -> None:  # noqa: B027 (few rules borrow anything)
        """Give back what was borrowed from `Zeros`."""
