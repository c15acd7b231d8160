"""What a merge rule is: how the pushes of one round become one vector. rules.py lists the rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict

import torch
from torch import Tensor

from gradwire.compression.delta import Delta
from gradwire.core.plan import Plan


class Zeros:
    """Lends vectors of zeros, which must come back as zeros. Fresh ones would cost a page fault for each 4 kB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def take(self, size: int) -> Tensor:
        free = self._free[size]
        return free.pop() if free else torch.zeros(size, dtype=torch.float32, device=self._device)

    def give_back(self, vector: Tensor) -> None:
        self._free[len(vector)].append(vector)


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

    def release(self) -> None:  # noqa: B027 (few rules borrow anything)
        """Give back what was borrowed from `Zeros`."""
