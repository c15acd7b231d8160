"""A worker's copy of the model: the view, its own weights, and what it has not pushed yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.compression.codec import Codec
from gradwire.compression.delta import Delta
from gradwire.compression.feedback import ErrorFeedback
from gradwire.compression.registry import decode
from gradwire.core.errors import PeerError
from gradwire.core.job import Job
from gradwire.core.layout import Layout, read_tensors
from gradwire.core.plan import Plan
from gradwire.core.tensors import checksum, from_raw_bytes, raw_bytes, same_bits
from gradwire.core.tree import flatten
from gradwire.core.weights import Stepper, Weights
from gradwire.protocol.messages import Pull, Update
from gradwire.worker.engine import Result


@dataclass(frozen=True)
class Encoded:
    payload: bytes
    weight: float
    untouched: list[int]
    buffers: list[int]
    buffer_bytes: bytes


class Replica:
    def __init__(self, job: Job, model: nn.Module, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.weights = Weights(layout, device, shared=True)
        self.version: int | None = None
        self.checksum = 0
        self.frozen_digest = layout.frozen_digest()
        self._job, self._model = job, model
        self._stepper = Stepper(job, model, self.weights)
        self._view = self.weights.flat.clone()
        self._scratch = torch.zeros_like(self._view)  # the sum of gradients, or room to work out a change
        self._sums = layout.split(self._scratch)
        self._view_buffers = [buffer.clone() for buffer in layout.tensors(layout.buffers)]
        self._shared_buffers = list(self._view_buffers)  # each as it was when the server last saw or set it
        self._newer_buffers: set[int] = set()
        self._feedback = ErrorFeedback()
        self._in_flight: dict[int, Delta | None] = {}
        self._touched: set[int] = set()
        self._weight = 0.0
        self._has_own_steps = False

    @property
    def has_push_in_flight(self) -> bool:
        return bool(self._in_flight)

    def load(self, pull: Pull, body: memoryview) -> bool:
        """Whether the view now has the server's checksum. So says `apply`."""
        layout, end = self.layout, 4 * self.layout.size
        others = read_tensors(layout.buffers + (layout.frozen if pull.with_frozen else []), body[end:])
        self._view.copy_(from_raw_bytes(body[:end], torch.float32, [layout.size]))
        self._view_buffers = [buffer.to(self._view.device) for buffer in others[: len(layout.buffers)]]
        if pull.with_frozen:
            layout.assign(layout.frozen, others[len(layout.buffers) :])
            self.frozen_digest = layout.frozen_digest()
        self.restart()
        return self._confirm(pull.version, pull.checksum)

    def apply(self, update: Update, body: memoryview) -> bool:
        if update.payload_bytes > len(body):
            raise PeerError("an update is shorter than it says")
        delta = decode(body[: update.payload_bytes], self.layout.shapes)
        buffers = self.layout.read_buffers(update.buffers, body[update.payload_bytes :])
        delta.add_to(self._view)
        delta.add_to(self.weights.flat) if self._has_own_steps else self.weights.flat.copy_(self._view)
        for push_id in [push_id for push_id in self._in_flight if push_id <= update.included]:
            if sent := self._in_flight.pop(push_id):
                sent.add_to(self.weights.flat, -1.0)
        self.weights.copy_to_model()
        for index, value in buffers.items():
            self._view_buffers[index] = value.to(self._view.device)
        self._newer_buffers.update(buffers)
        if not self._in_flight:
            self._merge_buffers()
        return self._confirm(update.version, update.checksum)

    def restart(self) -> None:
        """Back to the view. The optimizer keeps its state."""
        self.weights.flat.copy_(self._view)
        self.weights.copy_to_model()
        self._shared_buffers, self._newer_buffers = list(self._view_buffers), set()
        self.restore_buffers()
        self._feedback.reset()
        self._in_flight, self._touched, self._weight, self._has_own_steps = {}, set(), 0.0, False

    def restore_buffers(self) -> None:
        """A forward pass that failed may have left NaN in running statistics."""
        self.layout.reset_buffers(self._shared_buffers)

    def repair_optimizer(self) -> None:
        """Start its state afresh if that is no longer finite."""
        if not all(tensor.isfinite().all() for tensor in flatten(self._stepper.state_dict())[1]):
            self._stepper = Stepper(self._job, self._model, self.weights)

    def absorb(self, result: Result, plan: Plan, rate_factor: float) -> None:
        if not result.weight:
            return
        self.layout.check_buffers()
        present = {index: gradient for index, gradient in enumerate(result.gradients) if gradient is not None}
        if plan.payload == "change":
            self._has_own_steps = True
            self._stepper.step(result.gradients, rate_factor, result.norm)
            self.weights.copy_to_model()
        else:
            if not self._weight:
                self._scratch.zero_()
            for index, gradient in present.items():
                self._sums[index].add_(gradient, alpha=result.weight)
        self._touched.update(present)
        self._weight += result.weight

    def encode(self, push_id: int, plan: Plan, codec: Codec) -> Encoded:
        """Raises NonFiniteError rather than send what is not finite."""
        shapes, sent = self.layout.shapes, None
        if not self._weight:  # nothing counted in these batches, and the server will ignore the payload
            payload = codec.encode(self._scratch.zero_(), shapes)
        elif plan.payload == "gradient":
            payload = self._feedback.encode(codec, self._scratch.div_(self._weight), shapes)
        else:
            # What the codec drops stays in the worker's own weights, so it needs no residual.
            change = torch.sub(self.weights.flat, self._view, out=self._scratch)
            for earlier in filter(None, self._in_flight.values()):
                earlier.add_to(change, -1.0)
            payload, sent = codec.encode_with_delta(change, shapes)
        self._in_flight[push_id] = sent
        untouched = [index for index in range(len(shapes)) if index not in self._touched]
        encoded = Encoded(payload, self._weight, untouched, *self._changed_buffers())
        self._weight = 0.0
        if plan.payload == "gradient":
            self._touched = set()
        return encoded

    def state_dict(self) -> dict[str, Any]:
        return {"version": self.version, "view": self._view, "optimizer": self._stepper.state_dict()}

    def _confirm(self, version: int, expected: int) -> bool:
        self.checksum = checksum(self._view)
        self.version = version if self.checksum == expected else None
        return self.version is not None

    def _changed_buffers(self) -> tuple[list[int], bytes]:
        changed = []
        for index, own in enumerate(self.layout.tensors(self.layout.buffers)):
            if not same_bits(own, self._shared_buffers[index]):
                self._shared_buffers[index] = own.detach().clone()
                changed.append(index)
        return changed, b"".join(raw_bytes(self._shared_buffers[index]) for index in changed)

    @torch.no_grad()
    def _merge_buffers(self) -> None:
        """Take the server's values and keep the progress made since the push, without leaving the range of the two."""
        indices = sorted(self._newer_buffers)
        for index, own in zip(indices, self.layout.tensors(self.layout.buffers[i] for i in indices), strict=True):
            new, old = self._view_buffers[index], self._shared_buffers[index]
            own.copy_(_merged(own, old, new))
            self._shared_buffers[index] = new
        self._newer_buffers = set()


def _merged(own: Tensor, old: Tensor, new: Tensor) -> Tensor:
    if not own.is_floating_point():
        return new if torch.equal(own, old) else own
    moved = (new + (own - old)).clamp(torch.minimum(own, new), torch.maximum(own, new))  # so a variance stays positive
    return torch.where(own == old, new, moved)
