"""A checkpoint's format: safetensors, with the state's skeleton, a version and a checksum as its metadata."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor

from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.files import replacing
from gradwire.core.tensors.raw import DTYPES, dtype_name, from_raw_bytes, octets, raw_bytes
from gradwire.core.tensors.tree import Node, flatten, unflatten

CHECKPOINT_FORMAT = 2
SUFFIX = ".safetensors"
_STORABLE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class DamagedError(GradwireError):
    """A stored file is cut short or does not match its checksum."""


def write_state(path: Path, state: Any) -> None:
    root, found = flatten(state)
    tensors = _unshared([tensor.detach().cpu().contiguous() for tensor in found])
    skeleton = msgspec.json.encode(root).decode()
    metadata = {"gradwire_format": str(CHECKPOINT_FORMAT), "skeleton": skeleton, "sha256": _digest(skeleton, tensors)}
    odd = {
        i: (dtype_name(t.dtype), list(t.shape)) for i, t in enumerate(tensors) if dtype_name(t.dtype) not in _STORABLE
    }
    metadata["as_bytes"] = msgspec.json.encode(odd).decode()  # complex numbers and the like
    tensors = [octets(tensor) if index in odd else tensor for index, tensor in enumerate(tensors)]
    try:
        with replacing(path) as partial:
            safetensors.torch.save_file({str(index): tensor for index, tensor in enumerate(tensors)}, partial, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def read_state(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata["gradwire_format"])
            if version > CHECKPOINT_FORMAT:
                raise UsageError(f"{path} has checkpoint format {version}, and this gradwire reads {CHECKPOINT_FORMAT}")
            # Copies, because a file that is still mapped cannot be removed on Windows.
            tensors = [file.get_tensor(str(index)).clone() for index in range(len(file.keys()))]
        odd = msgspec.json.decode(metadata.get("as_bytes", "{}"), type=dict[int, tuple[str, list[int]]])
        for index, (dtype, shape) in odd.items():
            tensors[index] = from_raw_bytes(raw_bytes(tensors[index]), DTYPES[dtype], shape)
        if _digest(metadata["skeleton"], tensors) != metadata["sha256"]:
            raise ValueError("its checksum does not match")
        return unflatten(msgspec.json.decode(metadata["skeleton"], type=Node), tensors)
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, RuntimeError, PeerError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """safetensors takes only tensors that fill a storage of their own."""
    seen: set[int] = set()
    result = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        result.append(tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor)
        seen.add(storage.data_ptr())
    return result


def _digest(skeleton: str, tensors: list[Tensor]) -> str:
    hasher = hashlib.sha256(skeleton.encode())
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        hasher.update(raw_bytes(tensor))
    return hasher.hexdigest()
