"""One admission of a worker: following the server's orders, and pushing. Subclasses do the training."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from concurrent.futures import Future

import msgspec

from gradwire.compression.codec import Codec, NonFiniteError
from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.model.tensors import Buffer, raw_bytes
from gradwire.core.records import Figures, Transfer
from gradwire.protocol import messages
from gradwire.protocol.batches import decode_batch
from gradwire.protocol.endpoint import Endpoint
from gradwire.protocol.messages import Lane
from gradwire.protocol.stream import Traffic
from gradwire.worker.meter import Meter
from gradwire.worker.sync.exchange import Exchange
from gradwire.worker.sync.replica import Decoded, Replica

log = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 0.5  # until the server says otherwise
_OWN_FLUSH = messages.Flush(is_final=True)
_NOT_FINITE = "the worker's weights or gradients are no longer finite"


class Session(ABC):
    def __init__(
        self, replica: Replica, link: Endpoint, peer: int, welcome: messages.Welcome, codec: Codec | None
    ) -> None:
        self.meter = Meter(link.traffic(peer) or Traffic())
        self.batches = self.flushed_bytes = 0
        self._replica, self._link, self._peer = replica, link, peer
        self._send = functools.partial(link.send, peer)
        self._exchange = Exchange(replica, welcome.incarnation, codec, self._send, self.meter)
        self._leases: dict[int, tuple[messages.Lease, memoryview]] = {}
        self._last_number = 0
        self._must_push = False
        self._is_parked = False  # it keeps its view current, and starts no new term
        self._reported_at, self._report_seconds = 0.0, _FIRST_REPORT_SECONDS
        replica.version = welcome.version

    @property
    def lacks_batches(self) -> bool:
        orders = self._exchange.orders
        is_working = self._exchange.term is not None and orders is not None and not orders.is_paused
        return is_working and not self._leases and not self._must_push

    def transfers(self) -> list[Transfer]:
        if pulled := self._link.arriving(self._peer, Lane.PULL):
            return [Transfer("pulling the model", *pulled)]
        unsent = int(self.meter.totals["compressed_bytes"]) - self.meter.traffic.confirmed(Lane.MODEL)
        if self.flushed_bytes and unsent > 0:
            return [Transfer("sending the remainder", max(0, self.flushed_bytes - unsent), self.flushed_bytes)]
        return []

    def prepare(self, message: messages.Message, body: memoryview) -> Future[Decoded] | None:
        """Runs on the link's thread."""
        return self._exchange.prepare(message, body, functools.partial(self._link.post, "decoded"))

    def hear(self, message: messages.Message, body: memoryview, decoding: Future[Decoded] | None = None) -> None:
        match message:
            case messages.Lease():
                if message.term == self._exchange.term:
                    self._leases[message.number] = (message, body)
            case messages.RunFigures():
                self._report_seconds = message.report_seconds
                if None not in message.loss:
                    log.info("%s", _figures_line(message, self.batches))
            case _:
                self._exchange.queue(message, body, decoding)
                self._follow_orders()

    def work(self) -> bool:
        """Push or compute once. False if there is nothing to do until the server sends more."""
        if clock.now() - self._reported_at >= self._report_seconds:
            self.report()
        self._follow_orders()
        exchange = self._exchange
        if exchange.orders is None or exchange.term is None or self._replica.version is None:
            return False
        try:
            self._replica.check_pushes()
            if not self._is_push_due(exchange.orders):
                return self._train(exchange.orders)
            exchange.push()
        except NonFiniteError:
            self._give_up_on_weights()
        return True

    def flush(self, order: messages.Flush = _OWN_FLUSH) -> None:
        """Push everything, the remainder too. It then waits to be restarted."""
        before = self.meter.totals["compressed_bytes"]
        self._settle()
        try:
            self._exchange.flush(order.free_bytes)
        except NonFiniteError:
            self._give_up_on_weights()
        if (term := self._exchange.term) is not None:
            if names := self._replica.frozen.changed(thorough=True):
                self._tell_of_change(names, with_values=True)
            self._send(messages.Flushed(term), self._last_digits())
        self._drop_work()
        self.flushed_bytes = int(self.meter.totals["compressed_bytes"] - before)

    def report(self) -> None:
        self._reported_at = clock.now()
        report = self._make_report(self.meter.take("server"), self.meter.traffic.arrivals.take_bursts())
        self._send(msgspec.structs.replace(report, busy_cores=self.meter.busy_cores()))

    @abstractmethod
    def _train(self, orders: messages.Orders) -> bool:
        """As `work`, when no push is due."""

    @abstractmethod
    def _make_report(self, figures: Figures, bursts: list[messages.Burst]) -> messages.Report: ...

    @abstractmethod
    def _settle(self) -> None:
        """Account for the batch that is under way, before a flush."""

    def _last_digits(self) -> list[Buffer]:
        """A job's optimizer steps in fp32, so it has none."""
        return []

    def _is_push_due(self, orders: messages.Orders) -> bool:
        exchange = self._exchange
        if orders.until is not None:
            return bool(exchange.unpushed) and min(self._leases, default=orders.until) >= orders.until
        return exchange.is_due or (
            (self._must_push or orders.is_paused) and exchange.has_unpushed and exchange.is_clear
        )

    def _follow_orders(self) -> None:
        while heard := self._exchange.next_message():
            self._obey(*heard)
        if not self._replica.view.agrees():
            self._ask_for_a_pull()

    def _obey(self, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Contents():
                self._drop_work()
                self._replica.view.agrees(wait=True)  # whatever the answer, the pull replaces it
                self._replica.version = None
                self._send(messages.Want(message.version, self._replica.differing(body)))
            case messages.Pull():
                if not self._replica.load(message, body):
                    self._ask_for_a_pull()
                self.report()
            case messages.Orders():
                self._exchange.orders = message
            case messages.Restart() if not self._is_parked:
                self._drop_work()
                self._replica.restart()
                self._exchange.term, self.flushed_bytes = message.term, 0
                self._send(messages.Ready(message.term))
            case messages.Flush(is_final=True):
                self.flush(message)
            case messages.Flush():
                self._must_push = True
            case messages.Extra():
                if not isinstance(state := decode_batch(body) if len(body) else {}, dict):
                    raise PeerError("the modules' extra state is not a dict")
                self._replica.extra.write(state)
                self._replica.extra.turn(message.knobs)

    def _tell_of_change(self, names: list[str], with_values: bool) -> None:
        layout, self._is_parked = self._replica.layout, True
        values = layout.tensors(entry for entry in layout.frozen if with_values and entry.name in names)
        self._send(messages.Changed(names), [bytes(raw_bytes(value)) for value in values])

    def _ask_for_a_pull(self) -> None:
        log.warning("this worker's view differs from the server's; pulling it again")
        self._drop_work()
        self._replica.version = None
        self._send(messages.Diverged())

    def _give_up_on_weights(self) -> None:
        term = self._exchange.term or 0
        self._send(messages.Failed(term, self._last_number, _NOT_FINITE, spoiled=True, is_not_finite=True))
        self._give_up_work()

    def _give_up_work(self) -> None:
        self._drop_work()

    def _drop_work(self) -> None:
        self._exchange.drop_work()
        self._leases, self._must_push = {}, False


def _figures_line(figures: messages.RunFigures, batches: int) -> str:
    own, run = (
        f"loss {loss:.4f}, {speed:.0f} samples/s, {waiting:.0%} waiting"
        for loss, speed, waiting in zip(figures.loss, figures.samples_per_second, figures.waiting, strict=True)
    )
    return f"this worker: {batches} batches, {own} | the run: {figures.progress:.0%}, {figures.workers} training, {run}"
