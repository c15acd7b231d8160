"""Lossless packing in blocks, kept only where it is smaller: LZ4, or Zstandard when asked to be thorough."""

import struct
from collections.abc import Callable
from typing import Any

import lz4.block
import numpy as np
import zstandard
from numpy.typing import NDArray

from gradwire.compression.codec import Buffer, Reader, byte_view
from gradwire.core.errors import PeerError

BLOCK = 1 << 20
PROBE = 1 << 11
LENGTH = struct.Struct("<I")  # of a stored block; one that is as long as its contents is not compressed
ZSTD_FLAG = 1 << 31  # in the length


def pack(data: Buffer | NDArray[Any], thorough: bool = False) -> bytes:
    """`thorough` suits batches: pixels and tokens gain from entropy coding, which LZ4 lacks."""
    return b"".join(pack_parts(data, thorough))


def pack_parts(data: Buffer | NDArray[Any], thorough: bool = False) -> list[Buffer]:
    """What `pack` joins, for callers that add parts of their own and want one copy. The parts may alias `data`."""
    view = byte_view(data)
    parts: list[Buffer] = []
    for start in range(0, len(view), BLOCK):
        block = view[start : start + BLOCK]
        stored = _shrunk(block, _zstd if thorough else _lz4)
        parts += LENGTH.pack(len(stored) | (ZSTD_FLAG if thorough and stored is not block else 0)), stored
    return parts


def unpack(data: Buffer, size: int) -> memoryview:
    """The `size` bytes that were packed, in a new writable buffer, or PeerError."""
    reader = Reader(data)
    # Each block takes some bytes however well it packs, so a false size is refused before anything is allocated.
    if not 0 <= size <= BLOCK // 32 * memoryview(data).nbytes:
        raise PeerError(f"the packed data cannot hold {size} bytes")
    contents = np.empty(size, np.uint8).data
    for start in range(0, size, BLOCK):
        expected = min(BLOCK, size - start)
        (length,) = reader.fields(LENGTH)
        stored = reader.take(length & ~ZSTD_FLAG)
        contents[start : start + expected] = stored if length == expected else _expanded(stored, length, expected)
    reader.finish()
    return contents


def _lz4(data: Buffer) -> bytes:
    compressed: bytes = lz4.block.compress(data, store_size=False)
    return compressed


def _zstd(data: Buffer) -> bytes:
    return zstandard.compress(data, 1)


def _shrunk(block: memoryview, compress: Callable[[Buffer], bytes]) -> Buffer:
    if len(block) > 32 * PROBE:
        probe = b"".join(block[start : start + PROBE] for start in range(0, len(block), len(block) // 4 + 1))
        if len(compress(probe)) > 0.97 * len(probe):
            return block
    compressed = compress(block)
    return compressed if len(compressed) < len(block) else block


def _expanded(stored: memoryview, length: int, expected: int) -> bytes:
    if len(stored) > expected:
        raise PeerError("a packed block is longer than its contents")
    block = b""
    try:
        if not length & ZSTD_FLAG:
            block = lz4.block.decompress(stored, uncompressed_size=expected)
        elif zstandard.frame_content_size(stored) == expected:  # it would allocate whatever the frame claims
            block = zstandard.decompress(stored)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
        raise PeerError("a packed block cannot be unpacked to the stated size") from error
    if len(block) != expected:
        raise PeerError(f"a packed block holds {len(block)} bytes, not {expected}")
    return block
