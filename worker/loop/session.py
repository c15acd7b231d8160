"""A session whose steps the user's loop takes. It is told of each, and says whether the next may follow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gradwire.compression.codec import Codec
from gradwire.core.errors import GradwireError
from gradwire.core.model.tensors import Buffer, raw_bytes
from gradwire.core.records import Figures
from gradwire.protocol import messages
from gradwire.protocol.endpoint import Endpoint
from gradwire.worker.inspector import memory_in_use
from gradwire.worker.loop.edits import Proposal
from gradwire.worker.session import Session
from gradwire.worker.sync.replica import Replica, Unsent


@dataclass
class Progress:
    """Of a loop on data of its own, over all its sessions. Nobody else can take those steps again."""

    steps: int = 0
    length: int = 0  # in steps, or in anything that all copies take as many times; 0 if it is not known
    unsettled: int = 0  # steps that no update had included when the connection broke
    unsent: tuple[Unsent, list[int]] | None = None  # what no push had taken by then, and the samples of its steps


class LoopSession(Session):
    def __init__(
        self,
        replica: Replica,
        link: Endpoint,
        peer: int,
        welcome: messages.Welcome,
        codec: Codec | None,
        progress: Progress,
    ) -> None:
        super().__init__(replica, link, peer, welcome, codec)
        self._progress = progress
        self._wanted: messages.WantBatches | None = None
        self._proposed = self._pushed_at = 0
        self._exchange.own_total = progress.steps
        self._has_finished = self._has_trained = False
        self._held_flush: messages.Flush | None = None

    @property
    def orders(self) -> messages.Orders | None:
        return self._exchange.orders

    @property
    def may_step(self) -> bool:
        orders = self._exchange.orders
        if orders is None or not self._has_trained or not self._is_under_way:
            return False
        return not self._exchange.is_too_far_ahead

    @property
    def is_level(self) -> bool:
        """Past the step at which all push, it goes on only once it has pushed, and only for one more round."""
        orders, steps = self.orders, self._progress.steps
        if orders is None or orders.push_at is None or steps < orders.push_at:
            return True
        has_pushed = self._pushed_at >= orders.push_at and not self._exchange.is_between_fragments
        return has_pushed and steps < self._pushed_at + orders.steps

    @property
    def has_lease(self) -> bool:
        return bool(self._leases)

    @property
    def lacks_batches(self) -> bool:
        return self._wanted is not None and super().lacks_batches

    @property
    def _is_under_way(self) -> bool:
        orders, term = self._exchange.orders, self._exchange.term
        return orders is not None and not orders.is_paused and term is not None and self._replica.version is not None

    @property
    def _awaits_edit(self) -> bool:
        """No push may follow an edit until that is in the mirror: it would add older steps to the edited weights."""
        return self._proposed > (self.orders.settled_edit if self.orders else 0)

    def want(self, batches: messages.WantBatches) -> None:
        if batches != self._wanted:
            self._wanted = batches
            self._send(batches)

    def propose(self, edit: Proposal) -> bool:
        """Whether the run's outcome of it is in the mirror."""
        if edit.message.id != self._proposed:
            self._proposed = edit.message.id
            self._send(edit.message, edit.body)
        return not self._awaits_edit

    def take_lease(self) -> messages.Lease:
        self._must_push = False
        return self._leases.pop(min(self._leases))[0]

    def count(
        self, lease: messages.Lease | None, samples: int, seconds: float, figures: Mapping[str, float], mark: float
    ) -> None:
        """One batch is done. `figures` holds what the loop has reported, if anything."""
        exchange, progress = self._exchange, self._progress
        if exchange.term is None or (lease and lease.term != exchange.term):
            return
        exchange.unpushed.append(lease.number) if lease else exchange.own_steps.append(samples)
        exchange.count_step()
        self._must_push &= lease is not None
        self.batches += 1
        self.meter.totals["compute_seconds"] += seconds
        metrics = {name: value for name, value in figures.items() if abs(value) < 1e300}
        loss = metrics.pop("loss", math.nan)
        scored = (0.0, 0.0) if math.isnan(loss) else (loss, float(samples))
        place = (exchange.term, lease.number if lease else 0)
        computed = messages.Computed(*place, *scored, seconds, metrics, version=self._replica.version or 0)
        if lease is None:
            progress.steps = exchange.own_total = progress.steps + 1
            own = {"number": progress.steps, "own_samples": samples, "mark": mark, "length": progress.length}
            computed = msgspec.structs.replace(computed, **own)
        self._link.send(self._peer, computed, lazily=lease is None or len(self._leases) * seconds > 0.15)
        if self._replica.frozen.changed():
            self.flush()

    def finish(self, edit: Proposal | None) -> None:
        if self._has_finished or self._progress.unsent:
            return
        self.flush()
        self.report()
        self._is_parked = self._has_finished = True
        if edit:
            self.propose(edit)
        self._send(messages.Finished())

    def salvage(self) -> None:
        """The connection broke. Others will do the leased batches again, so work that includes any is not kept."""
        exchange, progress = self._exchange, self._progress
        if self._has_trained:
            progress.unsettled = len(exchange.own_steps) + self._replica.own_steps_in_flight
            is_kept = exchange.term is not None and not exchange.unpushed
            progress.unsent = (self._replica.unsent(), exchange.own_steps) if is_kept else None

    def _follow_orders(self) -> None:
        """Not before the start: until then, another script may bring the server a later view."""
        super()._follow_orders()
        if self._held_flush and not self._awaits_edit:
            order, self._held_flush = self._held_flush, None
            self.flush(order)
        if not self._has_trained and self._is_under_way:
            progress, self._has_trained = self._progress, True
            if progress.unsent:
                self._replica.take_up(progress.unsent[0])
                self._exchange.own_steps = progress.unsent[1]
                for _ in progress.unsent[1]:
                    self._exchange.count_step()
            progress.unsent, progress.unsettled = None, 0

    def _obey(self, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Flush(is_final=True) if self._awaits_edit and self._exchange.term is not None:
                self._held_flush = message
            case _:
                super()._obey(message, body)

    def _drop_work(self) -> None:
        super()._drop_work()
        self._held_flush = None

    def _is_push_due(self, orders: messages.Orders) -> bool:
        exchange, steps = self._exchange, self._progress.steps
        if self._awaits_edit:
            return False
        if orders.push_at is None or orders.is_paused or exchange.unpushed:
            return super()._is_push_due(orders)
        is_there = steps >= orders.push_at and (self._pushed_at < orders.push_at or exchange.is_between_fragments)
        if is_due := is_there and exchange.is_clear:
            self._pushed_at = steps
        return is_due

    def _train(self, orders: messages.Orders) -> bool:
        return False

    def _settle(self) -> None:
        """The mirror is as of the last step. What the model has besides may be half of a step, or an edit."""

    def _last_digits(self) -> list[Buffer]:
        return [raw_bytes(digits) for digits in self._replica.last_digits()]

    def _make_report(self, figures: Figures, bursts: list[messages.Burst]) -> messages.Report:
        return messages.Report(figures, memory_in_use(self._replica.weights.device), bursts=bursts)

    def _give_up_on_weights(self) -> None:
        """The optimizer's state is the user's, and would spoil the weights again after a restart."""
        super()._give_up_on_weights()
        raise GradwireError(
            "this loop's weights are no longer finite, so they were not shared; lower the learning rate"
        )
