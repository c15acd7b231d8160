"""`none`: the fp32 values themselves."""

import numpy as np
import torch
from torch import Tensor

from gradwire.compression.codec import Buffer, Codec, Reader, Shapes, finite_peak, total_size
from gradwire.compression.delta import CHUNK, Delta, DenseDelta, chunk_size
from gradwire.compression.lossless import pack_parts, unpack
from gradwire.core.errors import PeerError
from gradwire.core.tensors.transfer import to_device, to_host


class Exact(Codec):
    name = "none"
    tag = 1
    lossless = is_fine = True

    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        return 4.0

    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        finite_peak(vector)
        return pack_parts(to_host(vector).numpy())

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes, device: torch.device) -> Delta:
        size = total_size(shapes)
        values = np.frombuffer(unpack(reader.take_rest(), 4 * size), np.float32)
        if not all(np.isfinite(values[start : start + CHUNK]).all() for start in range(0, size, CHUNK)):
            raise PeerError("the payload holds NaN or infinity")
        held = to_device(torch.from_numpy(values), device)
        return DenseDelta(size, lambda: held.split(chunk_size(held)), [held])
