"""What a model holds besides tensors.

Extra state is what `get_extra_state` gives. It has no mean, so the latest worker's stands. Plain attributes,
such as a temperature or `requires_grad`, travel only when a step hook sets them on the server.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gradwire.core.errors import UsageError
from gradwire.core.model.layout import plain_name
from gradwire.core.tensors.tree import flatten, map_tensors


class ExtraState:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._owners = {
            plain_name(f"{name}._extra_state").lstrip("."): module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        for key, value in self.read().items():
            try:
                flatten(value)
            except TypeError as error:
                raise UsageError(f"{key} can be neither sent nor saved without pickle: {error}") from None

    def read(self) -> dict[str, Any]:
        """By its key in the state dict."""
        return {key: module.get_extra_state() for key, module in self._owners.items()}

    def attributes(self) -> dict[str, Any]:
        held = ((name, key, value) for name, holder in self._holders().items() for key, value in vars(holder).items())
        plain = {f"{n}:{key}": v for n, key, v in held if type(v) in (bool, int, float, str) and key[0] != "_"}
        return plain | {f"{name}:requires_grad": p.requires_grad for name, p in self._model.named_parameters()}

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        holders = self._holders() if attributes else {}
        for place, value in attributes.items():
            name, _, key = place.rpartition(":")
            if name in holders and not key.startswith("_") and not callable(getattr(holders[name], key, None)):
                setattr(holders[name], key, value)

    def _holders(self) -> dict[str, Any]:
        return {**dict(self._model.named_modules()), **dict(self._model.named_parameters())}

    def write(self, values: Mapping[str, Any]) -> None:
        for key in self._owners.keys() & values.keys():
            self._owners[key].set_extra_state(map_tensors(values[key], torch.clone))
