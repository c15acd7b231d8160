"""The figures that workers stream, and the snapshots that every view reads."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]  # the bounds also keep out NaN
Event = dict[str, Any]  # one line of metrics.jsonl; "event" names its kind


class Figures(msgspec.Struct, omit_defaults=True):
    """What a worker did since its last report."""

    compute_seconds: Amount = 0.0
    encode_seconds: Amount = 0.0
    decode_seconds: Amount = 0.0
    network_seconds: Amount = 0.0  # from each push to the update that settles it; it overlaps with computing
    waiting_seconds: Amount = 0.0
    raw_bytes: Amount = 0.0  # its pushes as fp32
    compressed_bytes: Amount = 0.0
    sent_bytes: Amount = 0.0
    received_bytes: Amount = 0.0
    receive_rate: Amount = 0.0  # bytes a second; a level, not an amount


class WorkerSnapshot(msgspec.Struct):
    name: str
    state: str = "joining"  # joining, training, stalled or left
    batches: int = 0  # applied to the model
    samples: int = 0
    loss: float | None = None  # smoothed
    pushes: int = 0
    pushes_refused: int = 0
    model_bytes_up: int = 0
    model_bytes_down: int = 0
    pull_bytes: int = 0
    data_bytes: int = 0
    control_bytes: int = 0
    raw_bytes: float = 0.0
    compressed_bytes: float = 0.0
    compute_seconds: float = 0.0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    network_seconds: float = 0.0
    waiting_seconds: float = 0.0


class Validation(msgspec.Struct):
    round: int
    samples: int  # trained on so far
    loss: float
    metrics: dict[str, float]


class Snapshot(msgspec.Struct):
    job: str
    weights: int  # trained ones
    status: str = "starting"  # then running, and at last completed, stopped or failed
    waiting_for: str = ""
    plan: str = ""
    progress: float = 0.0
    epochs: float = 0.0
    rounds: int = 0
    samples: int = 0
    train_seconds: float = 0.0
    loss: float | None = None  # smoothed, over the workers that are present
    first_validation: Validation | None = None
    best_validation: Validation | None = None
    validation: Validation | None = None
    workers: dict[str, WorkerSnapshot] = {}


def compression_ratio(weights: int, workers: list[WorkerSnapshot]) -> float | None:
    """Model bytes really sent, pulls aside, against a full fp32 copy each way for every batch."""
    sent = sum(worker.model_bytes_up + worker.model_bytes_down for worker in workers)
    return 2 * 4 * weights * sum(worker.batches for worker in workers) / sent if sent else None
