"""The base of codecs that send a fixed-width code per weight and an fp32 scale per block of weights."""

import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradwire.compression.codec import Buffer, Bytes, Codec, NonFiniteError, Reader, Shapes, byte_view, total_size
from gradwire.compression.delta import DenseDelta, chunk_size
from gradwire.core.errors import PeerError
from gradwire.core.tensors.transfer import to_device, to_host

_KEPT_WEIGHTS = 1 << 20  # up to which expanding once is quicker than on each use
SMALLEST_NORMAL = 2.0**-126  # the least divisor: some devices take anything smaller for zero


class BlockCodec(Codec):
    """Quantises and expands in torch, on any device. A weight decodes to its level times its block's scale."""

    block: ClassVar[int]  # divides CHUNK
    bits: ClassVar[int]
    max_scale: ClassVar[float]  # times any level, still finite

    @classmethod
    @abstractmethod
    def quantise(cls, blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Packed codes and a column of scales, from one block a row and a column of their largest magnitudes."""

    @classmethod
    @abstractmethod
    def levels(cls, codes: Tensor) -> Tensor:
        """A new fp32 tensor of the numbers that packed codes stand for."""

    @classmethod
    def codes_are_valid(cls, codes: Bytes) -> bool:
        return True

    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        return self.bits / 8 + 4 / self.block

    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        # Allocated up front: results kept between each chunk's temporaries would fragment the heap.
        all_scales = np.empty(-(-len(vector) // self.block), np.float32)
        all_codes = np.empty((len(all_scales), self._code_bytes(self.block)), np.uint8)
        step = chunk_size(vector)
        for start in range(0, len(vector), step):
            chunk = vector[start : start + step]
            blocks = self._blocks(chunk)
            # The bits of magnitudes sort as the floats do, with NaN on top, and are faster to compare.
            peaks = blocks.abs().view(torch.int32).amax(dim=1, keepdim=True).view(torch.float32)
            if not np.isfinite(to_host(peaks).numpy()).all():
                raise NonFiniteError
            codes, scales = self.quantise(blocks, peaks)
            rows = slice(start // self.block, (start + step) // self.block)
            all_scales[rows] = to_host(scales).numpy()[:, 0]
            all_codes[rows] = to_host(codes).numpy().view(np.uint8).reshape(len(blocks), -1)
        return [byte_view(all_scales), byte_view(all_codes)[: self._code_bytes(len(vector))]]

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes, device: torch.device) -> DenseDelta:
        size = total_size(shapes)
        scales = reader.array(np.float32, -(-size // cls.block))
        # As unsigned bits, NaN and negative numbers are larger still.
        if (scales.view(np.uint32) > np.float32(cls.max_scale).view(np.uint32)).any():
            raise PeerError(f"the {cls.name} payload has a scale out of range")
        received = np.frombuffer(reader.take(cls._code_bytes(size)), np.uint8)
        codes = np.empty(len(scales) * cls._code_bytes(cls.block), np.uint8)
        codes[: len(received)], codes[len(received) :] = received, 0
        if size and not cls.codes_are_valid(codes):
            raise PeerError(f"the {cls.name} payload has a value out of range")
        packed, column = (to_device(torch.from_numpy(array), device) for array in (codes, scales[:, None]))

        def pieces() -> Iterator[Tensor]:
            step = chunk_size(packed)
            for start in range(0, size, step):
                values = cls.levels(packed[cls._code_bytes(start) : cls._code_bytes(start + step)])
                values.view(-1, cls.block).mul_(column[start // cls.block : (start + step) // cls.block])
                yield values[: size - start]

        kept = functools.cache(lambda: list(pieces()))  # a push is measured, sketched and added
        return DenseDelta(size, kept if packed.is_cpu and size <= _KEPT_WEIGHTS else pieces, [packed, column])

    @classmethod
    def _blocks(cls, chunk: Tensor) -> Tensor:
        tail = len(chunk) % cls.block
        if tail:
            # Filled with its own mean magnitude, a short block keeps its peak and its mean.
            filler = (chunk[-tail:].abs() / tail).sum().minimum(chunk[-tail:].abs().max())
            chunk = torch.cat([chunk, filler.expand(cls.block - tail)])
        return chunk.view(-1, cls.block)

    @classmethod
    def _code_bytes(cls, count: int) -> int:
        return -(-count * cls.bits // 8)
