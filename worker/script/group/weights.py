"""Keeping every rank's weights as the leader has them from the run."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwire.core.model.layout import Layout
from gradwire.core.tensors.raw import copy_into
from gradwire.worker.script.group.calls import Calls
from gradwire.worker.script.group.placement import local
from gradwire.worker.script.group.ranks import Ranks
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.script_model import ScriptModel


class Replicated:
    """Under DDP. The leader's own model is in the run, as that of a script with one process is."""

    def __init__(self, model: nn.Module, optimizers: Optimizers, ranks: Ranks) -> None:
        self._own, self._optimizers, self._ranks = Layout(model), optimizers, ranks
        self._entries = {entry.name: entry for entry in self._own.entries}
        self.script_model: ScriptModel | None = None  # the leader's, if that is not the model itself
        self.calls: Calls | None = None  # if the leader can do nothing without the other ranks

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
            local(copy).add_((values - local(tensor)).to(local(copy)))
        copy_into(local(tensor), values)
