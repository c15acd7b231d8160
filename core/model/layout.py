"""The tensor layout: which tensors a model has, of what kind, and where each trained one lies in the flat vector."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import torch
from torch import Tensor, nn

from gradwire.core.errors import PeerError, UsageError
from gradwire.core.model import packed
from gradwire.core.tensors.raw import DTYPES, Buffer, copy_into, digest, dtype_name, from_raw_bytes, raw_bytes
from gradwire.core.tensors.spool import Chunk, kept_for_upload

Kind = Literal["trained", "frozen", "base", "tied", "buffer"]  # a base is frozen too, and never travels

PIECE_WEIGHTS = 1 << 20
_PRECISIONS = {"float32", "bfloat16", "float16"}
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
    def is_float(self) -> bool:
        return DTYPES[self.dtype].is_floating_point

    @property
    def is_held(self) -> bool:
        """Whether the server has values of its own for it."""
        return self.kind not in ("tied", "base")

    @property
    def is_averaged(self) -> bool:
        """Of a buffer. Statistics have a mean over workers; a blend of two queues, masks or counters is nonsense."""
        name = self.name.rpartition(".")[2]
        is_statistic = len(self.shape) < 2 or bool(_STATISTIC.search(name))
        return self.is_float and is_statistic and not _STORE.search(name)

    def __str__(self) -> str:
        kind = f"tied to {self.tied_to}" if self.tied_to else "frozen" if self.kind == "base" else self.kind
        return f"{self.dtype}{list(self.shape)}, {kind}"


def plain_name(name: str) -> str:
    """The name without the wrapper that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class Layout:
    def __init__(
        self,
        model: nn.Module,
        is_trained: Mapping[str, bool] | None = None,
        base: Collection[str] = (),
        types: Mapping[str, str] | None = None,
        may_be_empty: bool = False,
    ) -> None:
        """A parameter counts as trained if `is_trained` says so by name, or else if it requires a gradient.

        An entry takes the run's precision from `types`. The model keeps its own, and what travels is converted.
        """
        self.model, types = model, types or {}
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        self._written: dict[str, None] = {}
        own = self._classify(is_trained or {}, set(base), types)
        self._own_entries = {entry.name: entry for entry in own}
        self.entries = [_in_precision(entry, types.get(entry.name)) for entry in own]
        self.trained = [entry for entry in self.entries if entry.kind == "trained"]
        self.frozen = [entry for entry in self.entries if entry.kind == "frozen"]
        self.base = [entry for entry in self.entries if entry.kind == "base"]
        self.untrained = [entry for entry in self.entries if entry.kind in ("frozen", "base")]
        # The frozen tensors that take the server's values. The others are in a form of their own, and stay.
        self.following = [entry for entry in self.frozen if self._is_as_in_the_run(entry)]
        self.buffers = [entry for entry in self.entries if entry.kind == "buffer"]
        self.shapes = tuple(entry.shape for entry in self.trained)
        self.size = sum(entry.size for entry in self.trained)
        self.fingerprint = hashlib.sha256(msgspec.json.encode(self.entries)).hexdigest()
        self.starts = list(itertools.accumulate((entry.size for entry in self.trained), initial=0))
        # What a pull can hold. The view is fp32 whatever the model's own types, and travels in pieces.
        self.view_pieces = [Entry(e.name, "trained", "float32", (size,)) for e in self.trained for size in _cut(e.size)]
        self.pulled = self.view_pieces + self.buffers + self.frozen
        if not (self.size or may_be_empty):
            raise UsageError("the model has no weights to train")

    def tensors(self, entries: Iterable[Entry]) -> list[Tensor]:
        """The model's tensors as they are now. Looked up each time, since modules may replace their buffers."""
        return [getattr(*self._homes[entry.name], None) for entry in entries]  # type: ignore[misc]

    def values(self, entry: Entry) -> Tensor:
        """Also of a tensor that is quantised or offloaded."""
        return packed.values_of(*self._homes[entry.name])

    def bytes_of(self, entries: Sequence[Entry], tensors: Iterable[Tensor] | None = None) -> list[Buffer]:
        """As they travel. Copies, since the model trains on meanwhile."""
        pairs = zip(entries, self.tensors(entries) if tensors is None else tensors, strict=True)
        return [bytes(raw_bytes(tensor.detach().to(DTYPES[entry.dtype]))) for entry, tensor in pairs]

    def upload_of(self, entries: Sequence[Entry]) -> list[Chunk]:
        """The same in parts, which for a large model wait on disk."""
        return kept_for_upload(self.bytes_in_turn(entries), sum(entry.nbytes for entry in entries))

    def bytes_in_turn(self, entries: Sequence[Entry]) -> Iterator[Buffer]:
        return (raw_bytes(self._stored(entry).to(DTYPES[entry.dtype])) for entry in entries)

    def assign(self, entries: Iterable[Entry], values: Iterable[Tensor]) -> None:
        for entry, value in zip(entries, values, strict=True):
            packed.give_memory(tensor := self.tensors([entry])[0])
            copy_into(tensor, value)
            self.note_written(entry)

    def note_written(self, entry: Entry) -> None:
        self._written[entry.name] = None

    def take_written(self) -> list[str]:
        """The tensors that gradwire has set since the last call. The other ranks of a group need them."""
        written, self._written = self._written, {}
        return list(written)

    def training_also(self, names: Collection[str]) -> Layout:
        is_trained = {entry.name: entry.kind == "trained" or entry.name in names for entry in self.entries}
        return self.on(self.model, is_trained)

    def on(self, model: nn.Module, is_trained: Mapping[str, bool] | None = None) -> Layout:
        """The same for another instance of the model."""
        is_trained = is_trained or {entry.name: entry.kind == "trained" for entry in self.entries}
        return Layout(model, is_trained, [entry.name for entry in self.base], types_of(self.entries))

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each trained tensor."""
        pieces = vector.split([entry.size for entry in self.trained])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def pieces_of(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, one for each of `view_pieces`."""
        return list(vector.split([entry.size for entry in self.view_pieces]))

    def span_of(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def indices_in(self, span: slice) -> range:
        return range(bisect.bisect_right(self.starts, span.start) - 1, bisect.bisect_left(self.starts, span.stop))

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
        return digest(self.tensors(self.following))

    def pull_bytes(self, with_frozen: bool = False) -> int:
        entries = self.buffers + self.frozen if with_frozen else self.buffers
        return 4 * self.size + sum(entry.nbytes for entry in entries)

    @property
    def whole_bytes(self) -> int:
        """With the base, which would travel if it thawed."""
        return self.pull_bytes(with_frozen=True) + sum(entry.nbytes for entry in self.base)

    def reset_buffers(self, values: Sequence[Tensor]) -> None:
        """Like `assign`, and also for a buffer that a module has replaced with one of another form."""
        for entry, buffer, value in zip(self.buffers, self.tensors(self.buffers), values, strict=True):
            if not _fits(own := self._own_entries[entry.name], buffer):
                setattr(*self._homes[entry.name], value.to(DTYPES[own.dtype], copy=True))
        self.assign(self.buffers, values)

    def check_buffers(self) -> None:
        for entry, buffer in zip(self.buffers, self.tensors(self.buffers), strict=True):
            if not _fits(self._own_entries[entry.name], buffer):
                raise UsageError(
                    f"the buffer {entry.name} changed its shape or type during training, and workers cannot share such "
                    "a buffer. If it takes its shape from the first batch, as observers do, run one forward pass "
                    "when you build the model. Otherwise register it with persistent=False."
                )

    def read_buffers(self, indices: Sequence[int], data: Buffer) -> dict[int, Tensor]:
        if len(set(indices)) != len(indices) or not all(0 <= index < len(self.buffers) for index in indices):
            raise PeerError("a message names a buffer that the model does not have")
        return dict(zip(indices, read_tensors([self.buffers[index] for index in indices], data), strict=True))

    def _stored(self, entry: Entry) -> Tensor:
        return self.tensors([entry])[0].detach()

    def _make_trainable(self, tensor: Tensor) -> None:
        packed.give_memory(tensor)

    def _is_as_in_the_run(self, entry: Entry) -> bool:
        tensor = self.tensors([entry])[0]
        is_plain = not packed.is_absent(tensor) and not (entry.is_float and packed.is_packed(tensor))
        return entry == self._own_entries[entry.name] and is_plain

    def _classify(self, is_trained: Mapping[str, bool], base: set[str], types: Mapping[str, str]) -> list[Entry]:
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
            _check_form(name, kind, tensor)
            if kind == "trained":
                self._make_trainable(tensor)
            kind = "base" if kind == "frozen" and name in base else kind
            if original != name:
                kind = "tied"
            elif (
                kind == "trained"
                and _has_address(tensor)
                and first_at_address.setdefault(tensor.data_ptr(), name) != name
            ):
                other = first_at_address[tensor.data_ptr()]
                raise UsageError(f"{name} shares memory with {other}: tie them by assigning the parameter, not .data")
            entries.append(Entry(name, kind, *_form_of(tensor, types.get(name)), original if kind == "tied" else ""))
        return entries


def types_of(entries: Iterable[Entry]) -> dict[str, str]:
    return {entry.name: entry.dtype for entry in entries}


def _cut(size: int) -> list[int]:
    return [min(PIECE_WEIGHTS, size - start) for start in range(0, size, PIECE_WEIGHTS)]


def _has_address(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and not packed.is_sharded(tensor)


def _check_form(name: str, kind: Kind, tensor: Tensor) -> None:
    is_odd = tensor.layout != torch.strided or dtype_name(tensor.dtype) not in DTYPES
    if is_odd or (kind == "trained" and tensor.is_complex()):
        raise UsageError(
            f"{name} is a sparse or complex tensor, or one that torch has quantised: gradwire cannot hold it"
        )
    if kind != "frozen" and packed.is_packed(tensor):
        form = f"quantised ({packed.quantisation_of(tensor)})" if not tensor.is_meta else "offloaded, or a meta tensor"
        raise UsageError(f"{name} is {form}, and only a frozen weight may be")


def _form_of(tensor: Tensor, type_in_run: str | None) -> tuple[str, tuple[int, ...]]:
    """Of its values. A run of format 1 holds a quantised tensor's integers instead."""
    own = dtype_name(tensor.dtype)
    if tensor.is_floating_point() or not packed.quantisation_of(tensor) or own == type_in_run:
        return own, tuple(tensor.shape)
    return "float32", packed.shape_of(tensor)


def _in_precision(entry: Entry, dtype: str | None) -> Entry:
    return msgspec.structs.replace(entry, dtype=dtype) if {entry.dtype, dtype} <= _PRECISIONS else entry


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """One that `device_map` has spread stays. `Module.to` makes two tensors of a buffer that two modules share."""
    if any(len(set(vars(module).get("hf_device_map", {}).values())) > 1 for module in model.modules()):
        return model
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
    return list(tensors_in(entries, data))


def tensors_in(entries: Sequence[Entry], data: Buffer) -> Iterator[Tensor]:
    """Tensors whose bytes lie end to end. Each is copied out only when its turn comes."""
    if len(data) != sum(entry.nbytes for entry in entries):
        raise PeerError("a message's size does not fit the model's tensors")
    starts, view = itertools.accumulate((entry.nbytes for entry in entries), initial=0), memoryview(data)
    places = zip(entries, starts, strict=False)
    return (from_raw_bytes(view[at : at + entry.nbytes], DTYPES[entry.dtype], entry.shape) for entry, at in places)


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
