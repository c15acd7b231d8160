"""A decoded vector, kept compact on its device until it is added to something."""

import bisect
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.core.model.fragments import Shapes

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Doubles = NDArray[np.float64]
_Values = TypeVar("_Values", Tensor, Floats)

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

    @abstractmethod
    def norms(self, shapes: Shapes) -> Doubles:
        """The L2 norm of each tensor."""

    @abstractmethod
    def scaled(self, shapes: Shapes, factors: Doubles) -> "Delta":
        """Another, with each tensor times its factor."""

    @abstractmethod
    def dot(self, vector: Tensor) -> float: ...

    @abstractmethod
    def folded(self, width: int) -> Floats:
        """The sums of every `width`th value: a sketch that roughly keeps the angle between two deltas."""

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
        return float(self._norms_up_to((self.size,))[0])

    def dense(self) -> Tensor:
        values = torch.empty(self.size, dtype=torch.float32, device="cpu")
        for span, piece in self.placed():
            values[span] = piece
        return values

    def norms(self, shapes: Shapes) -> Doubles:
        return self._norms_up_to(_ends(shapes))

    def scaled(self, shapes: Shapes, factors: Doubles) -> Delta:
        def pieces() -> Iterator[Tensor]:
            return (part * factors[index] for index, part in _cut(self.pieces(), _ends(shapes)))

        return DenseDelta(self.size, pieces, self.tensors)

    def dot(self, vector: Tensor) -> float:
        return sum(float(vector[span] @ piece.to(vector.device)) for span, piece in self.placed())

    def folded(self, width: int) -> Floats:
        sums = np.zeros(2 * width, np.float32)
        for span, piece in self.placed():
            start, rest = span.start % width, len(piece) % width
            if len(piece) > rest:
                sums[start : start + width] += piece[: len(piece) - rest].view(-1, width).sum(0).cpu().numpy()
            sums[start : start + rest] += piece[len(piece) - rest :].cpu().numpy()
        return sums[:width] + sums[width:]

    def _norms_up_to(self, ends: tuple[int, ...]) -> Doubles:
        squares = [0.0] * len(ends)
        if not self.size:
            return np.array(squares)
        if is_on_host(self.tensors[0]):  # where NumPy slices and multiplies at a fraction of torch's cost
            with np.errstate(over="ignore"):
                for index, values in _cut((piece.numpy() for piece in self.pieces()), ends):
                    squares[index] += float(values.dot(values))
        else:
            owners, parts = zip(*((index, part @ part) for index, part in _cut(self.pieces(), ends)), strict=True)
            squares = np.bincount(owners, torch.stack(parts).tolist(), len(ends)).tolist()  # one wait for a GPU
        if not 1e-25 < sum(squares) < math.inf:
            squares = [0.0] * len(ends)
            for index, part in _cut(self.pieces(), ends):
                squares[index] += _norm(part) ** 2
        return np.sqrt(squares)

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

    def norms(self, shapes: Shapes) -> Doubles:
        if is_on_host(self.values):
            edges = self.indices.numpy().searchsorted((0, *_ends(shapes)))
            squares, has_values = np.zeros(len(shapes)), edges[:-1] < edges[1:]
            squares[has_values] = np.add.reduceat(np.square(self.values.numpy(), dtype=float), edges[:-1][has_values])
            return np.sqrt(squares)
        places = torch.searchsorted(self.indices, self.indices.new_tensor((0, *_ends(shapes))))
        sums = torch.nn.functional.pad(self.values.double().square_().cumsum_(0), (1, 0))
        norms: Doubles = np.sqrt(np.diff(sums[places].cpu().numpy()).clip(min=0))
        return norms

    def scaled(self, shapes: Shapes, factors: Doubles) -> Delta:
        owners = torch.searchsorted(self.indices.new_tensor(_ends(shapes)), self.indices, right=True)
        return SparseDelta(self.size, self.indices, self.values * self.values.new_tensor(factors)[owners])

    def dot(self, vector: Tensor) -> float:
        return float(vector[self.indices.to(vector.device)] @ self.values.to(vector.device))

    def folded(self, width: int) -> Floats:
        return self.values.new_zeros(width).scatter_add_(0, self.indices % width, self.values).cpu().numpy()


def is_on_host(tensor: Tensor) -> bool:
    """Whether to take the few shortcuts that only the CPU has."""
    return tensor.is_cpu


def chunk_size(tensor: Tensor) -> int:
    return CHUNK if is_on_host(tensor) else DEVICE_CHUNK


@functools.lru_cache(maxsize=16)
def _ends(shapes: Shapes) -> tuple[int, ...]:
    return tuple(itertools.accumulate(map(math.prod, shapes)))


def _cut(pieces: Iterable[_Values], ends: tuple[int, ...]) -> Iterator[tuple[int, _Values]]:
    """The pieces, cut where a tensor ends, each with the index of its tensor."""
    start = 0
    for piece in pieces:
        first, last = start, start + len(piece)
        while start < last:
            index = bisect.bisect_right(ends, start)
            stop = min(ends[index], last)
            yield index, piece[start - first : stop - first]
            start = stop


def _norm(values: Tensor) -> float:
    squares = float(values @ values)
    return math.sqrt(squares) if 1e-25 < squares < math.inf else float(values.cpu().double().norm())
