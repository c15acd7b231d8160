"""Keeping every rank's weights as the leader has them from the run."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwire.core.errors import UsageError
from gradwire.core.model.base import Origin, lay_out
from gradwire.core.model.layout import Entry, Layout
from gradwire.core.model.packed import is_packed, is_sharded
from gradwire.core.model.stand_in import stand_in
from gradwire.core.tensors.raw import copy_into, word_sums
from gradwire.worker.script.group.ranks import Ranks
from gradwire.worker.script.optimizers import Optimizers

_FIRST_LOOKS = 4  # at the values of a base; later, only a change that torch has noted is seen before the end


def group_weights(model: nn.Module, optimizers: Optimizers, ranks: Ranks) -> Replicated:
    if len(set(ranks.from_all(Layout(model).fingerprint))) > 1:
        raise UsageError("the ranks hold different parts of the model, as under pipelining: use DDP or FSDP2")
    return (Sharded if any(map(is_sharded, model.parameters())) else Replicated)(model, optimizers, ranks)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 keeps gathered copies, and would go on computing with those."""
    for module in model.modules():
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            module.reshard()  # type: ignore[operator]


class Replicated:
    """Under DDP. The leader's own model is in the run, as that of a script with one process is."""

    def __init__(self, model: nn.Module, optimizers: Optimizers, ranks: Ranks) -> None:
        self._own, self._optimizers, self._ranks = Layout(model), optimizers, ranks
        self._entries = {entry.name: entry for entry in self._own.entries}
        self.in_the_run: tuple[Layout, Origin] | None = None  # the leader's, if that is not the model itself

    def collect(self, is_last: bool) -> None:
        """Before the leader looks at the model."""

    def spread(self, names: Sequence[str]) -> None:
        """After the leader has written these."""
        for tensor in self._own.tensors(self._entries[name] for name in names):
            values = tensor.detach() if self._ranks.is_leader else torch.empty_like(tensor)
            self._ranks.copy_from_leader(values)
            if not self._ranks.is_leader:
                self._set(tensor, values)

    @torch.no_grad()
    def _set(self, tensor: Tensor, values: Tensor) -> None:
        for copy in self._optimizers.copies_of(tensor):
            _local(copy).add_((values - _local(tensor)).to(_local(copy)))
        copy_into(_local(tensor), values)


class Sharded(Replicated):
    """Under FSDP2. The leader has a stand-in on its host, with the tensors that the server holds and no base.

    Tensors are gathered one at a time, as FSDP2 itself gathers them.
    """

    def __init__(self, model: nn.Module, optimizers: Optimizers, ranks: Ranks) -> None:
        super().__init__(model, optimizers, ranks)
        layout, origin = lay_out(model)
        self._watched = [entry for entry in layout.entries if entry.kind != "tied"]
        self._sharded = dict(zip(self._entries, self._own.tensors(self._own.entries), strict=True))
        self._base, self._looks = {entry.name for entry in layout.base}, 0
        values = [self._gathered(entry) for entry in layout.entries if entry.is_held]
        self.in_the_run = (layout.on(stand_in(layout.entries, values)), origin) if ranks.is_leader else None
        self._marks, self._sums = self._marks_now(), self._sums_of(self._watched)

    def collect(self, is_last: bool) -> None:
        marks, self._marks, self._looks = self._marks, self._marks_now(), self._looks + 1
        is_thorough = is_last or self._looks <= _FIRST_LOOKS
        read = [e for e in self._watched if is_thorough or e.name not in self._base or marks[e] != self._marks[e]]
        sums = self._sums_of(read)
        differing = [
            e in sums and (sums[e] != self._sums[e] or marks[e][1] != self._marks[e][1]) for e in self._watched
        ]
        self._sums |= sums
        for entry, ranks in zip(self._watched, self._ranks.sum(list(map(int, differing))), strict=True):
            if ranks:
                self._base.discard(entry.name)
                self._take(entry, self._gathered(entry))

    def spread(self, names: Sequence[str]) -> None:
        entries = [self._entries[name] for name in names]
        reshard(self._own.model) if entries else None
        for entry in entries:
            tensor = self._tensor(entry)
            whole = torch.empty(entry.shape, dtype=tensor.dtype, device=_device_for(tensor))
            if self.in_the_run:
                whole.copy_(self.in_the_run[0].values(entry))
            self._set(tensor, self._own_part(whole, tensor))
        self._base.difference_update(names)
        self._sums |= self._sums_of([entry for entry in self._watched if entry.name in set(names)])

    def _own_part(self, whole: Tensor, like: Tensor) -> Tensor:
        if not is_sharded(like):
            self._ranks.copy_from_leader(whole)
            return whole
        distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
        return _local(distribute(whole, like.device_mesh, like.placements)).to(_local(like).device)  # type: ignore[attr-defined]

    def _take(self, entry: Entry, values: Tensor) -> None:
        if self.in_the_run:
            self.in_the_run[0].assign([entry], [values])
            self.in_the_run[0].tensors([entry])[0].requires_grad_(self._tensor(entry).requires_grad)

    def _gathered(self, entry: Entry) -> Tensor:
        """Empty on the other ranks."""
        tensor = self._tensor(entry).detach()
        whole = tensor.to(_device_for(tensor)).full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        return whole.to("cpu", copy=True) if self._ranks.is_leader else torch.empty(0)

    def _tensor(self, entry: Entry) -> Tensor:
        """The module holds a gathered copy for part of the time, and may replace a buffer."""
        return self._own.tensors([entry])[0] if entry.kind == "buffer" else self._sharded[entry.name]

    def _marks_now(self) -> dict[Entry, tuple[int, bool]]:
        return {entry: (self._tensor(entry)._version, self._tensor(entry).requires_grad) for entry in self._watched}

    def _sums_of(self, entries: Sequence[Entry]) -> dict[Entry, int]:
        parts = (_local(self._tensor(entry)) for entry in entries)
        return dict(zip(entries, word_sums([torch.empty(0) if is_packed(p) else p for p in parts]), strict=True))


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def _device_for(tensor: Tensor) -> torch.device:
    """Of its collectives. A shard may be offloaded to the host."""
    return torch.device(tensor.device_mesh.device_type) if is_sharded(tensor) else tensor.device  # type: ignore[attr-defined]
