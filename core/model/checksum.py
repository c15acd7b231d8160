"""A checksum of an fp32 vector: cheap enough for every round, and the same on every device.

Each pair of weights is folded as one 64-bit integer, so that a sign bit reaches the low half, and multiplied by a key
for its place. The products are summed by block, and the blocks' sums are hashed.
"""

from __future__ import annotations

import functools
import hashlib

import torch
from torch import Tensor
from torch.nn import functional

from gradwire.core.model.transfer import CPU, Readback, to_device

BLOCK = 1 << 16  # weights; its temporaries fit the CPU's cache
_BLOCKS_AT_ONCE = 64  # on a GPU, which needs long kernels


class Checksum:
    """Follows a vector as parts of it change."""

    def __init__(self, vector: Tensor) -> None:
        self._vector = vector
        self._device = CPU if vector.is_mps else vector.device  # MPS's 64-bit sums are not exact
        self._sums = torch.zeros(-(-len(vector) // BLOCK), dtype=torch.int64, device=self._device)

    def refresh(self, span: slice = slice(0, None)) -> Readback:
        """After a change in `span`, which starts and ends on a block's edge. `checksum_value` reads the result."""
        keys, count = _keys(self._device), 1 if self._vector.is_cpu else _BLOCKS_AT_ONCE
        first = span.start // BLOCK
        for part in self._vector[span].to(self._device).split(count * BLOCK):
            if missing := -len(part) % (BLOCK if len(part) > BLOCK else 2):
                part = functional.pad(part, (0, missing))
            pairs = part.view(torch.int64).view(-1, min(len(part), BLOCK) // 2)
            products = (pairs >> 32).bitwise_xor_(pairs).mul_(keys[: pairs.shape[1]])
            torch.sum(products, 1, out=self._sums[first : first + len(pairs)])
            first += len(pairs)
        return Readback(self._sums.clone())


def checksum_value(sums: Readback) -> int:
    return int.from_bytes(hashlib.blake2b(sums.get().numpy().tobytes(), digest_size=8).digest(), "little") >> 1


@functools.cache
def _keys(device: torch.device) -> Tensor:
    """Odd, so that no bit is lost in a product. From a hash, since generators change between releases."""
    noise = bytearray(hashlib.shake_128(b"gradwire").digest(4 * BLOCK))
    return to_device(torch.frombuffer(noise, dtype=torch.int64) | 1, device)
