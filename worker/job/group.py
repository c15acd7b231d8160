"""One batch computed by several ranks. The leader is the worker; followers hold a model and nothing else."""

from __future__ import annotations

import itertools
import logging
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from gradwire.core.job.dividing import COUPLED, slice_batch
from gradwire.core.job.seeding import derive_seed
from gradwire.core.job.source import JobSource
from gradwire.core.model.weights import Weights
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.norms import total_norm
from gradwire.protocol.batches import decode_batch, encode_batch
from gradwire.protocol.messages import Offer
from gradwire.worker.job.built_job import BuiltJob, build_as_offered, torch_engine
from gradwire.worker.job.engine import Engine, Result, TorchEngine
from gradwire.worker.job.ranks import LEADER, Ranks

log = logging.getLogger(__name__)


class Build(msgspec.Struct, tag=True):
    offer: Offer


class Compute(msgspec.Struct, tag=True):
    """Take the leader's tensors, compute this share of a batch, and answer with an Outcome."""

    samples: int
    seed: int
    with_frozen: bool
    batch: bytes = b""


class Reduce(msgspec.Struct, tag=True):
    """Add this rank's part to the means."""

    weight_share: float
    sample_share: float
    buffers: list[int]


class Dismiss(msgspec.Struct, tag=True):
    pass


class Outcome(msgspec.Struct):
    loss: float = 0.0
    weight: float = 0.0
    metrics: dict[str, float] = {}
    touched: list[int] = []
    changed_buffers: list[int] = []
    error: str = ""
    is_not_finite: bool = False


_ORDERS: msgspec.msgpack.Decoder[Build | Compute | Reduce | Dismiss] = msgspec.msgpack.Decoder(
    Build | Compute | Reduce | Dismiss
)


class _Share:
    """What every rank does with its share of a batch, the leader included."""

    def __init__(self, ranks: Ranks, weights: Weights, engine: Engine) -> None:
        self._ranks, self._layout, self._weights, self._engine = ranks, weights.layout, weights, engine
        self._sum = torch.zeros(weights.layout.size, dtype=torch.float32, device=weights.device)
        self.mean_gradients = weights.layout.split(self._sum)  # on the leader, after `reduce`
        self._gradients: list[Tensor | None] = []
        self.forward_seconds = 0.0

    def take_tensors(self, with_frozen: bool) -> None:
        layout = self._layout
        self._ranks.copy_from_leader(self._weights.pieces)
        self._weights.copy_to_model()
        self._ranks.copy_from_leader(layout.tensors(layout.buffers))
        for tensor in layout.tensors(layout.following) if with_frozen else ():
            self._ranks.copy_from_leader([tensor])  # one by one, since they may fill most of the memory

    def compute(self, batch: Any, samples: int, seed: int) -> Outcome:
        self._gradients = []
        if not samples:
            return Outcome()
        before = [buffer.clone() for buffer in self._buffers()]
        try:
            result = self._engine.compute(batch, samples, seed)
        except Exception as error:
            reason = traceback.format_exc().strip().encode(errors="replace").decode()
            return Outcome(error=reason, is_not_finite=isinstance(error, FloatingPointError))
        self._layout.check_buffers()  # ranks whose tensors differ in size cannot exchange them
        self._gradients, self.forward_seconds = result.gradients, result.forward_seconds
        touched = [index for index, gradient in enumerate(result.gradients) if gradient is not None]
        changed = [
            index
            for index, (old, new) in enumerate(zip(before, self._buffers(), strict=True))
            if self._layout.buffers[index].is_averaged and not torch.equal(old, new)  # of others, the leader's stand
        ]
        return Outcome(result.loss, float(result.weight), result.metrics, touched, changed)

    @torch.no_grad()
    def reduce(self, order: Reduce) -> None:
        self._sum.zero_()
        for total, gradient in zip(self.mean_gradients, self._gradients, strict=False):
            if gradient is not None:
                total.add_(gradient, alpha=order.weight_share)
        self._gradients = []
        self._ranks.sum_on_leader(self._sum)
        if buffers := self._layout.tensors(self._layout.buffers[index] for index in order.buffers):
            values = torch.cat([buffer.double().reshape(-1) for buffer in buffers])
            values = values * order.sample_share if order.sample_share else values.zero_()  # 0 times infinity is NaN
            self._ranks.sum_on_leader(values)
            for buffer, mean in zip(buffers, values.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(mean.view(buffer.shape))

    def _buffers(self) -> list[Tensor]:
        return self._layout.tensors(self._layout.buffers)


class GroupEngine:
    """The leader's engine. With `ranks` bound, the class is an EngineMaker."""

    def __init__(self, ranks: Ranks, built: BuiltJob) -> None:
        self._ranks, self._job, self._replica = ranks, built.job, built.replica
        self._engine = torch_engine(built)
        self._share = _Share(ranks, built.replica.weights, self._engine)
        self._least_share = 2 if self._engine.has_batch_norm else 1  # BatchNorm refuses a single sample
        self._followers_frozen_digest: str | None = None
        self._has_warned = False
        with ranks.in_step():
            _tell(ranks, [Build(built.offer)] * len(ranks.followers))

    def compute(self, batch: Any, samples: int, seed: int) -> Result:
        ranks, began = self._ranks, time.perf_counter()
        sizes, parts = self._divide(batch, samples)
        with_frozen = self._followers_frozen_digest != self._replica.frozen_digest
        orders = [
            Compute(sizes[rank], derive_seed(seed, rank), with_frozen, encode_batch(parts[rank]))
            for rank in ranks.followers
        ]
        with ranks.in_step():
            _tell(ranks, orders)
            self._share.take_tensors(with_frozen)
            self._followers_frozen_digest = self._replica.frozen_digest
            outcomes = [self._share.compute(parts[LEADER], sizes[LEADER], seed)]
            outcomes += [msgspec.msgpack.decode(ranks.receive(rank), type=Outcome) for rank in ranks.followers]
        for rank, outcome in enumerate(outcomes):
            if outcome.error:
                raise (FloatingPointError if outcome.is_not_finite else RuntimeError)(
                    f"on rank {rank}: {outcome.error}"
                )
        result = self._reduce(outcomes, [size / samples for size in sizes])
        result.forward_seconds = self._share.forward_seconds
        result.backward_seconds = time.perf_counter() - began - result.forward_seconds
        return result

    def _divide(self, batch: Any, samples: int) -> tuple[list[int], list[Any]]:
        """Each rank's number of samples and its part. Ranks beyond the last sample get none."""
        busy = max(1, min(self._ranks.count, samples // self._least_share))
        sizes, parts = [samples], [batch]
        if busy > 1:
            even = [samples // busy + (rank < samples % busy) for rank in range(busy)]
            try:
                bounds = itertools.pairwise(itertools.accumulate(even, initial=0))
                if self._engine.couples_samples(batch, samples):
                    raise ValueError(COUPLED)
                by_job = self._job.collate is not None
                sizes, parts = even, [slice_batch(batch, samples, start, stop, by_job) for start, stop in bounds]
            except ValueError as error:
                if not self._has_warned:
                    log.warning("rank 0 computes alone: %s", error)
                self._has_warned = True
        idle = self._ranks.count - len(sizes)
        return sizes + [0] * idle, parts + [None] * idle

    def _reduce(self, outcomes: Sequence[Outcome], sample_shares: Sequence[float]) -> Result:
        weight = sum(outcome.weight for outcome in outcomes)
        weight_shares = [outcome.weight / weight if weight else 0.0 for outcome in outcomes]
        buffers = sorted({index for outcome in outcomes for index in outcome.changed_buffers})
        own, *others = (Reduce(*shares, buffers) for shares in zip(weight_shares, sample_shares, strict=True))
        with self._ranks.in_step():
            _tell(self._ranks, others)
            self._share.reduce(own)
        touched = {index for outcome in outcomes for index in outcome.touched}
        gradients = [mean if index in touched else None for index, mean in enumerate(self._share.mean_gradients)]
        loss = 0.0
        metrics: dict[str, float] = defaultdict(float)
        for outcome, share in zip(outcomes, weight_shares, strict=True):
            loss += share * outcome.loss
            for name, value in outcome.metrics.items():
                metrics[name] += share * value
        norm = total_norm([gradient for gradient in gradients if gradient is not None])
        return Result(loss, weight, dict(metrics), gradients, norm)


def dismiss_followers(ranks: Ranks) -> None:
    if not ranks.is_broken:
        with ranks.in_step():
            _tell(ranks, [Dismiss()] * len(ranks.followers))


def follow(ranks: Ranks, source: JobSource, settings: Settings) -> None:
    """Do as the leader says until it dismisses this rank."""
    share = None
    while True:
        with ranks.in_step():
            order = _ORDERS.decode(ranks.receive(LEADER))
            if share and isinstance(order, Compute):
                share.take_tensors(order.with_frozen)
                outcome = share.compute(decode_batch(order.batch), order.samples, order.seed)
                ranks.send(LEADER, msgspec.msgpack.encode(outcome))
            elif share and isinstance(order, Reduce):
                share.reduce(order)
        if isinstance(order, Dismiss):
            return
        if isinstance(order, Build):
            share = None  # frees the last run's model first
            share = _build_share(ranks, source, settings, order.offer)


def _build_share(ranks: Ranks, source: JobSource, settings: Settings, offer: Offer) -> _Share:
    job, _, layout = build_as_offered(source, offer, settings, ranks.device)
    weights = Weights(layout, ranks.device)
    return _Share(ranks, weights, TorchEngine(job, weights, ranks.device, settings))


def _tell(ranks: Ranks, orders: Sequence[msgspec.Struct]) -> None:
    for rank, order in zip(ranks.followers, orders, strict=True):
        ranks.send(rank, msgspec.msgpack.encode(order))
