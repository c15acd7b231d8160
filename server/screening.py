"""Checks that a push passes before any of it touches the weights."""

from __future__ import annotations

from collections import deque

from gradwire.compression.registry import decode
from gradwire.core.errors import PeerError
from gradwire.core.layout import Layout
from gradwire.protocol.messages import Push
from gradwire.server.master import Contribution

_OVERFLOW_NORM = 1e15  # optimizers square their input, and fp32 ends near 1e38
_ABSURD_FACTOR = 1000.0
_MAX_WEIGHT = 1e12


class Screen:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._norms: deque[float] = deque(maxlen=64)

    def open(self, push: Push, body: memoryview, samples: int) -> tuple[Contribution, float]:
        """The decoded push and its norm, or PeerError."""
        if push.weight > _MAX_WEIGHT or push.payload_bytes > len(body):
            raise PeerError("its weight or size is impossible")
        if any(index >= len(self._layout.trained) for index in push.untouched):
            raise PeerError("it names a tensor that the model does not have")
        delta = decode(body[: push.payload_bytes], self._layout.shapes)
        buffers = self._layout.read_buffers(push.buffers, body[push.payload_bytes :])
        for index, value in buffers.items():
            if value.is_floating_point() and not value.float().isfinite().all():
                raise PeerError(f"its {self._layout.buffers[index].name} is not finite")
        norm = delta.norm()
        if norm > _OVERFLOW_NORM:
            raise PeerError(f"its norm of {norm:.3g} would overflow")
        return Contribution(delta, push.weight, samples, frozenset(push.untouched), buffers), norm

    def is_absurd(self, norm: float) -> bool:
        """Judged against the largest of the run's recent pushes, since honest norms spike too."""
        largest = max(self._norms, default=0.0)
        return len(self._norms) >= 2 and 0 < _ABSURD_FACTOR * largest < norm

    def remember(self, norm: float) -> None:
        self._norms.append(norm)
