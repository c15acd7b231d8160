"""A session that computes the job's batches as they are leased."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradwire.compression.codec import Codec
from gradwire.core.errors import UsageError
from gradwire.core.records import Figures
from gradwire.protocol import messages
from gradwire.protocol.endpoint import Endpoint
from gradwire.worker.inspector import Inspector
from gradwire.worker.session import Session
from gradwire.worker.steps import Done, Outcome, Steps
from gradwire.worker.training import Training

_AMPLE_QUEUE_SECONDS = 0.15  # with this much work in hand, the server need not hear of each batch at once

OnBatch = Callable[[messages.Lease, float], object]  # and its loss


class JobSession(Session):
    def __init__(
        self,
        training: Training,
        link: Endpoint,
        peer: int,
        welcome: messages.Welcome,
        codec: Codec | None,
        on_batch: OnBatch | None,
    ) -> None:
        super().__init__(training.replica, link, peer, welcome, codec)
        self._training, self._on_batch = training, on_batch
        self._lease_bytes: dict[int, int] = {}  # by batch, until it is computed
        self._inspector = Inspector(training)
        self._steps = Steps(training, self._inspector)

    def _train(self, orders: messages.Orders) -> bool:
        exchange, number = self._exchange, min(self._leases, default=None)
        if self._inspector.is_full:
            self.report()
        may_compute = not exchange.is_too_far_ahead if orders.until is None else (number or 0) < orders.until
        if number is not None and may_compute and not orders.is_paused:
            lease, body = self._leases.pop(number)
            self._last_number, self._must_push, self._lease_bytes[number] = number, False, len(body)
            outcomes = self._steps.take(lease, body, orders, bool(exchange.unpushed))
            if not any(isinstance(outcome, messages.Failed) and outcome.number == number for outcome in outcomes):
                exchange.count_step()
            self._account_for(outcomes)
            self._watch_frozen(lease)
        elif outcomes := self._steps.read_queued():
            self._account_for(outcomes)
        else:
            return False
        return True

    def _watch_frozen(self, lease: messages.Lease) -> None:
        try:
            has_changed = self._exchange.term is not None and self._replica.frozen.changed()
        except UsageError as error:
            self._account_for([messages.Failed(lease.term, lease.number, str(error), spoiled=True, is_mistake=True)])
        else:
            self.flush() if has_changed else None

    def _make_report(self, figures: Figures, bursts: list[messages.Burst]) -> messages.Report:
        return self._inspector.report(figures, bursts)

    def _settle(self) -> None:
        self._account_for(self._steps.read_queued())

    def _obey(self, message: messages.Message, body: memoryview) -> None:
        super()._obey(message, body)
        if isinstance(message, messages.Restart) and not self._is_parked:
            self._training.renew_unused_optimizer()

    def _account_for(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            match outcome:
                case Done():
                    self._tell_of(outcome)
                case messages.Changed():  # the batch is computed again, once its whole gradient can be pushed
                    self._tell_of_change(outcome.names, with_values=False)
                    self._drop_work()
                    return
                case messages.Failed():
                    self._send(outcome)
                    if outcome.spoiled:
                        self._give_up_work()
                        return

    def _tell_of(self, done: Done) -> None:
        lease, result, totals = done.lease, done.result, self.meter.totals
        self._exchange.unpushed.append(lease.number)
        self.batches += 1
        totals["compute_seconds"] += done.seconds
        totals["optimizer_seconds"] += done.optimizer_seconds
        totals["forward_seconds"] += result.forward_seconds
        totals["backward_seconds"] += max(0.0, result.backward_seconds)
        metrics = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
        figures = (result.loss, result.weight, done.seconds, metrics, done.kept, self._lease_bytes.pop(lease.number, 0))
        is_ample = len(self._leases) * done.seconds > _AMPLE_QUEUE_SECONDS
        self._link.send(self._peer, messages.Computed(lease.term, lease.number, *figures), lazily=is_ample)
        if self._on_batch:
            self._on_batch(lease, result.loss)

    def _give_up_work(self) -> None:
        self._training.repair_optimizer()
        super()._give_up_work()

    def _drop_work(self) -> None:
        super()._drop_work()
        self._steps.forget()
        self._lease_bytes = {}
