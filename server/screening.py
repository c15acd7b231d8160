"""Checks that a push passes before any of it touches the weights."""

from __future__ import annotations

from collections import deque

from gradwire.compression.registry import decode
from gradwire.core.errors import PeerError
from gradwire.core.layout import Layout
from gradwire.protocol.messages import Push
from gradwire.server.ledger import Ticket
from gradwire.server.master import Contribution

_OVERFLOW_NORM = 1e15  # optimizers square their input, and fp32 ends near 1e38
_ABSURD_FACTOR = 1000.0
_MAX_WEIGHT = 1e12


class Screen:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._norms: deque[float] = deque(maxlen=64)

    def open(self, push: Push, body: memoryview, tickets: list[Ticket], sender: str, is_alone: bool) -> Contribution:
        """The decoded push, or PeerError."""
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
        # A huge result is believed when another worker got one for the same batch, or when there is no other.
        if self._is_absurd(norm) and not is_alone and not any(ticket.doubted_from - {sender} for ticket in tickets):
            for ticket in tickets:
                ticket.doubted_from.add(sender)
                ticket.failed_on.append(sender)
            raise PeerError(f"its norm of {norm:.3g} is absurd for this run")
        self._norms.append(norm)
        samples = sum(ticket.samples for ticket in tickets)
        return Contribution(delta, push.weight, samples, frozenset(push.untouched), buffers)

    def _is_absurd(self, norm: float) -> bool:
        """Judged against the largest of the run's recent pushes, since honest norms spike too."""
        return len(self._norms) >= 2 and 0 < _ABSURD_FACTOR * max(self._norms) < norm
