"""Finds about the k largest magnitudes of a vector, in one pass where a sample predicts the threshold.

Magnitudes are compared by their bits, which sort as the floats do and put NaN and infinity above all others.
Those are therefore always selected, and only the selection needs checking for them.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.compression.codec import NonFiniteError, chunk_size
from gradwire.compression.delta import Floats, Indices

MAGNITUDE_BITS = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000
SAMPLE_HITS = 400  # sampled values above the threshold; the count then varies by about 5%
MAX_SAMPLE = 1 << 16
TOLERANCE = 0.25  # how far the count may be from the one asked for

Bits = NDArray[np.int32]
Scan = Callable[[Tensor, int], tuple[Indices, Bits]]


def scan_with_numpy(chunk: Tensor, threshold: int) -> tuple[Indices, Bits]:
    bits = chunk.numpy()
    indices = _true_indices((bits & MAGNITUDE_BITS) >= threshold)
    return indices, bits.take(indices, mode="wrap")


def _true_indices(mask: NDArray[np.bool_]) -> Indices:
    # Below a density of 10%, NumPy's nonzero mispredicts a branch per hit. Without its all-false words, a mask is
    # both shorter and above that density.
    if len(mask) % 8 or not 0.006 < np.count_nonzero(mask) / len(mask) <= 0.1:
        return mask.nonzero()[0]
    words = mask.view(np.uint64)
    (occupied,) = (words != 0).nonzero()
    indices: Indices = words.take(occupied, mode="wrap").view(np.bool_).nonzero()[0]
    occupied -= np.arange(len(occupied))
    occupied <<= 3  # now the number of entries dropped before each word
    indices += occupied.take(indices >> 3, mode="wrap")
    return indices


def scan_with_torch(chunk: Tensor, threshold: int) -> tuple[Indices, Bits]:
    indices = ((chunk & MAGNITUDE_BITS) >= threshold).nonzero().view(-1)
    return indices.cpu().numpy(), chunk[indices].cpu().numpy()


def select_largest(vector: Tensor, count: int, scan: Scan | None = None) -> tuple[Indices, Floats]:
    """Rising indices and their values: about `count` of them, or every non-zero value if there are fewer."""
    scan = scan or (scan_with_numpy if vector.is_cpu else scan_with_torch)
    bits = vector.view(torch.int32)
    for threshold in _thresholds(bits, count):
        indices, selected = _collect(bits, threshold, count, scan)
        if len(indices) >= (1 - TOLERANCE) * count:
            break
    values = selected.view(np.float32)
    if not np.isfinite(values).all():
        raise NonFiniteError
    return indices, values


def _thresholds(bits: Tensor, count: int) -> list[int]:
    """Thresholds to try in turn. The last lets every non-zero value through."""
    size = len(bits)
    if count >= size:
        return [1]
    sample_size = min(size, MAX_SAMPLE, max(4096, SAMPLE_HITS * size // count))
    sample = bits.index_select(0, _sample_indices(size, sample_size).to(bits.device)).cpu().numpy() & MAGNITUDE_BITS
    hits = max(1, round(sample_size * count / size))
    generous = max(0, sample_size - 3 * hits - 8)
    sample.partition(generous)
    top = np.sort(sample[generous:])
    return sorted({1, *(min(max(1, int(guess)), INFINITY_BITS) for guess in (top[0], top[-hits]))}, reverse=True)


@lru_cache(maxsize=8)
def _sample_indices(size: int, sample_size: int) -> Tensor:
    """One index at random from each of equal stretches: a fixed stride could fall in step with a matrix's rows."""
    edges = np.arange(sample_size + 1, dtype=np.int64) * size // sample_size
    return torch.from_numpy(np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def _collect(bits: Tensor, threshold: int, count: int, scan: Scan) -> tuple[Indices, Bits]:
    """What reaches the threshold. A surplus is trimmed on the way, so ties cannot fill the memory."""
    step = chunk_size(bits)
    capacity = min(len(bits), 2 * count + step)
    indices, selected = np.empty(capacity, np.int64), np.empty(capacity, np.int32)
    held = 0
    for start in range(0, len(bits), step):
        found, found_bits = scan(bits[start : start + step], threshold)
        np.add(found, start, out=indices[held : held + len(found)])
        selected[held : held + len(found)] = found_bits
        held += len(found)
        if held > 2 * count:
            threshold = min(_trim(indices[:held], selected[:held], count) + 1, INFINITY_BITS)
            held = count
    if held > (1 + TOLERANCE) * count:
        _trim(indices[:held], selected[:held], count)
        held = count
    return indices[:held], selected[:held]


def _trim(indices: Indices, selected: Bits, count: int) -> int:
    """Move the `count` largest to the front, in order, and return the bits of the least of them."""
    magnitudes = selected & MAGNITUDE_BITS
    least = int(np.partition(magnitudes, -count)[-count])
    keep = magnitudes > least
    keep[np.flatnonzero(magnitudes == least)[: count - np.count_nonzero(keep)]] = True
    kept = np.flatnonzero(keep)
    indices[:count], selected[:count] = indices[kept], selected[kept]
    return least
