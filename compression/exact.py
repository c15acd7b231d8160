"""`none`: the fp32 values themselves."""

import numpy as np
from torch import Tensor

from gradwire.compression.codec import Buffer, Codec, Reader, Shapes, finite_peak, total_size
from gradwire.compression.delta import CHUNK, Delta, DenseDelta
from gradwire.compression.lossless import pack_parts, unpack
from gradwire.core.errors import PeerError


class Exact(Codec):
    name = "none"
    tag = 1
    lossless = True

    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        return 4.0

    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        finite_peak(vector)
        return pack_parts(vector.cpu().numpy())

    @classmethod
    def read(cls, reader: Reader, shapes: Shapes) -> Delta:
        size = total_size(shapes)
        values = np.frombuffer(unpack(reader.take_rest(), 4 * size), np.float32)
        pieces = [values[start : start + CHUNK] for start in range(0, size, CHUNK)]
        if not all(np.isfinite(piece).all() for piece in pieces):
            raise PeerError("the payload holds NaN or infinity")
        return DenseDelta(size, lambda: pieces)
