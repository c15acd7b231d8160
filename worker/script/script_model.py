"""A script's model, as the run is to see it."""

from __future__ import annotations

from gradwire.core.model.base import Origin, lay_out
from gradwire.core.model.layout import Layout
from gradwire.worker.offers import OwnModel
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.sync.shard import Shard


class ScriptModel:
    def __init__(self, own: OwnModel, optimizers: Optimizers, first: tuple[Layout, Origin] | None = None) -> None:
        self.own, self._optimizers, self._first = own, optimizers, first
        whole = first[0] if first else Layout(own.model)
        self.device = whole.tensors(whole.trained[:1])[0].device

    @property
    def first_layout(self) -> Layout:
        """That it would give a run."""
        return self._laid_out()[0]

    def origin(self) -> Origin:
        """The first call takes a pass over the base."""
        layout, origin = self._laid_out()
        return origin.with_fingerprints(self.own.fingerprints(layout, layout.base))

    def split(self, layout: Layout) -> tuple[Mirror, Shard]:
        mirror = Mirror(layout, self._optimizers)
        return mirror, Shard(mirror)

    def _laid_out(self) -> tuple[Layout, Origin]:
        self._first = self._first or lay_out(self.own.model)
        return self._first
