"""One admission of a worker: it follows the server's orders, computes and pushes."""

from __future__ import annotations

import logging
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from gradwire.compression.codec import Codec, NonFiniteError
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.records import Figures
from gradwire.core.seeding import derive_seed
from gradwire.protocol import limits, messages
from gradwire.protocol.link import Link
from gradwire.protocol.stream import Traffic
from gradwire.worker.meter import Meter
from gradwire.worker.outfit import Outfit

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5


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
        self._reported_at = 0.0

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

    def work(self) -> bool:
        """Push or compute once. False if there is nothing to do until the server sends more."""
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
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
        self._link.send(self._peer, messages.Report(self.meter.take("server")))

    def _compute(self, lease: messages.Lease, body: memoryview, orders: messages.Orders) -> None:
        outfit, began = self._outfit, time.perf_counter()
        try:
            batch, kept = outfit.samples.batch(lease, body)
            seed = derive_seed(outfit.offer.seed, "compute", lease.epoch, lease.index)
            result = outfit.engine.compute(batch, lease.samples, seed)
        except PeerError:
            raise
        except Exception as error:
            log.warning("batch %d of epoch %d failed: %s: %s", lease.index, lease.epoch, type(error).__name__, error)
            if isinstance(error, FloatingPointError) and self._unpushed and orders.plan.payload == "change":
                self._give_up_work(lease.number, _last_traceback())  # its own steps may be to blame
            else:
                self._replica.restore_buffers()
                self._link.send(self._peer, messages.Failed(lease.term, lease.number, _last_traceback()))
            return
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
        seconds = time.perf_counter() - began
        self.meter.totals["compute_seconds"] += seconds
        metrics = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
        done = messages.Computed(lease.term, lease.number, result.loss, result.weight, seconds, metrics, kept)
        self._link.send(self._peer, done)
        if self._on_batch:
            self._on_batch(BatchDone(lease.epoch, lease.index, result.loss, self.meter.take("on_batch")))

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


def _codec_named(spec: str) -> Codec:
    try:
        return parse_codec(spec)
    except UsageError as error:
        raise PeerError(str(error)[:200]) from None


def _last_traceback() -> str:
    return traceback.format_exc().encode(errors="replace").decode()[-limits.MAX_TEXT_LENGTH // 2 :]
