"""The tensor layout: which tensors a model has, of what kind, and where each trained one lies in the flat vector."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import torch
from torch import Tensor, nn

from gradwire.core.errors import PeerError, UsageError
from gradwire.core.tensors.raw import DTYPES, Buffer, copy_into, digest, dtype_name, from_raw_bytes

Kind = Literal["trained", "frozen", "tied", "buffer"]

_STATISTIC = re.compile(r"running|mean|var|std|avg|average|ema|cent(er|re)|stat|sum|total|count", re.IGNORECASE)
_STORE = re.compile(r"queue|bank|memory|history|cache|mask", re.IGNORECASE)


class Entry(msgspec.Struct, frozen=True, array_like=True):
    name: str
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    tied_to: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize

    @property
    def is_averaged(self) -> bool:
        """Of a buffer. Statistics have a mean over workers; a blend of two queues, masks or counters is nonsense."""
        name = self.name.rpartition(".")[2]
        is_statistic = len(self.shape) < 2 or bool(_STATISTIC.search(name))
        return DTYPES[self.dtype].is_floating_point and is_statistic and not _STORE.search(name)

    def __str__(self) -> str:
        kind = f"tied to {self.tied_to}" if self.tied_to else self.kind
        return f"{self.dtype}{list(self.shape)}, {kind}"


def plain_name(name: str) -> str:
    """The name without the wrapper that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class Layout:
    def __init__(self, model: nn.Module, is_trained: Mapping[str, bool] | None = None) -> None:
        """A parameter counts as trained if `is_trained` says so by name, or else if it requires a gradient."""
        self.model = model
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        self.entries = self._classify(is_trained or {})
        self.trained = [entry for entry in self.entries if entry.kind == "trained"]
        self.frozen = [entry for entry in self.entries if entry.kind == "frozen"]
        self.buffers = [entry for entry in self.entries if entry.kind == "buffer"]
        self.shapes = tuple(entry.shape for entry in self.trained)
        self.size = sum(entry.size for entry in self.trained)
        self.fingerprint = hashlib.sha256(msgspec.json.encode(self.entries)).hexdigest()
        self.starts = list(itertools.accumulate((entry.size for entry in self.trained), initial=0))
        # What a pull can hold. The view is fp32 whatever the model's own types.
        as_view = [msgspec.structs.replace(entry, dtype="float32") for entry in self.trained]
        self.pulled = as_view + self.buffers + self.frozen
        if not self.size:
            raise UsageError("the model has no weights to train")

    def tensors(self, entries: Iterable[Entry]) -> list[Tensor]:
        """The model's tensors as they are now. Looked up each time, since modules may replace their buffers."""
        return [getattr(*self._homes[entry.name], None) for entry in entries]  # type: ignore[misc]

    def assign(self, entries: Iterable[Entry], values: Iterable[Tensor]) -> None:
        for tensor, value in zip(self.tensors(entries), values, strict=True):
            copy_into(tensor, value)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each trained tensor."""
        pieces = vector.split([entry.size for entry in self.trained])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def spans_within(self, indices: Iterable[int], part: slice) -> list[slice]:
        """Where these trained tensors lie in a part of the flat vector, counted from the part's start."""
        edges = ((max(self.starts[index], part.start), min(self.starts[index + 1], part.stop)) for index in indices)
        return [slice(start - part.start, stop - part.start) for start, stop in edges if start < stop]

    def buffers_beside(self, indices: Iterable[int]) -> set[int]:
        """The buffers whose nearest module with trained weights holds one of these."""
        holding = {module for index in indices for module in _modules_around(self.trained[index].name)}
        if not holding:
            return set()
        trained = {module for entry in self.trained for module in _modules_around(entry.name)}
        nearest = (next(name for name in _modules_around(entry.name) if name in trained) for entry in self.buffers)
        return {index for index, module in enumerate(nearest) if module in holding}

    def frozen_digest(self) -> str:
        return digest(self.tensors(self.frozen))

    def pull_bytes(self, with_frozen: bool = False) -> int:
        entries = self.buffers + self.frozen if with_frozen else self.buffers
        return 4 * self.size + sum(entry.nbytes for entry in entries)

    def reset_buffers(self, values: Sequence[Tensor]) -> None:
        """Like `assign`, and also for a buffer that a module has replaced with one of another form."""
        for entry, buffer, value in zip(self.buffers, self.tensors(self.buffers), values, strict=True):
            if not _fits(entry, buffer):
                setattr(*self._homes[entry.name], value.clone())
        self.assign(self.buffers, values)

    def check_buffers(self) -> None:
        for entry, buffer in zip(self.buffers, self.tensors(self.buffers), strict=True):
            if not _fits(entry, buffer):
                raise UsageError(
                    f"the buffer {entry.name} changed its shape or type during training, and workers cannot share such "
                    "a buffer. If it takes its shape from the first batch, as observers do, run one forward pass "
                    "when you build the model. Otherwise register it with persistent=False."
                )

    def read_buffers(self, indices: Sequence[int], data: Buffer) -> dict[int, Tensor]:
        if len(set(indices)) != len(indices) or not all(0 <= index < len(self.buffers) for index in indices):
            raise PeerError("a message names a buffer that the model does not have")
        return dict(zip(indices, read_tensors([self.buffers[index] for index in indices], data), strict=True))

    def _classify(self, is_trained: Mapping[str, bool]) -> list[Entry]:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if isinstance(parameter, nn.UninitializedParameter):
                raise UsageError(f"{name} has no shape yet: run one forward pass inside model() to set up lazy modules")
        stored = self.model.state_dict().keys()
        buffers = {name: tensor for name, tensor in self.model.named_buffers(remove_duplicate=False) if name in stored}
        first_name: dict[int, str] = {}
        first_at_address: dict[int, str] = {}
        entries = []
        for full_name, tensor in (parameters | buffers).items():
            name = plain_name(full_name)
            owner, _, attribute = full_name.rpartition(".")
            self._homes[name] = (modules[owner], attribute) if owner in modules else (self.model, full_name)
            original = first_name.setdefault(id(tensor), name)
            moves = is_trained.get(name, tensor.requires_grad)
            kind: Kind = "buffer" if full_name in buffers else "trained" if moves else "frozen"
            is_odd = tensor.layout != torch.strided or tensor.is_meta or dtype_name(tensor.dtype) not in DTYPES
            if is_odd or (kind == "trained" and tensor.is_complex()):
                raise UsageError(
                    f"{name} is a sparse or complex tensor, or a quantised or meta one, which gradwire cannot hold"
                )
            if original != name:
                kind = "tied"
            elif kind == "trained" and tensor.numel() and first_at_address.setdefault(tensor.data_ptr(), name) != name:
                other = first_at_address[tensor.data_ptr()]
                raise UsageError(f"{name} shares memory with {other}: tie them by assigning the parameter, not .data")
            entries.append(
                Entry(name, kind, dtype_name(tensor.dtype), tuple(tensor.shape), original if kind == "tied" else "")
            )
        return entries


def stand_in(entries: Sequence[Entry], values: Sequence[Tensor] | None = None) -> nn.Module:
    """A model with no code that has this layout. `values` are those of the entries that are not tied."""
    model, given = nn.Module(), iter(values or ())
    for entry in entries:
        if entry.kind == "tied":
            tensor = getattr(model, entry.tied_to)
        else:
            tensor = next(given) if values else torch.zeros(entry.shape, dtype=DTYPES[entry.dtype])
            tensor = tensor if entry.kind == "buffer" else nn.Parameter(tensor, entry.kind == "trained")
        (model._parameters if isinstance(tensor, nn.Parameter) else model._buffers)[entry.name] = tensor
    return model


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """`Module.to` makes two tensors of a buffer that two modules share."""
    places = [(module, name, id(buffer)) for module in model.modules() for name, buffer in module._buffers.items()]
    model.to(device)  # an override of it may return None
    moved: dict[int, Tensor | None] = {}
    for module, name, identity in places:
        module._buffers[name] = moved.setdefault(identity, module._buffers[name])
    return model


def _modules_around(name: str) -> Iterator[str]:
    """From the nearest to the model itself."""
    while name:
        yield (name := name.rpartition(".")[0])


def _fits(entry: Entry, tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == DTYPES[entry.dtype] and tensor.shape == entry.shape


def read_tensors(entries: Sequence[Entry], data: Buffer) -> list[Tensor]:
    """Tensors whose bytes lie end to end."""
    if len(data) != sum(entry.nbytes for entry in entries):
        raise PeerError("a message's size does not fit the model's tensors")
    tensors, offset, view = [], 0, memoryview(data)
    for entry in entries:
        tensors.append(from_raw_bytes(view[offset : offset + entry.nbytes], DTYPES[entry.dtype], entry.shape))
        offset += entry.nbytes
    return tensors


def first_difference(ours: Sequence[Entry], theirs: Sequence[Entry], there: str) -> str | None:
    """Name a tensor in which two layouts differ. `there` says where the other is, such as "on the server"."""
    their_entries = {entry.name: entry for entry in theirs}
    for entry in ours:
        other = their_entries.pop(entry.name, None)
        if other is None:
            return f"{entry.name} does not exist {there}"
        if other != entry:
            return f"{entry.name} is {entry} here and {other} {there}"
    if their_entries:
        return f"{next(iter(their_entries))} exists only {there}"
    return None if list(ours) == list(theirs) else f"the tensors are in another order {there}"
