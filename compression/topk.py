"""`topk`: the largest values only, each as a sign and one of four magnitudes."""

import math
import struct
from bisect import bisect_right
from itertools import pairwise

import numpy as np
from torch import Tensor

from gradwire.compression.codec import FLOAT_MAX, Buffer, Bytes, Codec, Reader, Shapes, checked_vector, total_size
from gradwire.compression.delta import Delta, Floats, SparseDelta
from gradwire.compression.rice import read_indices, read_planes, write_indices, write_planes
from gradwire.compression.selection import select_largest
from gradwire.core.errors import PeerError

GROUP = 1 << 15  # values that share bins and a Rice parameter; their temporaries fit the cache
COUNT = struct.Struct("<Q")
OUTLIER_COUNT = struct.Struct("<H")
BINS = 4
CODE_BITS = 3  # the bin, and above it the sign


class TopK(Codec):
    name = "topk"
    tag = 7

    def __init__(self, density: float = 0.05) -> None:
        self.density = density
        self.spec = f"{self.name}:{density!r}"

    @classmethod
    def from_argument(cls, argument: str) -> Codec:
        try:
            density = float(argument)
        except ValueError:
            density = math.nan
        if not 0 < density <= 1:
            raise ValueError("the density must be above 0 and at most 1, as in topk:0.05")
        return cls(density)

    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        index_bits = max(1.0, 1.47 - math.log2(self.density) - self.density)
        return self.density * (CODE_BITS + index_bits) / 8

    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        return self._write_with_delta(vector)[0]

    def encode_with_delta(self, vector: Tensor, shapes: Shapes) -> tuple[bytes, Delta]:
        parts, delta = self._write_with_delta(checked_vector(vector, shapes))
        return self._payload(parts, shapes), delta

    def _write_with_delta(self, vector: Tensor) -> tuple[list[Buffer], Delta]:
        indices, values = select_largest(vector, max(1, round(self.density * len(vector))))
        groups = [(indices[at : at + GROUP], values[at : at + GROUP]) for at in range(0, len(indices), GROUP)]
        parts: list[Buffer] = [COUNT.pack(len(indices))]
        first = 0
        for group_indices, group_values in groups:
            parts += write_indices(group_indices, first)
            parts += _write_and_round(group_values)
            first = int(group_indices[-1]) + 1
        return parts, SparseDelta(len(vector), groups)

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes) -> Delta:
        size = total_size(shapes)
        (count,) = reader.fields(COUNT)
        if count > size:
            raise PeerError(f"the payload has {count} values for {size} weights")
        groups = []
        first = 0
        for start in range(0, count, GROUP):
            indices = read_indices(reader, min(GROUP, count - start), first, size)
            groups.append((indices, _read_values(reader, len(indices))))
            first = int(indices[-1]) + 1
        return SparseDelta(size, groups)


def _write_and_round(values: Floats) -> list[Buffer]:
    """Encode the values, and overwrite them with what they decode to."""
    magnitudes = np.abs(values)
    sample = np.sort(magnitudes[:: len(values) // 256 | 1])
    cutoff = _outlier_cutoff(magnitudes, sample)
    outliers = np.flatnonzero(magnitudes > cutoff)
    exact = values[outliers]
    magnitudes[outliers] = 0

    codes = np.zeros(len(values), np.uint8)
    reaching = [len(values) - len(outliers)]
    for edge in _bin_edges(sample[sample <= cutoff]):
        above = magnitudes > edge
        reaching.append(int(np.count_nonzero(above)))
        codes += above.view(np.uint8)
    counts = [max(1, here - higher) for here, higher in pairwise([*reaching, 0])]
    means = (np.bincount(codes, magnitudes, BINS) / counts).astype(np.float32)
    codes += np.signbit(values).view(np.uint8) * np.uint8(BINS)

    _look_up(means, codes, values)
    values[outliers] = exact
    return [
        means.tobytes(),
        *write_planes(codes, CODE_BITS),
        OUTLIER_COUNT.pack(len(outliers)),
        outliers.astype(np.uint16).tobytes(),
        exact.tobytes(),
    ]


def _read_values(reader: Reader, count: int) -> Floats:
    means = reader.array(np.float32, BINS)
    codes = read_planes(reader, count, CODE_BITS)
    outliers = reader.array(np.uint16, *reader.fields(OUTLIER_COUNT))
    exact = reader.array(np.float32, len(outliers))
    if not (np.isfinite(means).all() and np.isfinite(exact).all()):
        raise PeerError("the payload holds NaN or infinity")
    if len(outliers) and (outliers[-1] >= count or (outliers[1:] <= outliers[:-1]).any()):
        raise PeerError("the payload's outliers are repeated or out of range")
    values = np.empty(count, np.float32)
    _look_up(means, codes, values)
    values[outliers] = exact
    return values


def _look_up(means: Floats, codes: Bytes, values: Floats) -> None:
    np.concatenate([means, -means]).take(codes, out=values, mode="wrap")


def _outlier_cutoff(magnitudes: Floats, sample: Floats) -> float:
    """Magnitudes above this travel as fp32: a few huge ones would otherwise use up the bins, and still be far off."""
    cutoff = min(3 * float(sample[len(sample) * 31 // 32 - 1]), FLOAT_MAX)
    most = len(magnitudes) // 16 + 1
    if np.count_nonzero(magnitudes > cutoff) > most:  # the sample misled
        return float(np.partition(magnitudes, -most - 1)[-most - 1])
    return cutoff


def _bin_edges(sample: Floats) -> list[float]:
    """Lloyd's algorithm on sorted magnitudes, in plain Python, which is faster at this size."""
    points: list[float] = sample.tolist()
    sums: list[float] = [0.0, *np.cumsum(sample, dtype=np.float64).tolist()]
    low, high = points[0] or 2.0**-149, points[-1]  # zero only where the CPU is set to flush subnormals
    edges = [low * (high / low) ** (edge / BINS) for edge in range(1, BINS)]
    for _ in range(4):
        cuts = [0, *(bisect_right(points, edge) for edge in edges), len(points)]
        centres = [
            (sums[stop] - sums[start]) / (stop - start) if stop > start else floor
            for (start, stop), floor in zip(pairwise(cuts), [low, *edges], strict=True)
        ]
        edges = sorted(min((left + right) / 2, high) for left, right in pairwise(centres))
    return edges
