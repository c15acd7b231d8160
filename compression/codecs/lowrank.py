"""`lowrank`: each matrix as a sum of a few outer products, and everything else as `int8`."""

import math
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.compression.codec import FLOAT_MAX, Buffer, Codec, Reader, Shapes, finite_peak, total_size
from gradwire.compression.codecs.integer import Int8
from gradwire.compression.delta import Delta, DenseDelta, chunk_size
from gradwire.core.errors import PeerError
from gradwire.core.tensors.transfer import to_device

RANK = struct.Struct("<H")
MAX_RANK = 1024
ITERATIONS = 3
TOP_LEVEL = 32767
MAX_AMPLITUDE = FLOAT_MAX / 2  # of a matrix's components together, so that their sum is finite
MIN_PEAK = 2.0**-120  # below this, rounding to subnormals could add more error than the factors remove


class Stretch(NamedTuple):
    """A matrix to factor or, where `rows` is 0, neighbouring tensors that are smaller as int8."""

    size: int
    rows: int


class LowRank(Codec):
    name = "lowrank"
    tag = 8

    def __init__(self, rank: int = 4) -> None:
        self.rank = rank
        self.spec = f"{self.name}:{rank}"

    @classmethod
    def from_argument(cls, argument: str) -> Codec:
        if not (argument.isdecimal() and 1 <= int(argument) <= MAX_RANK):
            raise ValueError(f"the rank must be a whole number from 1 to {MAX_RANK}, as in lowrank:4")
        return cls(int(argument))

    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        """Without shapes, the figure for a 256 by 256 matrix."""
        shapes = shapes or ((256, 256),)
        return sum(
            _factor_bytes(rows, size // rows, self.rank) if rows else size * Int8().bytes_per_weight()
            for size, rows in _stretches(shapes, self.rank)
        ) / max(1, total_size(shapes))

    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        parts: list[Buffer] = [RANK.pack(self.rank)]
        start = 0
        for size, rows in _stretches(shapes, self.rank):
            values = vector[start : start + size]
            parts += _write_matrix(values.view(rows, -1), self.rank) if rows else Int8().write(values, ((size,),))
            start += size
        return parts

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes, device: torch.device) -> Delta:
        (rank,) = reader.fields(RANK)
        if not 1 <= rank <= MAX_RANK:
            raise PeerError(f"the payload's rank, {rank}, is out of range")
        parts = [
            _read_matrix(reader, rows, size // rows, rank, device) if rows else Int8.read(reader, ((size,),), device)
            for size, rows in _stretches(shapes, rank)
        ]
        tensors = [tensor for part in parts for tensor in part.tensors]
        return DenseDelta(total_size(shapes), lambda: (piece for part in parts for piece in part.pieces()), tensors)


def _factor_bytes(rows: int, columns: int, rank: int) -> int:
    return rank * (4 + 2 * (rows + columns))


@lru_cache(maxsize=16)
def _stretches(shapes: Shapes, rank: int) -> tuple[Stretch, ...]:
    stretches: list[Stretch] = []
    for shape in shapes:
        size = math.prod(shape)
        rows = next((length for length in shape if length > 1), 1)
        if size and _factor_bytes(rows, size // rows, rank) < size:
            stretches.append(Stretch(size, rows))
        elif stretches and not stretches[-1].rows:
            stretches[-1] = Stretch(stretches[-1].size + size, 0)
        else:
            stretches.append(Stretch(size, 0))
    return tuple(stretches)


def _write_matrix(matrix: Tensor, rank: int) -> list[Buffer]:
    rows, columns = matrix.shape
    peak = finite_peak(matrix)
    if peak < MIN_PEAK:
        return [bytes(_factor_bytes(rows, columns, rank))]
    left, right = _factor(matrix, rank, peak)
    (left_codes, left_peaks), (right_codes, right_peaks) = _quantise(left), _quantise(right)
    amplitudes = left_peaks * right_peaks * (32768 / TOP_LEVEL) ** 2
    amplitudes *= 0.99 * MAX_AMPLITUDE / max(amplitudes.sum(), 0.99 * MAX_AMPLITUDE)
    return [amplitudes.astype(np.float32).tobytes(), left_codes.tobytes(), right_codes.tobytes()]


def _factor(matrix: Tensor, rank: int, peak: float) -> tuple[Tensor, Tensor]:
    """Orthonormal columns near the leading singular vectors, and the matrix's projection on them."""
    gain = min(max(1 / peak, 2.0**-100), 2.0**100)  # on the thin factor, it keeps products in range without a copy

    def times(wide: Tensor, thin: Tensor) -> Tensor:
        with torch.autocast("cuda" if wide.is_cuda else "cpu", enabled=False):
            return ((thin.T * gain).float().to(wide.device) @ wide.T).T.cpu().double() / gain

    # Seeded by the data: a fixed start would never find a remainder that is orthogonal to it.
    seed = zlib.crc32(matrix.view(-1)[:: matrix.numel() // 64].cpu().numpy().tobytes() + struct.pack("<f", peak))
    right = torch.from_numpy(np.random.default_rng(seed).standard_normal((matrix.shape[1], rank)))
    for _ in range(ITERATIONS):
        left = torch.linalg.qr(times(matrix, torch.linalg.qr(right).Q)).Q
        right = times(matrix.T, left)
    return left, right


def _quantise(factor: Tensor) -> tuple[NDArray[np.int16], NDArray[np.float64]]:
    components = np.ascontiguousarray(factor.numpy().T)
    peaks = np.abs(components).max(axis=1)
    return np.rint(components / np.where(peaks, peaks, 1)[:, None] * TOP_LEVEL).astype(np.int16), peaks


def _read_matrix(reader: Reader, rows: int, columns: int, rank: int, device: torch.device) -> DenseDelta:
    amplitudes = reader.array(np.float32, rank)
    if not (amplitudes >= 0).all() or math.fsum(amplitudes.tolist()) > MAX_AMPLITUDE:
        raise PeerError("the lowrank payload has an amplitude out of range")
    left = reader.array(np.int16, rank * rows).reshape(rank, rows) * np.float32(2**-15) * amplitudes[:, None]
    right = reader.array(np.int16, rank * columns).reshape(rank, columns) * np.float32(2**-15)
    factors = [to_device(torch.from_numpy(factor), device) for factor in (left, right)]
    return DenseDelta(rows * columns, partial(_outer_sums, *factors), factors)


def _outer_sums(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """Separate multiplications and additions in a fixed order: a matrix product's bits depend on the machine."""
    step = max(1, chunk_size(right) // right.shape[1])
    for start in range(0, left.shape[1], step):
        products = map(torch.mul, left[:, start : start + step, None], right)
        total = next(products)
        for product in products:
            total += product
        yield total.view(-1)
