"""Finds about the k largest magnitudes of a vector, in one pass where a sample predicts the threshold.

Magnitudes are compared by their bits, which sort as the floats do and put NaN and infinity above all others.
Those are therefore always selected, and only the selection needs checking for them.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradwire.compression import delta
from gradwire.compression.delta import DEVICE_CHUNK
from gradwire.core.tensors.transfer import current_stream, to_device, to_host

MAGNITUDE_BITS = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000
SAMPLE_HITS = 400  # sampled values above the threshold; the count then varies by about 5%
MAX_SAMPLE = 1 << 16
TOLERANCE = 0.25  # how far the count may be from the one asked for
_HOST_CHUNK = 1 << 17


def select_largest(vector: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rising indices and their values, on the vector's device: about `count`, or every non-zero value if fewer."""
    bits = vector.view(torch.int32)
    for threshold in _thresholds(bits, count):
        indices, selected = _collect(bits, threshold, count)
        if len(indices) >= (1 - TOLERANCE) * count:
            break
    return indices, selected.view(torch.float32)


def _scan_with_numpy(chunk: Tensor, threshold: int, start: int) -> tuple[Tensor, Tensor]:
    """On the CPU, torch's comparison and `nonzero` are several times slower."""
    bits = chunk.numpy()
    (indices,) = ((bits & MAGNITUDE_BITS) >= threshold).nonzero()
    selected = bits.take(indices, mode="wrap")
    indices += start
    return torch.from_numpy(indices), torch.from_numpy(selected)


def _scan_with_torch(chunk: Tensor, threshold: int, start: int) -> tuple[Tensor, Tensor]:
    indices = ((chunk & MAGNITUDE_BITS) >= threshold).nonzero().view(-1)
    return indices + start, chunk.gather(0, indices)


def _thresholds(bits: Tensor, count: int) -> list[int]:
    """Thresholds to try in turn. The last lets every non-zero value through."""
    size = len(bits)
    if count >= size:
        return [1]
    sample_size = min(size, MAX_SAMPLE, max(4096, SAMPLE_HITS * size // count))
    places = _sample_indices(size, sample_size, bits.device, current_stream(bits.device))
    sample = to_host(bits.gather(0, places)).numpy() & MAGNITUDE_BITS
    hits = max(1, round(sample_size * count / size))
    generous = max(0, sample_size - 3 * hits - 8)
    sample.partition(generous)
    top = np.sort(sample[generous:])
    return sorted({1, *(min(max(1, int(guess)), INFINITY_BITS) for guess in (top[0], top[-hits]))}, reverse=True)


@lru_cache(maxsize=32)
def _sample_indices(size: int, sample_size: int, device: torch.device, _stream: object) -> Tensor:
    """One index at random from each of equal stretches: a fixed stride could fall in step with a matrix's rows."""
    edges = np.arange(sample_size + 1, dtype=np.int64) * size // sample_size
    return to_device(torch.from_numpy(np.random.default_rng(0).integers(edges[:-1], edges[1:])), device)


def _collect(bits: Tensor, threshold: int, count: int) -> tuple[Tensor, Tensor]:
    """What reaches the threshold. A surplus is trimmed on the way, so ties cannot fill the memory."""
    scan, step = (_scan_with_numpy, _HOST_CHUNK) if delta.is_on_host(bits) else (_scan_with_torch, 4 * DEVICE_CHUNK)
    found: list[tuple[Tensor, Tensor]] = []
    held = 0
    for start in range(0, max(1, len(bits)), step):
        found.append(scan(bits[start : start + step], threshold, start))
        held += len(found[-1][0])
        if held > 2 * count:
            indices, selected, least = _trimmed(*_joined(found), count)
            found, held, threshold = [(indices, selected)], count, min(least + 1, INFINITY_BITS)
    return _trimmed(*_joined(found), count)[:2] if held > (1 + TOLERANCE) * count else _joined(found)


def _joined(found: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    indices, selected = zip(*found, strict=True)
    return found[0] if len(found) == 1 else (torch.cat(indices), torch.cat(selected))


def _trimmed(indices: Tensor, selected: Tensor, count: int) -> tuple[Tensor, Tensor, int]:
    """The `count` largest, in order, and the bits of the least of them."""
    magnitudes = selected & MAGNITUDE_BITS
    least = magnitudes.topk(count, sorted=False).values.min()
    above, tied = magnitudes > least, magnitudes == least
    kept = (above | (tied & (tied.cumsum(0) <= count - above.sum()))).nonzero().view(-1)
    return indices.gather(0, kept), selected.gather(0, kept), int(least)
