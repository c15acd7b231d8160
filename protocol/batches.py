"""A batch as bytes: a length, a skeleton, then its tensors end to end."""

import math
import struct
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.core.errors import PeerError, UsageError
from gradwire.core.tensors.raw import DTYPES, Buffer, dtype_name, from_raw_bytes, raw_bytes
from gradwire.core.tensors.tree import Node, arrays_in, flatten, unflatten
from gradwire.core.text import format_bytes
from gradwire.protocol.limits import MAX_BATCH_BYTES, MAX_SKELETON_BYTES

_LENGTH = struct.Struct("<I")
_SAMPLE_BYTES = 8192
_NARROW_INTEGERS = (torch.uint8, torch.int16, torch.int32)
_TOO_LARGE = "a batch may hold 2 GiB of tensors and 64 MiB of other values; lower batch_size"


class _Stored(msgspec.Struct, array_like=True):
    dtype: str
    wire_dtype: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH_BYTES)]], msgspec.Meta(max_length=32)]
    is_differenced: bool = False


class _Skeleton(msgspec.Struct, array_like=True):
    root: Node
    tensors: list[_Stored]


_DECODER = msgspec.msgpack.Decoder(_Skeleton)


def check_batch_size(batch: Any) -> None:
    """Raises UsageError if its tensors are too large to travel. It copies nothing."""
    arrays = list(arrays_in(batch))
    if sum(math.prod(array.shape) * array.itemsize for array in arrays) < MAX_BATCH_BYTES:
        return
    size = sum(math.prod(array.shape) * (_narrow_type(array) or array).itemsize for array in arrays)
    if size >= MAX_BATCH_BYTES:
        raise UsageError(f"a batch holds {format_bytes(size)}, and {_TOO_LARGE}")


def encode_batch(batch: Any) -> bytes:
    try:
        check_batch_size(batch)
        root, tensors = flatten(batch)
        stored, narrowed = [], []
        for tensor in tensors:
            narrow = tensor.to(_narrow_type(tensor) or tensor.dtype)
            differences = _row_differences(narrow)
            stored.append(
                _Stored(dtype_name(tensor.dtype), dtype_name(narrow.dtype), list(tensor.shape), differences is not None)
            )
            narrowed.append(narrow if differences is None else differences)
        skeleton = msgspec.msgpack.encode(_Skeleton(root, stored))
    except (TypeError, OverflowError, UnicodeError) as error:
        raise UsageError(f"a batch cannot travel: {error}") from None
    if len(skeleton) > MAX_SKELETON_BYTES or len(skeleton) + sum(t.nbytes for t in narrowed) >= MAX_BATCH_BYTES - 4:
        raise UsageError(_TOO_LARGE)
    return b"".join([_LENGTH.pack(len(skeleton)), skeleton, *map(raw_bytes, narrowed)])


def decode_batch(data: Buffer) -> Any:
    view = memoryview(data)
    try:
        offset = _LENGTH.size + _LENGTH.unpack_from(view)[0]
        if offset > min(len(view), MAX_SKELETON_BYTES):
            raise ValueError("its skeleton is too long")
        skeleton = _DECODER.decode(view[_LENGTH.size : offset])
        tensors = []
        for stored in skeleton.tensors:
            wire_dtype = DTYPES[stored.wire_dtype]
            if stored.dtype != stored.wire_dtype and wire_dtype not in _NARROW_INTEGERS:
                raise ValueError(f"{stored.dtype} does not travel as {stored.wire_dtype}")
            end = offset + math.prod(stored.shape) * wire_dtype.itemsize
            tensor = from_raw_bytes(view[offset:end], wire_dtype, stored.shape)
            if stored.is_differenced:
                np.add.accumulate(tensor.numpy(), axis=-2, dtype=np.uint8, out=tensor.numpy())
            tensors.append(tensor.to(DTYPES[stored.dtype]))
            offset = end
        if offset != len(view):
            raise ValueError("bytes are left over")
        return unflatten(skeleton.root, tensors)
    except (struct.error, msgspec.DecodeError, ValueError, TypeError, LookupError, RuntimeError) as error:
        raise PeerError(f"a malformed batch: {str(error)[:200]}") from None


def _narrow_type(array: Tensor | NDArray[Any]) -> torch.dtype | None:
    """Labels and token ids are int64 by habit, and travel in the smallest type that holds them."""
    if str(array.dtype).removeprefix("torch.") not in ("int64", "int32") or not math.prod(array.shape):
        return None
    lowest, highest = map(int, array.to_dense().aminmax() if isinstance(array, Tensor) else (array.min(), array.max()))
    for dtype in _NARROW_INTEGERS:
        if torch.iinfo(dtype).min <= lowest and highest <= torch.iinfo(dtype).max:
            return dtype
    return None


def _row_differences(tensor: Tensor) -> Tensor | None:
    """Each row of an image minus the row above, where that leaves less for the entropy coder to say."""
    if tensor.dtype != torch.uint8 or tensor.ndim < 3 or tensor.numel() < _SAMPLE_BYTES:
        return None
    pixels = tensor.cpu().numpy()
    differences = pixels.copy()
    differences[..., 1:, :] -= pixels[..., :-1, :]
    return torch.from_numpy(differences) if _entropy(differences) < _entropy(pixels) else None


def _entropy(octets: NDArray[np.uint8]) -> float:
    counts = np.bincount(octets.reshape(-1)[:: octets.size // _SAMPLE_BYTES | 1])
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
