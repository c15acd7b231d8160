"""`topk`: the largest values only, each as a sign and one of four magnitudes."""

import math
import struct
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.compression.codec import (
    FLOAT_MAX,
    Buffer,
    Codec,
    Reader,
    Shapes,
    checked_vector,
    finite_peak,
    total_size,
)
from gradwire.compression.delta import Delta, Floats, Indices, SparseDelta
from gradwire.compression.rice import read_indices, read_planes, write_indices, write_planes
from gradwire.compression.selection import select_largest
from gradwire.core.errors import PeerError
from gradwire.core.tensors.transfer import to_device, to_host

GROUP = 1 << 15  # indices that share a Rice parameter; their temporaries fit the cache
COUNTS = struct.Struct("<QQ")  # of values, and of outliers among them
BINS = 4
CODE_BITS = 3  # the bin, and above it the sign
_SAMPLE = 1024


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
        """Five bytes a value cross to the host, where they are entropy-coded."""
        indices, values = select_largest(vector, max(1, round(self.density * len(vector))))
        if not len(indices):
            return [COUNTS.pack(0, 0)], SparseDelta(len(vector), indices, values)
        codes, means, outliers = _quantise(values)
        exact = values.gather(0, outliers)
        parts: list[Buffer] = [COUNTS.pack(len(indices), len(outliers)), means.tobytes()]
        parts += write_planes(to_host(codes).numpy(), CODE_BITS)
        parts += _write_rising(indices, len(vector))
        parts += [*_write_rising(outliers, len(indices)), to_host(exact).numpy().tobytes()]
        return parts, SparseDelta(len(vector), indices, _expand(codes, means, outliers, exact))

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes, device: torch.device) -> Delta:
        size = total_size(shapes)
        count, outlier_count = reader.fields(COUNTS)
        if not outlier_count <= count <= size:
            raise PeerError(f"the payload has {count} values and {outlier_count} outliers for {size} weights")
        if not count:
            return SparseDelta(size, torch.empty(0, dtype=torch.int64, device=device), torch.empty(0, device=device))
        means = reader.array(np.float32, BINS)
        codes = to_device(torch.from_numpy(read_planes(reader, count, CODE_BITS)), device)
        indices = _read_rising(reader, count, size, device)
        outliers = _read_rising(reader, outlier_count, count, device)
        exact = reader.array(np.float32, outlier_count)
        if not (np.isfinite(means).all() and np.isfinite(exact).all()):
            raise PeerError("the payload holds NaN or infinity")
        return SparseDelta(size, indices, _expand(codes, means, outliers, to_device(torch.from_numpy(exact), device)))


def _quantise(values: Tensor) -> tuple[Tensor, Floats, Tensor]:
    """Each value's code, each bin's mean, and the places of the values that travel as fp32."""
    finite_peak(values)
    magnitudes = values.abs()
    sample = np.sort(to_host(magnitudes[:: len(values) // _SAMPLE | 1]).numpy())
    # A few huge values would otherwise use up the bins, and still be far off.
    cutoff = min(3 * float(sample[len(sample) * 31 // 32 - 1]), FLOAT_MAX)
    outliers = (magnitudes > cutoff).nonzero().view(-1)
    if len(outliers) > (most := len(values) // 16 + 1):  # the sample misled
        cutoff = float(magnitudes.topk(most + 1, sorted=False).values.min())
        outliers = (magnitudes > cutoff).nonzero().view(-1)
    edges, means = _bins(sample[sample <= cutoff].astype(np.float64))
    codes = values.signbit().view(torch.uint8) * BINS
    for edge in edges:
        codes += (magnitudes > edge).view(torch.uint8)
    return codes, means, outliers


def _bins(sample: NDArray[np.float64]) -> tuple[list[float], Floats]:
    """Lloyd's algorithm on sorted magnitudes: the edges between the bins, and their centres."""
    sums = [0.0, *sample.cumsum().tolist()]
    low, high = float(sample[0]) or 2.0**-149, float(sample[-1])  # zero only where the CPU flushes subnormals
    edges = [low * (high / low) ** (edge / BINS) for edge in range(1, BINS)]
    for _ in range(4):
        cuts = [0, *sample.searchsorted(edges, "right").tolist(), len(sample)]
        centres = sorted(
            min(high, (sums[stop] - sums[start]) / (stop - start) if stop > start else floor)
            for start, stop, floor in zip(cuts, cuts[1:], [low, *edges], strict=False)
        )
        edges = [(left + right) / 2 for left, right in pairwise(centres)]
    return edges, np.array(centres, np.float32)


def _expand(codes: Tensor, means: Floats, outliers: Tensor, exact: Tensor) -> Tensor:
    levels = to_device(torch.from_numpy(np.concatenate([means, -means])), codes.device)
    return levels.index_select(0, codes.int()).scatter_(0, outliers, exact)


def _index_type(size: int) -> torch.dtype:
    return torch.int32 if size <= 2**30 else torch.int64


def _write_rising(indices: Tensor, size: int) -> list[Buffer]:
    on_host = to_host(indices.to(_index_type(size))).numpy()
    parts: list[Buffer] = []
    for start in range(0, len(on_host), GROUP):
        parts += write_indices(on_host[start : start + GROUP], int(on_host[start - 1]) + 1 if start else 0)
    return parts


def _read_rising(reader: Reader, count: int, size: int, device: torch.device) -> Tensor:
    groups: list[Indices] = []
    for start in range(0, count, GROUP):
        groups.append(read_indices(reader, min(GROUP, count - start), int(groups[-1][-1]) + 1 if start else 0, size))
    indices = torch.from_numpy(np.concatenate(groups)) if groups else torch.empty(0, dtype=torch.int64)
    return indices if device.type == "cpu" else to_device(indices.to(_index_type(size)), device).long()
