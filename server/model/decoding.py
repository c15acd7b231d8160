"""A push as tensors. One that is malformed or not finite is refused before any of it touches the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwire.compression.delta import Delta, Doubles
from gradwire.compression.registry import decode
from gradwire.core.errors import PeerError
from gradwire.core.model.fragments import Fragment, Fragments
from gradwire.core.model.layout import Layout
from gradwire.server.model.requests import MAJORITY, AddPush

_OVERFLOW_NORM = 1e15  # optimizers square their input, and fp32 ends near 1e38
_MAX_WEIGHT = 1e12


@dataclass(frozen=True)
class Contribution:
    """A decoded push."""

    sender: str
    fragment: Fragment
    delta: Delta
    payload: memoryview | None  # None once the delta is no longer what it decodes to
    weight: float
    samples: int
    untouched: frozenset[int]
    buffers: dict[int, Tensor]
    edits: dict[int, Tensor] = field(default_factory=dict)  # by trained tensor
    norm: float = 0.0
    norms: Doubles | None = None  # by tensor, where there are other workers to compare with


def decode_push(request: AddPush, layout: Layout, fragments: Fragments, device: torch.device) -> Contribution:
    """Raises PeerError."""
    push, body = request.push, request.body
    if push.weight > _MAX_WEIGHT or push.payload_bytes + push.edit_bytes > len(body):
        raise PeerError("its weight or size is impossible")
    if any(index >= len(layout.trained) for index in push.untouched + push.edited):
        raise PeerError("it names a tensor that the model does not have")
    fragment, payload = fragments.named(push.fragment), body[: push.payload_bytes]
    delta = decode(payload, fragment.shapes, device)
    buffers = layout.read_buffers(push.buffers, body[push.payload_bytes : len(body) - push.edit_bytes])
    for index, value in buffers.items():
        if value.is_floating_point() and not value.float().isfinite().all():
            raise PeerError(f"its {layout.buffers[index].name} is not finite")
    norms = delta.norms(fragment.shapes) if request.workers >= MAJORITY else None
    if (norm := delta.norm() if norms is None else math.hypot(*norms)) > _OVERFLOW_NORM:
        raise PeerError(f"its norm of {norm:.3g} would overflow")
    counted = (push.weight, request.samples, frozenset(push.untouched), buffers, _edits(request, layout, device))
    return Contribution(request.sender, fragment, delta, payload, *counted, norm, norms)


def _edits(request: AddPush, layout: Layout, device: torch.device) -> dict[int, Tensor]:
    edited, body = request.push.edited, request.body
    if not edited:
        return {}
    if len(set(edited)) < len(edited):
        raise PeerError("it names a tensor twice")
    entries = [layout.trained[index] for index in edited]
    delta = decode(body[len(body) - request.push.edit_bytes :], tuple(entry.shape for entry in entries))
    if delta.norm() > _OVERFLOW_NORM:
        raise PeerError("its edits would overflow")
    return dict(zip(edited, delta.dense().to(device).split([entry.size for entry in entries]), strict=True))
