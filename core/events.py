"""What happens in a run. The aggregator reads these; metrics.jsonl and callbacks get them as dicts."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, UnsetType

from gradwire.core.records import EventDict, Figures, Finding, Gradient, Memory, Scaling


class Event(msgspec.Struct, tag_field="event"):
    unlogged: ClassVar[tuple[str, ...]] = ()  # fields for the aggregator alone

    @property
    def is_logged(self) -> bool:
        return True

    def as_dict(self, seconds: float) -> EventDict:
        logged = msgspec.structs.replace(self, **dict.fromkeys(self.unlogged, UNSET))
        return {**msgspec.to_builtins(logged), "seconds": seconds}


class Started(Event, tag="start"):
    format: int
    attempt: int
    round: int
    samples: int
    job: str
    weights: int
    shards: int


class Ended(Event, tag="end"):
    status: str
    error: str | None


class WorkerChanged(Event, tag="worker"):
    worker: str
    state: Literal["joining", "training", "stalled", "spare", "left"]
    reason: str | UnsetType = UNSET
    person: str | UnsetType = UNSET  # whose invitation it came with


class Paused(Event, tag="pause"):
    is_paused: bool


class Resynced(Event, tag="resync"):
    worker: str


class BatchComputed(Event, tag="loss"):
    worker: str
    loss: float
    weight: float
    metrics: dict[str, float]
    epoch: int
    batch: int
    shard: int
    samples: int


class BatchFailed(Event, tag="failure"):
    unlogged = ("is_not_finite", "parameter")
    worker: str
    epoch: int
    batch: int
    reason: str
    is_not_finite: bool = False
    parameter: str | None = None


class BatchSkipped(Event, tag="skip"):
    reason: str


class BatchesReopened(Event, tag="redo"):
    """They no longer count, since their worker was set aside."""

    worker: str
    batches: int
    samples: int


class StepsLost(Event, tag="lost"):
    """A script took them on private data, and they never reached the model."""

    worker: str
    steps: int


class Recovered(Event, tag="recovery"):
    """A script has brought a resumed server the work that its checkpoint lacked."""

    worker: str
    round: int
    batches: int  # of the whole run, like `samples`
    samples: int


class PushChecked(Event, tag="push"):
    worker: str
    accepted: bool
    staleness: int = 0
    reason: str | UnsetType = UNSET

    @property
    def is_logged(self) -> bool:
        return not self.accepted  # its round tells of it


class RoundApplied(Event, tag="round"):
    round: int
    samples: int
    epochs: float
    lr: float | None
    by: dict[str, list[int]]  # worker -> [batches, samples]


class PlanChanged(Event, tag="plan"):
    plan: str
    reason: str
    text: str | UnsetType = UNSET  # if the user is to be told


class ScalingChanged(Event, tag="scaling"):
    scaling: Scaling


class NetworkReport(Event, Figures, tag="network", kw_only=True, omit_defaults=False):
    """Amounts since the worker's last one. These bytes are the server's own count, frame headers included."""

    worker: str
    model_bytes_up: int = 0
    model_bytes_down: int = 0
    pull_bytes: int = 0
    data_bytes: int = 0
    control_bytes: int = 0
    receive_rate: float = 0.0
    link_seconds: float | None = None  # that these bytes needed on the link
    memory: Memory | UnsetType = UNSET


class GradientReport(Event, tag="gradient"):
    unlogged = ("parameters",)
    worker: str
    norms: list[float]
    overall: Gradient | UnsetType = UNSET
    parameters: dict[str, Gradient] = {}


class MetricsReport(Event, tag="metrics"):
    worker: str
    epoch: int
    metrics: dict[str, list[float]]  # name -> [mean, weight]


class Validated(Event, tag="validation"):
    unlogged = ("parts",)
    round: int
    samples: int
    loss: float
    metrics: dict[str, Any]  # None in a file, where it was not finite
    epochs: float = 0.0
    parts: list[tuple[float, float]] = []
    worker: str | UnsetType = UNSET  # the script that validated


class DataCompared(Event, tag="data"):
    """Whether a script shares out its epochs with the others."""

    worker: str
    is_shared: bool
    reason: str


class Checkpointed(Event, tag="checkpoint"):
    round: int
    file: str


class Notice(Event, tag="notice"):
    """A finding that the aggregator could not make by itself."""

    finding: Finding

    @property
    def is_logged(self) -> bool:
        return False  # the aggregator logs it with its own findings


class Assessed(Event, tag="assessment"):
    """The aggregator's own cue for checks of the whole run."""


_BY_TAG = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}


def read_event(line: EventDict) -> Event:
    """Raises KeyError or msgspec.ValidationError."""
    return msgspec.convert(line, _BY_TAG[line["event"]])
