"""`fp16` and `bf16`: 16-bit floats, scaled by a power of two so that no fp32 value is out of their range."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gradwire.compression.blockwise import SMALLEST_NORMAL, BlockCodec
from gradwire.compression.codec import Bytes

EXPONENT_BITS = 0x7F800000


class Half(BlockCodec):
    """Scaling puts each block's peak between 2**14 and 2**15."""

    block = 1024
    bits = 16
    is_fine = True
    max_scale = 2.0**113
    dtype: ClassVar[torch.dtype]
    top_level: ClassVar[float]  # the last value below 2**15, which at the largest scale would be infinite
    top_code: ClassVar[int]  # its bits

    @classmethod
    def quantise(cls, blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        powers = (peaks.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
        scales = (powers * 2.0**-14).clamp_(min=SMALLEST_NORMAL)
        return (blocks / scales).clamp_(-cls.top_level, cls.top_level).to(cls.dtype).view(torch.int16), scales

    @classmethod
    def levels(cls, codes: Tensor) -> Tensor:
        return codes.view(cls.dtype).float()

    @classmethod
    def codes_are_valid(cls, codes: Bytes) -> bool:
        return bool((codes.view(np.uint16) & 0x7FFF).max() <= cls.top_code)


class Fp16(Half):
    name = "fp16"
    tag = 2
    dtype = torch.float16
    top_level = 32752.0
    top_code = 0x77FF


class Bf16(Half):
    name = "bf16"
    tag = 3
    dtype = torch.bfloat16
    top_level = 32640.0
    top_code = 0x46FF
