"""One admission of a worker: it follows the server's orders, computes and pushes."""

from __future__ import annotations

import logging
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradwire.compression.codec import Codec, NonFiniteError
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.records import Figures
from gradwire.core.seeding import derive_seed
from gradwire.protocol import limits, messages
from gradwire.protocol.link import Link
from gradwire.protocol.stream import Traffic
from gradwire.worker.engine import Result
from gradwire.worker.meter import Meter
from gradwire.worker.outfit import Outfit
from gradwire.worker.probe import Probe

log = logging.getLogger(__name__)

_AMPLE_QUEUE_SECONDS = 0.15  # with this much work in hand, the server need not hear of each batch at once
_FIRST_REPORT_SECONDS = 0.5  # until the server says otherwise


@dataclass(frozen=True)
class BatchDone:
    epoch: int
    index: int
    loss: float
    figures: Figures  # since the last batch


class Session:
    def __init__(
        self,
        outfit: Outfit,
        link: Link,
        peer: int,
        welcome: messages.Welcome,
        codec: Codec | None,
        on_batch: Callable[[BatchDone], object] | None,
    ) -> None:
        self.meter = Meter(link.traffic(peer) or Traffic())
        self.batches = 0
        self._outfit, self._replica = outfit, outfit.replica
        self._link, self._peer, self._incarnation = link, peer, welcome.incarnation
        self._codec, self._on_batch = codec, on_batch
        self._orders: messages.Orders | None = None
        self._term: int | None = None  # None while the worker waits to be restarted
        self._leases: dict[int, tuple[messages.Lease, memoryview]] = {}
        self._unpushed: list[int] = []
        self._base = 0  # the version on which the first of them was computed
        self._push_id = 0
        self._pushed_at: float | None = None
        self._must_flush = self._is_closing = False
        self._reported_at, self._report_seconds = 0.0, _FIRST_REPORT_SECONDS
        self._probe = Probe(outfit)

    @property
    def lacks_batches(self) -> bool:
        return self._term is not None and not self._leases

    def hear(self, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Lease() if message.term == self._term and not self._is_closing:
                self._leases[message.number] = (message, body)
            case messages.Update() if message.base == self._replica.version:
                with self.meter.timing("decode_seconds"):
                    self._check_view(self._replica.apply(message, body))
                if self._pushed_at and not self._replica.has_push_in_flight:
                    self.meter.totals["network_seconds"] += time.monotonic() - self._pushed_at
                    self._pushed_at = None
            case messages.Pull():
                self._drop_work()
                self._check_view(self._replica.load(message, body))
                self.report()
            case messages.Orders():
                self._orders = message
            case messages.Restart():
                self._drop_work()
                self._replica.restart()
                self._term = message.term
                self._link.send(self._peer, messages.Ready(message.term))
            case messages.Flush():
                self._must_flush = True
                if message.drop_leases:
                    self._leases, self._is_closing = {}, True
            case messages.Standing():
                self._report_seconds = message.report_seconds
                if None not in message.loss:
                    log.info("%s", _standing_line(message, self.batches))

    def work(self) -> bool:
        """Push or compute once. False if there is nothing to do until the server sends more."""
        if time.monotonic() - self._reported_at >= self._report_seconds or self._probe.is_full:
            self.report()
        orders = self._orders
        if orders is None or self._term is None or self._replica.version is None:
            return False
        number = min(self._leases, default=None)
        in_lockstep = orders.until is not None
        if number is not None and orders.until is not None and number >= orders.until:
            number = None
        is_held_up = self._replica.has_push_in_flight and not in_lockstep
        is_due = number is None if in_lockstep else len(self._unpushed) >= orders.steps and not is_held_up
        if self._unpushed and (is_due or self._must_flush):
            self.push()
        elif number is not None and not (is_held_up and len(self._unpushed) >= orders.ahead):
            self._compute(*self._leases.pop(number), orders)
        else:
            return False
        return True

    def push(self) -> None:
        if not self._unpushed or self._orders is None or self._term is None:
            return
        plan, self._push_id = self._orders.plan, self._push_id + 1
        try:
            with self.meter.timing("encode_seconds"):
                encoded = self._replica.encode(self._push_id, plan, self._codec or _codec_named(plan.up))
        except NonFiniteError:
            self._give_up_work(self._unpushed[-1], "the worker's weights or gradients are no longer finite")
            return
        push = messages.Push(
            self._incarnation,
            self._term,
            self._push_id,
            self._base,
            self._unpushed,
            encoded.weight,
            encoded.untouched,
            len(encoded.payload),
            encoded.buffers,
        )
        self._link.send(self._peer, push, (encoded.payload, encoded.buffer_bytes))
        self.meter.totals["raw_bytes"] += 4 * self._replica.layout.size + len(encoded.buffer_bytes)
        self.meter.totals["compressed_bytes"] += len(encoded.payload) + len(encoded.buffer_bytes)
        self._unpushed, self._must_flush, self._pushed_at = [], False, self._pushed_at or time.monotonic()

    def report(self) -> None:
        self._reported_at = time.monotonic()
        self._link.send(self._peer, self._probe.report(self.meter.take("server")))

    def _compute(self, lease: messages.Lease, body: memoryview, orders: messages.Orders) -> None:
        outfit, began = self._outfit, time.perf_counter()
        try:
            batch, kept = outfit.samples.batch(lease, body)
            result = self._run_engine(lease, batch)
        except PeerError:
            raise
        except Exception as error:
            log.warning("batch %d of epoch %d failed: %s: %s", lease.index, lease.epoch, type(error).__name__, error)
            reason, is_non_finite = _last_traceback(), isinstance(error, FloatingPointError)
            if is_non_finite and (name := self._probe.find_non_finite(lambda: self._run_engine(lease, batch))):
                reason = f"{reason.rstrip()}; first not finite in {name[:200]}\n"
            if is_non_finite and self._unpushed and orders.plan.payload == "change":
                self._give_up_work(lease.number, reason)  # its own steps may be to blame
            else:
                self._replica.restore_buffers()
                self._link.send(self._peer, messages.Failed(lease.term, lease.number, reason))
            return
        seconds = time.perf_counter() - began
        self._probe.observe(result, batch, lease.epoch)
        began = time.perf_counter()  # the probe's time is no part of the worker's pace
        try:
            self._replica.absorb(result, orders.plan, lease.rate_factor)
        except Exception:
            self._give_up_work(lease.number, _last_traceback())
            return
        if not self._unpushed:
            self._base = self._replica.version or 0
        self._unpushed.append(lease.number)
        self._must_flush &= self._is_closing
        self.batches += 1
        stepping, totals = time.perf_counter() - began, self.meter.totals
        seconds += stepping
        totals["compute_seconds"] += seconds
        totals["optimizer_seconds"] += stepping
        totals["forward_seconds"] += result.forward_seconds
        totals["backward_seconds"] += max(0.0, result.backward_seconds)
        metrics = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
        done = messages.Computed(lease.term, lease.number, result.loss, result.weight, seconds, metrics, kept)
        self._link.send(self._peer, done, lazily=len(self._leases) * seconds > _AMPLE_QUEUE_SECONDS)
        if self._on_batch:
            self._on_batch(BatchDone(lease.epoch, lease.index, result.loss, self.meter.take("on_batch")))

    def _run_engine(self, lease: messages.Lease, batch: Any) -> Result:
        seed = derive_seed(self._outfit.offer.seed, "compute", lease.epoch, lease.index)
        return self._outfit.engine.compute(batch, lease.samples, seed)

    def _check_view(self, agrees: bool) -> None:
        if not agrees:
            log.warning("this worker's view differs from the server's; pulling it again")
            self._drop_work()
            self._link.send(self._peer, messages.Diverged())

    def _give_up_work(self, number: int, reason: str) -> None:
        self._link.send(self._peer, messages.Failed(self._term or 0, number, reason, spoiled=True))
        self._replica.repair_optimizer()
        self._drop_work()

    def _drop_work(self) -> None:
        self._term, self._leases, self._unpushed = None, {}, []
        self._must_flush, self._pushed_at = False, None


def _standing_line(standing: messages.Standing, batches: int) -> str:
    own, run = (
        f"loss {loss:.4f}, {speed:.0f} samples/s, {waiting:.0%} waiting"
        for loss, speed, waiting in zip(standing.loss, standing.samples_per_second, standing.waiting, strict=True)
    )
    return (
        f"this worker: {batches} batches, {own} | the run: {standing.progress:.0%}, {standing.workers} training, {run}"
    )


def _codec_named(spec: str) -> Codec:
    try:
        return parse_codec(spec)
    except UsageError as error:
        raise PeerError(str(error)[:200]) from None


def _last_traceback() -> str:
    return traceback.format_exc().encode(errors="replace").decode()[-limits.MAX_TEXT_LENGTH // 2 :]
