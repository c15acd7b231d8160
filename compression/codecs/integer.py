"""`int8` and `int4`: each weight rounded to the nearest of evenly spaced levels, zero among them."""

import torch
from torch import Tensor

from gradwire.compression.blockwise import SMALLEST_NORMAL, BlockCodec
from gradwire.compression.codec import FLOAT_MAX


class Int8(BlockCodec):
    name = "int8"
    tag = 4
    block = 256
    bits = 8
    is_fine = True
    max_scale = FLOAT_MAX / 128

    @classmethod
    def quantise(cls, blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        return _rounded(blocks, peaks, 127, cls.max_scale)

    @classmethod
    def levels(cls, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()


class Int4(BlockCodec):
    name = "int4"
    tag = 5
    block = 128
    bits = 4
    max_scale = FLOAT_MAX / 8

    @classmethod
    def quantise(cls, blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = _rounded(blocks, peaks, 7, cls.max_scale)
        pairs = codes.add_(8).view(torch.int16)
        return (pairs | pairs >> 4).to(torch.uint8), scales

    @classmethod
    def levels(cls, codes: Tensor) -> Tensor:
        pairs = codes.to(torch.int16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(torch.int8).sub_(8).float()


def _rounded(blocks: Tensor, peaks: Tensor, top_level: int, max_scale: float) -> tuple[Tensor, Tensor]:
    scales = (peaks / top_level).clamp_(SMALLEST_NORMAL, max_scale)
    return (blocks / scales).round_().clamp_(-top_level, top_level).to(torch.int8), scales
