"""A second instance of the job's model, for forward passes on the server while the optimizer steps the first."""

from __future__ import annotations

import torch

from gradwire.core.errors import UsageError
from gradwire.core.job.building import build_another
from gradwire.core.job.definition import Job
from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.frozen import touched_by_modes
from gradwire.core.model.layout import Layout, first_difference, move_model
from gradwire.core.model.modes import enter_training_mode
from gradwire.core.model.packed import is_packed
from gradwire.core.tensors.transfer import on_gpu
from gradwire.server.model.global_model import ModelValues


class ModelCopy:
    def __init__(self, job: Job, seed: int, first: Layout, device: torch.device) -> None:
        with on_gpu(device):
            self.model, self.device = build_another(job, seed, first.model), device
        enter_training_mode(self.model)
        self._modes = [(module, module.training) for module in self.model.modules()]
        self._extra = ExtraState(self.model)
        self.follow(first)

    def follow(self, first: Layout) -> None:
        """Take the first model's layout. The frozen weights are held once, unless eval() may change them."""
        self.layout = layout = first.on(self.model)
        if difference := first_difference(layout.entries, first.entries, "on the first call"):
            raise UsageError(f"the job's model() builds another model on each call: {difference}")
        for own in layout.tensors(layout.trained):
            own.data = own.data.clone()  # it may have been frozen, and so shared
        pairs, private = (
            zip(layout.tensors(layout.untrained), first.tensors(first.untrained), strict=True),
            touched_by_modes(layout),
        )
        self._private = []
        for own, original in (pair for pair in pairs if not is_packed(pair[0])):
            own.data = original.data.clone() if id(own) in private else original.data
            self._private += [(own, original.data)] if id(own) in private else []
        move_model(self.model, self.device)

    def load(self, values: ModelValues) -> None:
        """In training mode, since layers that merge an adapter on eval() must do so with the new weights."""
        for module, is_training in self._modes:
            if module.training != is_training:
                module.train(is_training)
        for own, original in self._private:
            own.data.copy_(original)
        values.write_into(self.layout, self._extra)
