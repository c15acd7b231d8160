"""`sign`: one bit a weight, decoded to plus or minus the mean magnitude of its block."""

import numpy as np
import torch
from torch import Tensor

from gradwire.compression.blockwise import SMALLEST_NORMAL, BlockCodec
from gradwire.compression.codec import FLOAT_MAX, Bytes
from gradwire.compression.delta import Floats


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
        return torch.from_numpy(np.packbits(blocks.signbit().cpu().numpy())), scales

    @classmethod
    def levels(cls, codes: Bytes) -> Floats:
        levels: Floats = (np.unpackbits(codes).view(np.int8) * np.int8(-2) + np.int8(1)).astype(np.float32)
        return levels
