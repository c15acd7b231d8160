"""What every codec shares: the interface, the payload's header and a checked reader."""

import math
import struct
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.compression.delta import DEVICE_CHUNK, Delta
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.model.fragments import Shapes as Shapes
from gradwire.core.tensors.raw import Buffer as Buffer
from gradwire.core.tensors.transfer import to_host

Bytes = NDArray[np.uint8]
Scalar = TypeVar("Scalar", bound=np.generic)

HEADER = struct.Struct("<BQ")  # the codec's tag, the number of weights
FLOAT_MAX = float(np.finfo(np.float32).max)


class NonFiniteError(GradwireError):
    """The vector to encode holds NaN or infinity."""

    def __init__(self, message: str = "the values to send hold NaN or infinity") -> None:
        super().__init__(message)


class Reader:
    """Hands out the parts of a payload in order, and raises PeerError where it is short."""

    def __init__(self, payload: Buffer) -> None:
        self._rest = byte_view(payload)

    def take(self, count: int) -> memoryview:
        if count > len(self._rest):
            raise PeerError("the payload is truncated")
        part, self._rest = self._rest[:count], self._rest[count:]
        return part

    def take_rest(self) -> memoryview:
        return self.take(len(self._rest))

    def fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def array(self, dtype: type[Scalar], count: int) -> NDArray[Scalar]:
        """A copy, so that it is aligned and outlives the payload's buffer."""
        return np.frombuffer(bytearray(self.take(count * np.dtype(dtype).itemsize)), dtype)

    def finish(self) -> None:
        if len(self._rest):
            raise PeerError(f"the payload has {len(self._rest)} bytes past its end")


class Codec(ABC):
    """Turns a flat fp32 vector into a payload. It keeps no state, so one instance serves every caller."""

    name: ClassVar[str]
    tag: ClassVar[int]  # a payload's first byte
    lossless: bool = False
    is_fine: bool = False  # what it drops is under 1% of a vector, so gradients pass as good as dense
    density: float = 1.0  # the share of the weights that a payload moves

    def __init__(self) -> None:
        self.spec: str = self.name

    def __repr__(self) -> str:
        return f"<Codec {self.spec}>"

    @classmethod
    def from_argument(cls, argument: str) -> "Codec":
        """The codec `name:argument`, or a ValueError that says what it takes."""
        raise ValueError(f"{cls.name} takes no argument")

    @abstractmethod
    def bytes_per_weight(self, shapes: Shapes | None = None) -> float:
        """An estimate of a payload's size."""

    @abstractmethod
    def write(self, vector: Tensor, shapes: Shapes) -> list[Buffer]:
        """The parts of the payload that follow the header."""

    @classmethod
    @abstractmethod
    def read(cls, reader: Reader, shapes: Shapes, device: torch.device) -> Delta:
        """The inverse of `write`. Raises PeerError unless every value is finite."""

    def encode(self, vector: Tensor, shapes: Shapes) -> bytes:
        """The payload for `vector`, or NonFiniteError."""
        return self._payload(self.write(checked_vector(vector, shapes), shapes), shapes)

    def encode_with_delta(self, vector: Tensor, shapes: Shapes) -> tuple[bytes, Delta]:
        """The payload, and exactly what decoding it gives."""
        payload = self.encode(vector, shapes)
        return payload, self.read(Reader(memoryview(payload)[HEADER.size :]), shapes, vector.device)

    def _payload(self, parts: list[Buffer], shapes: Shapes) -> bytes:
        return b"".join([HEADER.pack(self.tag, total_size(shapes)), *parts])


@lru_cache(maxsize=16)
def total_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def byte_view(data: Buffer | NDArray[Any]) -> memoryview:
    view = data.data if isinstance(data, np.ndarray) else memoryview(data)
    return view.cast("B") if view.nbytes and view.c_contiguous else memoryview(view.tobytes())


def checked_vector(vector: Tensor, shapes: Shapes) -> Tensor:
    size = total_size(shapes)
    if vector.shape != (size,) or vector.dtype != torch.float32:
        raise ValueError(f"expected a flat fp32 tensor of {size}, got {vector.dtype} {tuple(vector.shape)}")
    # Codecs notice NaN through a maximum that they need anyway, but that is not relied on for MPS.
    if vector.is_mps and not all(part.isfinite().all() for part in vector.split(DEVICE_CHUNK)):
        raise NonFiniteError
    return vector.detach().contiguous()


def finite_peak(values: Tensor) -> float:
    """The largest magnitude, or NonFiniteError."""
    if not values.numel():
        return 0.0
    low, high = to_host(torch.stack(values.aminmax())).tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        raise NonFiniteError
    return float(max(-low, high))
