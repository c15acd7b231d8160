"""The weights that a run starts from, and the device on which the server keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from gradwire.core.model.base import Origin
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.tensors.transfer import CPU
from gradwire.server.storage.checkpoints import tensors_of
from gradwire.server.storage.stored_weights import file_digest, load_weights
from gradwire.server.storage.weight_store import WeightStore, newest_weights

_WEIGHTS_FOR_A_GPU = 2**22  # below this, launching kernels takes longer than the CPU's passes
_COPIES_ON_A_GPU = 8  # weights, view, sums, the optimizer's state and a copy for validation


@dataclass(frozen=True)
class FirstWeights:
    layout: Layout  # a checkpoint's may train more than the model does as built
    checkpoint: dict[str, Any] | None = None
    digest: str | None = None  # of the checkpoint's file, or else of the one that --init-from named


def load_first_weights(layout: Layout, origin: Origin, store: WeightStore, init_from: str | None) -> FirstWeights:
    """Into the model, before an optimizer is built on it."""
    if found := store.find_checkpoint():
        path, state = found
        layout = layout.training_also(state["trained"])
        store.restore_frozen(layout, state)
        stored = tensors_of(state)
        layout.assign(layout.trained, [stored[entry.name] for entry in layout.trained])
        return FirstWeights(layout, state, file_digest(path))
    if init_from:
        path = newest_weights(init_from)
        return FirstWeights(load_weights(path, layout, origin.fingerprints), digest=file_digest(path))
    return FirstWeights(layout)


def place_model(layout: Layout, device: torch.device) -> torch.device:
    """Where the arithmetic runs. A hook may mix trained and frozen weights, so the whole model is there."""
    own = layout.tensors(layout.trained[:1])[0].device
    chosen = own if own.type == "cuda" else device if _is_worth_a_gpu(layout, device) else CPU
    if chosen.type == "cuda" and not layout.base:
        move_model(layout.model, chosen)
    return chosen


def _is_worth_a_gpu(layout: Layout, device: torch.device) -> bool:
    """It must leave most of the memory to workers on the same card."""
    if device.type != "cuda" or layout.base or layout.size < _WEIGHTS_FOR_A_GPU:
        return False
    return _COPIES_ON_A_GPU * 4 * layout.size < torch.cuda.mem_get_info(device)[0] / 4
