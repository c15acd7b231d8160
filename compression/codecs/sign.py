"""`sign`: one bit a weight, decoded to plus or minus the mean magnitude of its block."""

import torch
from torch import Tensor

from gradwire.compression.blockwise import SMALLEST_NORMAL, BlockCodec
from gradwire.compression.codec import FLOAT_MAX

# Times eight bytes of 0 or 1, this gathers their bits in the top byte. Times one byte, it spreads its bits over eight.
_DIAGONAL = 0x8040201008040201 - 2**64
_LOW_BITS = 0x0101010101010101


class Sign(BlockCodec):
    name = "sign"
    tag = 6
    block = 128
    bits = 1
    max_scale = FLOAT_MAX

    @classmethod
    def quantise(cls, blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        units = peaks.clamp(min=SMALLEST_NORMAL)  # in these, the sum cannot overflow
        scales = blocks.abs().div_(units).mean(dim=1, keepdim=True) * units
        return (blocks.signbit().view(torch.int64) * _DIAGONAL >> 56).to(torch.uint8), scales

    @classmethod
    def levels(cls, codes: Tensor) -> Tensor:
        bits = (codes.long() * _DIAGONAL >> 7) & _LOW_BITS
        return bits.view(torch.int8).mul_(-2).add_(1).float()
