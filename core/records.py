"""The figures that workers stream, and the snapshots that every view reads."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]  # the bounds also keep out NaN
EventDict = dict[str, Any]  # one line of metrics.jsonl; "event" names its kind
Points = list[tuple[float, float]]  # (samples trained on, value)

MAX_METRICS = 256
EARLIER_WORKERS = "(earlier workers)"  # the name for those that are no longer told apart
_LARGEST = 1e38  # so that squares and sums stay finite
_BETTER_WHEN_LOWER = ("loss", "err", "perplexity", "ppl", "mse", "mae", "wer", "cer")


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
    forward_seconds: Amount = 0.0  # these three are parts of compute_seconds
    backward_seconds: Amount = 0.0
    optimizer_seconds: Amount = 0.0
    data_waiting_seconds: Amount = 0.0  # the part of waiting_seconds in which it had no batch


class Memory(msgspec.Struct, frozen=True):
    process_bytes: Amount = 0.0
    gpu_allocated_bytes: Amount | None = None
    gpu_reserved_bytes: Amount | None = None
    gpu_utilisation: Amount | None = None  # from 0 to 1


class Series(msgspec.Struct, frozen=True):
    """What is remembered of a stream of values. `smoothed` and `variance` cover about one window."""

    count: int = 0
    first: float = 0.0
    last: float = 0.0
    lowest: float = 0.0
    highest: float = 0.0
    smoothed: float = 0.0
    variance: float = 0.0

    @property
    def deviation(self) -> float:
        return math.sqrt(self.variance)

    def plus(self, value: float, window: float) -> Series:
        value = bounded(value)
        if not self.count:
            return Series(1, value, value, value, value, value)
        share, gap = max(2 / (window + 1), 1 / (self.count + 1)), value - self.smoothed
        extremes = min(self.lowest, value), max(self.highest, value)
        variance = (1 - share) * (self.variance + share * gap * gap)
        return Series(self.count + 1, self.first, value, *extremes, self.smoothed + share * gap, variance)


class Gradient(msgspec.Struct, frozen=True):
    """One batch's gradient, of one parameter or of them all."""

    norm: float
    mean: float
    deviation: float
    minimum: float
    maximum: float
    parameter_norm: float


class Rates(msgspec.Struct, frozen=True):
    """Each is per second, over about one window. Those of time are therefore shares of it."""

    batches: float = 0.0
    samples: float = 0.0
    tokens: float = 0.0
    bytes_up: float = 0.0
    bytes_down: float = 0.0
    compute: float = 0.0
    codecs: float = 0.0
    waiting: float = 0.0
    data_waiting: float = 0.0
    round_waiting: float = 0.0  # the part of `waiting` that neither the link nor a lack of batches explains

    @property
    def pace(self) -> float | None:
        """Seconds of computing for each batch."""
        return self.compute / self.batches if self.batches > 1e-9 and self.compute else None


class Work(msgspec.Struct, kw_only=True):
    """What is known alike of one worker and of the whole run."""

    batches: int = 0  # applied to the model
    samples: int = 0
    steps: int = 0  # batches computed, whether applied yet or not
    lost_steps: int = 0  # on private data, that never reached the model
    tokens: float = 0.0  # 0 unless the loss counts something other than samples
    loss: float | None = None  # smoothed; the run's is the mean over the workers that are present
    losses: Series = Series()
    metrics: dict[str, float] = {}  # in training, smoothed
    best_metrics: dict[str, float] = {}
    gradient_norms: Series = Series()
    gradient: Gradient | None = None
    pushes: int = 0
    pushes_refused: int = 0
    staleness: Series = Series()
    model_bytes_up: int = 0
    model_bytes_down: int = 0
    pull_bytes: int = 0
    data_bytes: int = 0
    control_bytes: int = 0
    raw_bytes: float = 0.0
    compressed_bytes: float = 0.0
    compute_seconds: float = 0.0
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    network_seconds: float = 0.0
    waiting_seconds: float = 0.0
    data_waiting_seconds: float = 0.0
    rates: Rates = Rates()
    memory: Memory = Memory()  # the run's is the server's


class WorkerSnapshot(Work):
    name: str
    state: str = "joining"  # joining, training, stalled, spare or left
    shard: int | None = None
    person: str | None = None  # whose invitation it came with
    view_agrees: bool = False  # its checksum of the whole view is the server's


class Validation(msgspec.Struct):
    round: int
    samples: int  # trained on so far
    loss: float
    metrics: dict[str, float]


def without_split(name: str) -> str:
    """`val_loss` and `eval/loss` give `loss`."""
    return re.sub(r"^(eval|val|valid|validation)[_/]", "", name)


class Criterion(msgspec.Struct, frozen=True):
    """What makes one validation better than another."""

    metric: str = "loss"
    direction: str = "min"

    @classmethod
    def parse(cls, text: str | None) -> Criterion:
        return cls(*text.rsplit(":", 1)) if text else cls()

    def prefers(self, one: Validation, other: Validation | None) -> bool:
        return self._cost(one) < (self._cost(other) if other else math.inf)

    def _cost(self, validation: Validation) -> float:
        value = {**validation.metrics, "loss": validation.loss}.get(self.metric, math.nan)
        value = validation.loss if math.isnan(value) and without_split(self.metric) == "loss" else value
        return (value if self.direction == "min" else -value) if math.isfinite(value) else math.inf


class Epoch(msgspec.Struct, frozen=True):
    epoch: int
    training: dict[str, float]  # the means of the loss and of each metric
    validation: dict[str, float]


class Improvement(msgspec.Struct, frozen=True):
    """The first validation loss less the best, paired batch by batch, and its 95% interval."""

    difference: float
    low: float
    high: float


class Finding(msgspec.Struct, frozen=True):
    kind: str
    text: str
    worker: str | None = None
    parameter: str | None = None
    count: int = 1
    seconds: float = 0.0  # of training, when it was last seen


class Transfer(msgspec.Struct, frozen=True):
    """A pull or a last upload, which may take minutes."""

    what: str
    done: int  # bytes
    total: int


class Scaling(msgspec.Struct, frozen=True):
    """How the optimizer is adapted to the workers, and what the planner expects of them."""

    is_on: bool
    gain: float  # how many of one machine's steps a step of all workers stands for
    highest_gain: float
    step_gain: float  # the part that the optimizer gives; a sparse merge gives the rest
    momentum_power: float
    limit: str  # of the gain: workers, noise or instability
    back_offs: int  # since the loss rose
    unscaled: str  # optimizers that are left alone
    speed_up: float | None  # to one machine's quality
    would_another_help: bool | None
    speed_limit: str


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """Of a run that has not begun."""

    workers: int
    seconds: float
    speed_up: float  # to one machine's quality
    limit: str
    is_worth_it: bool  # against the next fewer workers that are
    workers_used: int
    plan: str
    step_seconds: float  # of one machine
    batches: int
    server_bytes: int  # of memory
    worker_bytes: int  # beyond what training alone takes


class Snapshot(Work):
    job: str
    weights: int  # trained ones
    status: str = "starting"  # then running, and at last completed, stopped or failed
    stop_reason: str | None = None  # why it stopped early
    waiting_for: str = ""
    transfers: list[Transfer] = []
    plan: str = ""
    scaling: Scaling | None = None
    progress: float = 0.0
    epochs: float = 0.0
    rounds: int = 0
    train_seconds: float = 0.0
    seconds_left: float | None = None
    lr: float | None = None
    shards_covered: float = 0.0
    views_agreeing: float | None = None
    first_validation: Validation | None = None
    best_validation: Validation | None = None
    validation: Validation | None = None
    best_validation_metrics: dict[str, float] = {}
    improvement: Improvement | None = None
    by_epoch: list[Epoch] = []
    gradients: dict[str, Gradient] = {}  # by parameter
    trend: Finding | None = None
    verdict: Finding | None = None
    bottleneck: Finding | None = None
    findings: list[Finding] = []  # the latest first
    history: dict[str, Points] = {}
    workers: dict[str, WorkerSnapshot] = {}


def shares_of_work(run: Snapshot) -> dict[str, float]:
    """By invited person, or else by worker, the largest first."""
    samples: Counter[str] = Counter()
    for worker in run.workers.values():
        samples[worker.person or worker.name] += worker.samples
    return {name: count / samples.total() for name, count in samples.most_common() if count}


def compression_ratio(run: Snapshot) -> float | None:
    """Model bytes really sent, pulls aside, against a full fp32 copy each way for every batch."""
    sent = run.model_bytes_up + run.model_bytes_down
    return 2 * 4 * run.weights * run.batches / sent if sent else None


def compression_ratios(weights: int, work: Work) -> tuple[float | None, float | None]:
    """The same, up and down."""
    dense = 4 * weights * work.batches
    up, down = (dense / sent if sent and dense else None for sent in (work.model_bytes_up, work.model_bytes_down))
    return up, down


def bounded(value: float) -> float:
    return max(-_LARGEST, min(_LARGEST, value))


def better(metric: str, one: float, other: float) -> float:
    words = metric.partition("/")[0].lower().replace("-", "_").split("_")
    return min(one, other) if any(word.startswith(_BETTER_WHEN_LOWER) for word in words) else max(one, other)


def weighted_metrics(returned: Mapping[Any, Any], weight: float) -> dict[str, tuple[float, float]]:
    """What a job's metrics() returned, as (mean, weight). A dict of groups becomes names such as accuracy/cats."""
    flat: dict[str, tuple[float, float]] = {}
    for name, value in returned.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{group}": pair for group, pair in weighted_metrics(value, weight).items()}
            continue
        mean, own_weight = map(float, value if isinstance(value, tuple) else (value, weight))
        if math.isfinite(mean) and 0 < own_weight < 1e30:
            flat[str(name)] = (bounded(mean), own_weight)
    return flat
