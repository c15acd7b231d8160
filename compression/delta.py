"""A decoded vector, kept compact on its device until it is added to something."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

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
    tensors: Sequence[Tensor]  # all that it holds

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

    def __init__(self, size: int, pieces: Callable[[], Iterable[Tensor]], tensors: Sequence[Tensor]) -> None:
        self.size = size
        self.pieces = pieces
        self.tensors = tensors

    def add_to(self, target: Tensor, alpha: float = 1.0) -> None:
        target = self._checked(target)
        for span, piece in self.placed():
            target[span].add_(piece.to(target.device), alpha=alpha)

    def norm(self) -> float:
        return math.hypot(*map(_norm, self.pieces()))

    def dense(self) -> Tensor:
        values = torch.empty(self.size, dtype=torch.float32, device="cpu")
        for span, piece in self.placed():
            values[span] = piece
        return values

    def placed(self) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for piece in self.pieces():
            yield slice(start, start + len(piece)), piece
            start += len(piece)


class SparseDelta(Delta):
    """Values at distinct, rising indices, and zero elsewhere."""

    def __init__(self, size: int, indices: Tensor, values: Tensor) -> None:
        self.size = size
        self.indices, self.values = self.tensors = indices, values

    def add_to(self, target: Tensor, alpha: float = 1.0) -> None:
        target = self._checked(target)
        indices, values = self.indices.to(target.device), self.values.to(target.device)
        if alpha != 1:
            values = values * alpha
        if is_on_host(target):
            target.scatter_add_(0, indices, values)
        else:  # CUDA's atomic addition flushes subnormals to zero
            target.scatter_(0, indices, target.gather(0, indices).add_(values))

    def norm(self) -> float:
        return _norm(self.values)

    def dense(self) -> Tensor:
        values = torch.zeros(self.size, dtype=torch.float32, device="cpu")
        self.add_to(values)
        return values


def is_on_host(tensor: Tensor) -> bool:
    """Whether to take the few shortcuts that only the CPU has."""
    return tensor.is_cpu


def chunk_size(tensor: Tensor) -> int:
    return CHUNK if is_on_host(tensor) else DEVICE_CHUNK


def _norm(values: Tensor) -> float:
    squares = float(values @ values)
    return math.sqrt(squares) if 1e-25 < squares < math.inf else float(values.cpu().double().norm())
