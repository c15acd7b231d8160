"""A decoded vector, kept compact until it is added to something."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

CHUNK = 1 << 16  # weights handled at once on the CPU, so that temporaries stay in its cache
DEVICE_CHUNK = 1 << 22  # a GPU needs long kernels to hide the cost of each launch and copy


class Delta(ABC):
    """What a payload decodes to: `size` finite fp32 values."""

    size: int

    @abstractmethod
    def add_to(self, target: Tensor, alpha: float = 1.0) -> None:
        """Add `alpha` times this to a flat fp32 tensor. With alpha 1 or -1, each weight gets one IEEE addition."""

    @abstractmethod
    def norm(self) -> float:
        """The L2 norm."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The values, as a new tensor on the CPU."""

    def _checked(self, target: Tensor) -> Tensor:
        if target.shape != (self.size,) or target.dtype != torch.float32:
            raise ValueError(f"expected a flat fp32 tensor of {self.size}, got {target.dtype} {tuple(target.shape)}")
        return target.detach()


class DenseDelta(Delta):
    """Expanded piece by piece on each use, which spares a model-sized buffer."""

    def __init__(self, size: int, pieces: Callable[[], Iterable[Floats]]) -> None:
        self.size = size
        self.pieces = pieces

    def add_to(self, target: Tensor, alpha: float = 1.0) -> None:
        target = self._checked(target)
        for span, piece in self._placed():
            target[span].add_(piece.to(target.device), alpha=alpha)

    def norm(self) -> float:
        return math.sqrt(sum(map(_sum_of_squares, self.pieces())))

    def dense(self) -> Tensor:
        values = torch.empty(self.size, dtype=torch.float32, device="cpu")
        for span, piece in self._placed():
            values[span] = piece
        return values

    def _placed(self) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for piece in self.pieces():
            yield slice(start, start + piece.size), torch.from_numpy(piece)
            start += piece.size


class SparseDelta(Delta):
    """Groups of values at distinct indices, and zero elsewhere."""

    def __init__(self, size: int, groups: list[tuple[Indices, Floats]]) -> None:
        self.size = size
        self.groups = groups

    def add_to(self, target: Tensor, alpha: float = 1.0) -> None:
        target = self._checked(target)
        for group in self.groups:
            indices, values = (torch.from_numpy(array).to(target.device) for array in group)
            if alpha != 1:
                values = values * alpha
            if target.is_cpu:
                target.scatter_add_(0, indices, values)
            else:  # CUDA's atomic addition flushes subnormals to zero
                target[indices] += values

    def norm(self) -> float:
        return math.sqrt(sum(_sum_of_squares(values) for _, values in self.groups))

    def dense(self) -> Tensor:
        values = torch.zeros(self.size, dtype=torch.float32, device="cpu")
        self.add_to(values)
        return values


def _sum_of_squares(values: Floats) -> float:
    with np.errstate(over="ignore", under="ignore"):
        total = float(np.einsum("i,i", values, values))
    if 1e-25 < total < math.inf:
        return total
    return float(np.einsum("i,i", values, values, dtype=np.float64))
