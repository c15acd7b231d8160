"""Rice coding of rising indices. Quotients and remainders are separate streams, so both vectorise."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.compression.codec import Buffer, Reader, byte_view
from gradwire.compression.delta import Indices
from gradwire.core.errors import PeerError

HEADER = struct.Struct("<BI")  # bits in a remainder, bytes of quotients
MAX_WIDTH = 40  # enough for 2**40 weights, and keeps the decoder's sums within 64 bits


def write_planes(numbers: NDArray[Any], width: int) -> list[Buffer]:
    """The low `width` bits of each number, one bit of all of them at a time."""
    parts: list[Buffer] = []
    for shift in range(0, width, 8):
        low = (numbers >> shift if shift else numbers).astype(np.uint8, copy=False)
        parts += (byte_view(np.packbits(low & (1 << bit))) for bit in range(min(8, width - shift)))
    return parts


def read_planes(reader: Reader, count: int, width: int) -> NDArray[Any]:
    stride = -(-count // 8)
    planes = np.unpackbits(np.frombuffer(reader.take(width * stride), np.uint8)).reshape(width, 8 * stride)
    numbers = np.zeros(8 * stride, np.min_scalar_type((1 << width) - 1))
    for plane in planes[::-1]:
        numbers += numbers
        numbers += plane
    return numbers[:count]


def write_indices(indices: NDArray[np.signedinteger[Any]], first: int) -> list[Buffer]:
    """At least one index, none below `first`, each as the number skipped since the one before."""
    gaps = np.empty_like(indices)
    gaps[0] = indices[0] - first + 1
    np.subtract(indices[1:], indices[:-1], out=gaps[1:])
    gaps -= 1
    mean_gap = (int(indices[-1]) + 1 - first) / len(indices) - 1
    width = max(0, int(0.96 * (mean_gap + 0.5)).bit_length() - 1)  # the best for geometric gaps
    remainders = write_planes(gaps, width)

    # A quotient is that many zeros and then a one.
    gaps >>= width
    gaps[1:] += 1
    ones = np.cumsum(gaps, dtype=np.int64)
    unary = np.zeros(ones[-1] + 1, np.bool_)
    unary[ones] = True
    quotients = byte_view(np.packbits(unary))
    return [HEADER.pack(width, len(quotients)), quotients, *remainders]


def read_indices(reader: Reader, count: int, first: int, size: int) -> Indices:
    """`count` indices from `first` up to `size`. No gap is negative, so none can repeat."""
    width, quotient_bytes = reader.fields(HEADER)
    if width > MAX_WIDTH or quotient_bytes > count:  # the writer's quotients average about 3 bits at most
        raise PeerError("the payload's indices have an impossible header")
    indices: Indices = np.unpackbits(np.frombuffer(reader.take(quotient_bytes), np.uint8)).view(np.bool_).nonzero()[0]
    if len(indices) != count:
        raise PeerError(f"the payload has {len(indices)} indices for {count} values")
    if width:
        # The place of the i-th one is i plus the quotients so far; the steps take that i out again.
        steps = read_planes(reader, count, width).astype(np.int64)
        steps[1:] -= (1 << width) - 1
        steps[0] += first
        indices <<= width
        indices += np.cumsum(steps)
    else:
        indices += first
    if indices[-1] >= size:
        raise PeerError(f"the payload has an index past the model's {size} weights")
    return indices
