"""A model under FSDP2, as the run sees it. No rank has more than one of its trained tensors whole at a time."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.model.base import Origin, lay_out
from gradwire.core.model.layout import Entry, Layout
from gradwire.core.model.packed import is_absent, is_packed, is_sharded
from gradwire.core.model.stand_in import placeholder, stand_in
from gradwire.core.tensors.raw import word_sums
from gradwire.worker.offers import OwnModel
from gradwire.worker.script.group.calls import Calls, on_every_rank
from gradwire.worker.script.group.placement import local, own_part
from gradwire.worker.script.group.ranks import Ranks, reshard
from gradwire.worker.script.group.shards import RankMirror, RankShard
from gradwire.worker.script.group.weights import Replicated
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.script_model import ScriptModel
from gradwire.worker.sync.shard import Shard

_FIRST_LOOKS = 4  # at the values of a base; later, only a change that torch has noted is seen before the end


class Sharded(Replicated):
    """The leader has a stand-in on its host, with the buffers and with frozen weights that are no base."""

    role = "model"

    def __init__(self, model: nn.Module, optimizers: Optimizers, ranks: Ranks) -> None:
        super().__init__(model, optimizers, ranks)
        self.calls: Calls = Calls(ranks)
        self.calls.add(self)
        layout, origin = lay_out(model)
        self._sharded = dict(zip(self._entries, self._own.tensors(self._own.entries), strict=True))
        self.device = local(self._sharded[layout.trained[0].name]).device
        self._watched = [entry for entry in layout.entries if entry.kind not in ("tied", "trained")]
        self._base, self._looks = {entry.name for entry in layout.base}, 0
        held = [entry for entry in layout.entries if entry.is_held]
        values = [placeholder(e) if e.kind == "trained" else self._gathered(e.name) for e in held]
        self._stand_in: Layout | None = None
        if ranks.is_leader:
            make = functools.partial(_StandInLayout, self)
            own = OwnModel(stand_in(layout.entries, values), make)
            self._stand_in = make(own.model, None, self._base)
            self.script_model = _ShardedModel(own, optimizers, self, (self._stand_in, origin))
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
                self._take(entry)

    def spread(self, names: Sequence[str]) -> None:
        entries = [entry for entry in self._watched if entry.name in set(names) and entry.name not in self._base]
        for entry in entries:
            self._scatter(entry.name, self._stand_in.tensors([entry])[0] if self._stand_in else None)
        self._sums |= self._sums_of(entries)

    @on_every_rank
    def split(self, trained: list[str], layout: Layout | None = None) -> tuple[Mirror, Shard]:
        """For the leader's `layout`, in which these are trained."""
        run = layout or Layout(self._own.model, dict.fromkeys(self._entries, False) | dict.fromkeys(trained, True))
        self._watched = [entry for entry in self._watched if entry.name not in set(trained)]
        sharded = [self._sharded[name] for name in trained]
        mirror = RankMirror(self._own.model, run, sharded, self._optimizers, self.calls)
        return mirror, RankShard(mirror, run)

    @on_every_rank
    def read(self, name: str) -> Tensor:
        return self._gathered(name)

    @on_every_rank
    def write(self, name: str, values: Tensor | None = None) -> None:
        self._scatter(name, values)

    def _scatter(self, name: str, values: Tensor | None) -> None:
        reshard(self._own.model)
        tensor: Any = self._tensor(name)
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=_device_for(tensor))
        if values is not None:
            whole.copy_(values.detach())
        if is_sharded(tensor):
            whole = own_part(whole, tensor.device_mesh, tensor.placements).to(local(tensor).device)
        else:
            self._ranks.copy_from_leader(whole)
        self._set(tensor, whole)

    def _take(self, entry: Entry) -> None:
        """A tensor of the base stays where it is. That it needs a gradient is enough to have it shared."""
        is_base = entry.name in self._base
        values = None if is_base else self._gathered(entry.name)
        if self._stand_in:
            self._stand_in.assign([entry], [values]) if values is not None else None
            self._stand_in.tensors([entry])[0].requires_grad_(is_base or self._tensor(entry.name).requires_grad)

    def _gathered(self, name: str) -> Tensor:
        """Empty on the other ranks."""
        tensor = self._tensor(name).detach()
        whole = tensor.to(_device_for(tensor)).full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        return whole.to("cpu", copy=True) if self._ranks.is_leader else torch.empty(0)

    def _tensor(self, name: str) -> Tensor:
        """The module holds a gathered copy for part of the time, and may replace a buffer."""
        entry = self._entries[name]
        return self._own.tensors([entry])[0] if entry.kind == "buffer" else self._sharded[name]

    def _marks_now(self) -> dict[Entry, tuple[int, bool]]:
        return {e: (self._tensor(e.name)._version, self._tensor(e.name).requires_grad) for e in self._watched}

    def _sums_of(self, entries: Sequence[Entry]) -> dict[Entry, int]:
        parts = (local(self._tensor(entry.name)) for entry in entries)
        return dict(zip(entries, word_sums([torch.empty(0) if is_packed(p) else p for p in parts]), strict=True))


class _StandInLayout(Layout):
    """The values of its trained tensors and of its base are with the ranks."""

    def __init__(
        self,
        group: Sharded,
        model: nn.Module,
        is_trained: Mapping[str, bool] | None = None,
        base: Collection[str] = (),
        types: Mapping[str, str] | None = None,
    ) -> None:
        self._group = group
        super().__init__(model, is_trained, base, types)

    def values(self, entry: Entry) -> Tensor:
        is_with_ranks = entry.kind == "trained" or is_absent(self.tensors([entry])[0])
        return self._group.read(entry.name) if is_with_ranks else super().values(entry)

    def assign(self, entries: Iterable[Entry], values: Iterable[Tensor]) -> None:
        for entry, value in zip(entries, values, strict=True):
            if entry.kind == "trained":
                self._group.write(entry.name, values=value)
                self.note_written(entry)
            else:
                super().assign([entry], [value])

    def _stored(self, entry: Entry) -> Tensor:
        return self.values(entry)

    def _make_trainable(self, tensor: Tensor) -> None:
        """It stays a placeholder."""


class _ShardedModel(ScriptModel):
    def __init__(self, own: OwnModel, optimizers: Optimizers, group: Sharded, first: tuple[Layout, Origin]) -> None:
        super().__init__(own, optimizers, first)
        self._group, self.device = group, group.device

    def split(self, layout: Layout) -> tuple[Mirror, Shard]:
        return self._group.split([entry.name for entry in layout.trained], layout=layout)


def _device_for(tensor: Tensor) -> torch.device:
    """Of its collectives. A shard may be offloaded to the host."""
    return torch.device(tensor.device_mesh.device_type) if is_sharded(tensor) else tensor.device  # type: ignore[attr-defined]
