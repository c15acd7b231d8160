"""Models for a server, which never runs them: one with no code, and one without its base."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwire.core.model.layout import Entry
from gradwire.core.model.packed import ABSENT
from gradwire.core.tensors.raw import DTYPES


def stand_in(entries: Sequence[Entry], values: Sequence[Tensor] | None = None) -> nn.Module:
    """A model with this layout. `values` are those of the entries that a server holds."""
    model, given = nn.Module(), iter(values or ())
    for entry in entries:
        if entry.kind == "tied":
            tensor = getattr(model, entry.tied_to)
        elif entry.kind == "base":
            tensor = placeholder(entry)
        else:
            tensor = next(given) if values else torch.zeros(entry.shape, dtype=DTYPES[entry.dtype])
            tensor = tensor if entry.kind == "buffer" else nn.Parameter(tensor, entry.kind == "trained")
        (model._parameters if isinstance(tensor, nn.Parameter) else model._buffers)[entry.name] = tensor
    return model


def placeholder(entry: Entry) -> nn.Parameter:
    """It has the entry's shape, and takes no memory until the layout assigns it values."""
    parameter = nn.Parameter(torch.zeros((), dtype=DTYPES[entry.dtype]).expand(entry.shape), requires_grad=False)
    setattr(parameter, ABSENT, True)
    return parameter
