"""What a round costs in bytes and in seconds of one core. Measured multiples of these adapt them to each machine."""

from __future__ import annotations

import functools
from typing import NamedTuple

from gradwire.algorithms.planning.measurements import ModelFacts
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan

_HEADER_BYTES = 100
_MESSAGE_SECONDS = 3e-4
_PASS_SECONDS = 1e-9  # for each weight: a subtraction, a scan or a checksum
_SPARSE_SECONDS = 2e-8  # for each value, to encode or to decode and add it
_DENSE_SECONDS = 2e-9
# No codec's timing sees these two.
SENDING_SECONDS = 3e-9  # for each byte, to frame, encrypt and send it
ROUND_SECONDS = 1e-3  # for the messages of one push and its update


class Choice(NamedTuple):
    steps: int
    up: str
    down: str


Codecs = Choice | Plan


@functools.lru_cache(maxsize=128)
def payload_bytes(model: ModelFacts, spec: str) -> float:
    return parse_codec(spec).bytes_per_weight(model.shapes) * model.size + _HEADER_BYTES * model.fragments


def worker_seconds(model: ModelFacts, codecs: Codecs, workers: int) -> float:
    """A lone worker's push comes back as its update."""
    update = _coding_seconds(model, codecs.down) if workers > 1 else 0.0
    return 2 * _PASS_SECONDS * model.size + _coding_seconds(model, codecs.up) + update


def server_seconds(model: ModelFacts, codecs: Codecs, pushes: int) -> float:
    update = 2 * _PASS_SECONDS * model.size + _coding_seconds(model, codecs.down) if pushes > 1 else 0.0
    return _PASS_SECONDS * model.size + pushes * _coding_seconds(model, codecs.up) + update


def _coding_seconds(model: ModelFacts, spec: str) -> float:
    density = parse_codec(spec).density
    each = _SPARSE_SECONDS * density if density < 1 else _DENSE_SECONDS
    return _MESSAGE_SECONDS * model.fragments + each * model.size
