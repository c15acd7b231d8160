"""A checksum of an fp32 vector: cheap enough for every round, and the same on every device.

A block is read as a table of 64-bit integers, and summed by column and by row: plain sums run at the speed of memory,
and no value moves without changing one of them. The rows pair the weights one place later, so that every sign bit is
once in the low half of an integer, where two flips do not vanish. The sums are multiplied by keys for their places.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradwire.core.tensors.transfer import CPU, Readback, to_device

_ROWS, _COLUMNS = 64, 1024
BLOCK = _ROWS * _COLUMNS  # weights
_BLOCKS_IN_CACHE = 4
_BLOCKS_AT_ONCE = 256  # on a GPU, which needs long kernels


class Checksum:
    """Follows a vector as parts of it change."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = CPU if device.type == "mps" else device  # MPS's 64-bit sums are not exact
        self._sums = torch.zeros(-(-size // BLOCK), dtype=torch.int64, device=self._device)

    def moved_to(self, device: torch.device) -> Checksum:
        (moved := Checksum(BLOCK * len(self._sums), device))._sums.copy_(self._sums)
        return moved

    def refresh(self, values: Tensor, start: int = 0) -> Readback:
        """With the new values of a span that starts and ends on a block's edge. `checksum_value` reads the result."""
        return self.note(self.block_sums(values), start)

    def block_sums(self, values: Tensor) -> Tensor:
        """Those of vectors that are nowhere both other than zero add up to those of their sum."""
        values = values.to(self._device)
        whole = len(values) // BLOCK * BLOCK
        parts = list(values[:whole].split(BLOCK * (_BLOCKS_IN_CACHE if values.is_cpu else _BLOCKS_AT_ONCE)))
        tables = [part.view(-1, _ROWS, _COLUMNS) for part in parts if len(part)]
        if rest := len(values) - whole:
            tables.append(functional.pad(values[whole:], (0, -rest % _COLUMNS)).view(1, -1, _COLUMNS))
        add_up = _sums_with_numpy if values.is_cpu else _sums_with_torch
        return torch.cat([add_up(table.view(torch.int32)) for table in tables])

    def no_sums(self, size: int) -> Tensor:
        """The `block_sums` of so many zeros."""
        return self._sums.new_zeros(-(-size // BLOCK), _COLUMNS // 2 + _ROWS)

    def note(self, sums: Tensor, start: int) -> Readback:
        first = start // BLOCK
        self._sums[first : first + len(sums)] = (sums >> 32).bitwise_xor_(sums).mul_(_keys(self._device)).sum(1)
        return Readback(self._sums.clone())


def checksum_value(sums: Readback) -> int:
    return int.from_bytes(hashlib.blake2b(sums.get().numpy().tobytes(), digest_size=8).digest(), "little") >> 1


def _sums_with_torch(tables: Tensor) -> Tensor:
    by_column, by_row = tables.view(torch.int64).sum(1), tables.roll(1, 2).view(torch.int64).sum(2)
    return functional.pad(torch.cat([by_column, by_row], 1), (0, _ROWS - tables.shape[1]))


def _sums_with_numpy(tables: Tensor) -> Tensor:
    """The same in a third of the time, since NumPy can read integers that are not aligned."""
    words, (count, rows, _) = tables.numpy().view(np.uint32), tables.shape
    sums = np.zeros((count, _COLUMNS // 2 + _ROWS), np.uint64)
    by_row = sums[:, _COLUMNS // 2 :][:, :rows]
    np.einsum("brc->bc", words.view(np.uint64), out=sums[:, : _COLUMNS // 2])
    np.einsum("brc->br", words[:, :, 1:-1].view(np.uint64), out=by_row)
    by_row += words[:, :, 0].astype(np.uint64) << np.uint64(32) | words[:, :, -1]
    return torch.from_numpy(sums.view(np.int64))


@functools.cache
def _keys(device: torch.device) -> Tensor:
    """Odd, so that no bit is lost in a product. From a hash, since generators change between releases."""
    noise = bytearray(hashlib.shake_128(b"gradwire").digest(8 * (_COLUMNS // 2 + _ROWS)))
    return to_device(torch.frombuffer(noise, dtype=torch.int64) | 1, device)
