"""The run's final weights, from their arrival until the script's block ends."""

from __future__ import annotations

from collections.abc import Sequence

from gradwire.core.errors import PeerError
from gradwire.core.model.layout import Entry, Layout, tensors_in
from gradwire.core.tensors.heap import give_back_freed_memory
from gradwire.core.tensors.spool import Chunk, bytes_in, is_large, spool_for


class FinalWeights:
    """Those of a large model wait on disk, since they would be one more copy of it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._spool = spool_for(4 * layout.size)
        self._parts: list[Chunk] = []
        self._room = sum(entry.nbytes for entry in layout.entries if entry.is_held)
        self._tensors: list[tuple[Entry, list[Chunk]]] = []

    @property
    def is_whole(self) -> bool:
        return bool(self._tensors)

    def add(self, part: memoryview) -> None:
        self._room -= len(part)
        if self._room < 0 or not len(part):
            raise PeerError("the final weights do not fit the model's tensors")
        self._parts.append(self._spool.put(part))

    def close(self, names: Sequence[str]) -> None:
        """The parts were those of these tensors."""
        by_name = {entry.name: entry for entry in self._layout.entries if entry.is_held}
        if not by_name.keys() >= set(names):
            raise PeerError("the final weights name a tensor that the model does not have")
        parts, tensors = iter(self._parts), []
        for entry in (by_name[name] for name in names):
            own, missing = [], entry.nbytes
            while missing > 0 and (part := next(parts, None)) is not None:
                own.append(part)
                missing -= len(part)
            tensors.append((entry, own))
        if next(parts, None) is not None or any(sum(map(len, own)) != entry.nbytes for entry, own in tensors):
            raise PeerError("the final weights do not fit the model's tensors")
        self._tensors = tensors

    def write_into_model(self) -> None:
        for entry, parts in self._tensors:
            self._layout.assign([entry], tensors_in([entry], b"".join(map(bytes_in, parts))))
            give_back_freed_memory() if is_large(self._layout.size) else None
