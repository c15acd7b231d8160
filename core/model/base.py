"""The base: frozen weights that stay on the machines which compute with them. A run knows only their fingerprints."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from torch import nn

from gradwire.core.model.adapter import Adapter, Pretrained, find_adapter, find_pretrained
from gradwire.core.model.fingerprints import Fingerprints, as_decomposed
from gradwire.core.model.layout import Entry, Layout, types_of
from gradwire.core.model.packed import is_packed

MOST_SENT_BYTES = 64 * 10**6  # of frozen weights; up to here, model.pt is whole and a worker is given what it lacks


class Origin(msgspec.Struct, frozen=True):
    """What a run knows of its model besides the tensors that it holds."""

    fingerprints: Fingerprints = {}  # of the base
    adapter: Adapter | None = None
    pretrained: Pretrained | None = None

    def with_fingerprints(self, found: Fingerprints) -> Origin:
        computed = {name for name in found if self.adapter and self.adapter.has_decomposed(name)}
        return msgspec.structs.replace(
            self, fingerprints=found | {name: as_decomposed(found[name]) for name in computed}
        )


def lay_out(model: nn.Module, earlier: Sequence[Entry] = ()) -> tuple[Layout, Origin]:
    """For the first model of a run. A resumed run keeps the base of its `earlier` layout.

    The origin still lacks the fingerprints, which take a pass over the base.
    """
    adapter = find_adapter(model)
    base = [entry.name for entry in earlier if entry.kind == "base"] if earlier else _base_of(Layout(model), adapter)
    layout = Layout(model, None, base, types_of(each for each in earlier if each.kind == "base" or not each.is_float))
    return layout, Origin({}, adapter, find_pretrained(model))


def _base_of(whole: Layout, adapter: Adapter | None) -> list[str]:
    is_large = sum(entry.nbytes for entry in whole.frozen) > MOST_SENT_BYTES
    if not is_large and not any(map(is_packed, whole.tensors(whole.frozen))):
        return []
    needed = set(adapter.keys.values()) if adapter else set()  # for its file
    needed |= {entry.tied_to for entry in whole.entries if entry.name in needed}
    return [entry.name for entry in whole.frozen if entry.is_float and entry.name not in needed]
