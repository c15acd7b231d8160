"""What a round costs in bytes and in seconds of one core. Measured multiples of these adapt them to each machine."""

from __future__ import annotations

import functools

from gradwire.algorithms.algorithm import Choice
from gradwire.algorithms.measurements import ModelFacts
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan

_HEADER_BYTES = 120  # of a push or an update
_FRAME_BYTES = 42  # that ZeroMQ and its encryption add
PAYLOAD_SHARE = 1448 / 1514  # of a full Ethernet frame
STEP_BYTES = 150  # each way, for a batch's lease, its figures and the receipts
_MESSAGE_SECONDS = 3e-4
PASS_SECONDS = 1e-9  # for each weight: a subtraction, a scan or a checksum
_SPARSE_SECONDS = 2e-8  # for each value, to encode or to decode and add it
_DENSE_SECONDS = 2e-9
# No codec's timing sees these two.
_SENDING_SECONDS = 3e-9  # for each byte, to frame, encrypt and send it
_TURN_SECONDS = 5e-4  # for a push or an update, with the small messages around it

Codecs = Choice | Plan


def wire_bytes(frame_bytes: float) -> float:
    return (frame_bytes + _FRAME_BYTES) / PAYLOAD_SHARE


@functools.lru_cache(maxsize=128)
def payload_bytes(model: ModelFacts, spec: str) -> float:
    return parse_codec(spec).bytes_per_weight(model.shapes) * model.size + _HEADER_BYTES * model.fragments


@functools.lru_cache(maxsize=128)
def coding_seconds(model: ModelFacts, spec: str) -> float:
    """To encode, or to decode and add, with the one pass over the weights that goes with either."""
    density = parse_codec(spec).density
    each = _SPARSE_SECONDS * density if density < 1 else _DENSE_SECONDS
    return _MESSAGE_SECONDS * model.fragments + (each + PASS_SECONDS) * model.size


def sending_seconds(model: ModelFacts, spec: str) -> float:
    """At either end."""
    return _SENDING_SECONDS * payload_bytes(model, spec) + _TURN_SECONDS * model.fragments


def worker_seconds(model: ModelFacts, codecs: Codecs, workers: int) -> float:
    """A lone worker's push comes back as its update."""
    return coding_seconds(model, codecs.up) + (
        coding_seconds(model, codecs.down) if workers > 1 else PASS_SECONDS * model.size
    )


def adding_seconds(model: ModelFacts, codecs: Codecs) -> float:
    """Of the server, for one push."""
    return coding_seconds(model, codecs.up) - PASS_SECONDS * model.size


def closing_seconds(model: ModelFacts, codecs: Codecs) -> float:
    return 2 * PASS_SECONDS * model.size + coding_seconds(model, codecs.down)


def server_seconds(model: ModelFacts, codecs: Codecs, pushes: int) -> float:
    closing = closing_seconds(model, codecs) if pushes > 1 else PASS_SECONDS * model.size
    return pushes * adding_seconds(model, codecs) + closing
