"""Tensors as raw bytes, and hashes of them."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gradwire.core.errors import PeerError

Buffer = bytes | bytearray | memoryview

DIGEST_BYTES = 16
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPES = {name: dtype for name, dtype in DTYPES.items() if not name.startswith(("q", "bits")) and dtype.itemsize}
_COMPARED_AT_ONCE = 1 << 17
_IN_NUMPY = (torch.float32, torch.uint8, torch.int16, torch.int32, torch.int64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: Tensor) -> memoryview:
    """The tensor's bytes in logical order. They share its memory where they can."""
    if tensor.numel() == 0:
        return memoryview(b"")
    if tensor.dtype in _IN_NUMPY:  # one call of torch, where each would let a busy server's other threads in
        return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8).data
    return octets(tensor.cpu()).numpy().data


def from_raw_bytes(data: Buffer, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A tensor with memory of its own, so `data` may be unaligned or read-only."""
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise PeerError(f"{len(data)} bytes do not make a tensor of shape {list(shape)}")
    tensor = torch.empty(tuple(shape), dtype=dtype)
    if len(data):
        given = np.frombuffer(data, np.uint8)
        np.frombuffer(raw_bytes(tensor), np.uint8)[:] = given != 0 if dtype == torch.bool else given
    return tensor


@torch.no_grad()
def copy_into(tensor: Tensor, value: Tensor) -> None:
    """Also where `expand()` has made many elements one. Autograd is not told, since it is no step of the model's."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    tensor.data[once].copy_(value[once])


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal` on the values, this holds for NaN."""
    return torch.equal(octets(first), octets(second)) if first.numel() and second.numel() else True


def differ(pairs: Iterable[tuple[int, Tensor, Tensor]]) -> list[int]:
    """The numbers that come with an unequal pair, in order. It holds one pair at a time, and waits for a GPU once."""
    found = [(n, _differ_on_host(one, other) if one.is_cpu else (one != other).any()) for n, one, other in pairs]
    queued = [each for _, each in found if isinstance(each, Tensor)]
    arrived = iter(torch.stack([each.to(queued[0].device) for each in queued]).tolist() if queued else ())
    return sorted({number for number, each in found if (next(arrived) if isinstance(each, Tensor) else each)})


def _differ_on_host(first: Tensor, second: Tensor) -> bool:
    """For large tensors, NumPy takes a fraction of the time of `torch.equal`."""
    if first.numel() < _COMPARED_AT_ONCE // 16 or first.dtype not in _IN_NUMPY or not first.is_contiguous():
        return not torch.equal(first, second)
    ones, others = (each.numpy(force=True).reshape(-1) for each in (first, second))
    spans = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, len(ones), _COMPARED_AT_ONCE))
    return any((ones[span] != others[span]).any() for span in spans)


def octets(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def word_sums(tensors: Sequence[Tensor]) -> list[int]:
    """Of each one's bits, at the speed of memory. A GPU is waited for once."""
    words = (octets(tensor) for tensor in tensors)
    aligned = (w.view(torch.int32) if len(w) and not (len(w) % 4 or w.storage_offset() % 4) else w for w in words)
    sums = [each.sum(dtype=torch.int32) for each in aligned]  # it wraps around, and needs no wider copy
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def digests(tensors: Iterable[Tensor]) -> list[bytes]:
    """One for each tensor."""
    return [hashlib.sha256(raw_bytes(tensor)).digest()[:DIGEST_BYTES] for tensor in tensors]


def digest(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(raw_bytes(tensor))
    return hasher.hexdigest()
