"""LZ4 in blocks, kept only where it is smaller."""

import struct
from typing import Any

import lz4.block
import numpy as np
from numpy.typing import NDArray

from gradwire.compression.codec import Buffer, Reader, byte_view
from gradwire.core.errors import PeerError

BLOCK = 1 << 20
PROBE = 1 << 11
LENGTH = struct.Struct("<I")  # of a stored block; one that is as long as its contents is not compressed


def pack(data: Buffer | NDArray[Any]) -> bytes:
    return b"".join(pack_parts(data))


def pack_parts(data: Buffer | NDArray[Any]) -> list[Buffer]:
    """What `pack` joins, for callers that add parts of their own and want one copy. The parts may alias `data`."""
    view = byte_view(data)
    parts: list[Buffer] = []
    for start in range(0, len(view), BLOCK):
        stored = _shrunk(view[start : start + BLOCK])
        parts += LENGTH.pack(len(stored)), stored
    return parts


def unpack(data: Buffer, size: int) -> memoryview:
    """The `size` bytes that were packed, in a new writable buffer, or PeerError."""
    reader = Reader(data)
    # LZ4 expands at most 255 times, so a false size is refused before anything is allocated for it.
    if not 0 <= size <= 255 * memoryview(data).nbytes:
        raise PeerError(f"the packed data cannot hold {size} bytes")
    contents = np.empty(size, np.uint8).data
    for start in range(0, size, BLOCK):
        expected = min(BLOCK, size - start)
        stored = reader.take(*reader.fields(LENGTH))
        contents[start : start + expected] = stored if len(stored) == expected else _expanded(stored, expected)
    reader.finish()
    return contents


def _shrunk(block: memoryview) -> Buffer:
    if len(block) > 32 * PROBE:
        probe = b"".join(block[start : start + PROBE] for start in range(0, len(block), len(block) // 4 + 1))
        if len(lz4.block.compress(probe, store_size=False)) > 0.97 * len(probe):
            return block
    compressed: bytes = lz4.block.compress(block, store_size=False)
    return compressed if len(compressed) < len(block) else block


def _expanded(stored: memoryview, expected: int) -> bytes:
    if len(stored) > expected:
        raise PeerError("a packed block is longer than its contents")
    try:
        block: bytes = lz4.block.decompress(stored, uncompressed_size=expected)
    except lz4.block.LZ4BlockError as error:
        raise PeerError("a packed block is not valid LZ4 of the stated size") from error
    if len(block) != expected:
        raise PeerError(f"a packed block holds {len(block)} bytes, not {expected}")
    return block
