"""One admission of a worker. Its loop takes leases and tells of steps; the session follows orders, and pushes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from gradwire.compression.codec import Codec, NonFiniteError
from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.records import Transfer
from gradwire.core.tensors.raw import Buffer
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol import messages
from gradwire.protocol.batches import decode_batch
from gradwire.protocol.endpoint import Endpoint
from gradwire.protocol.messages import Lane, Lease
from gradwire.protocol.stream import Traffic
from gradwire.worker.hooks import LoopHooks
from gradwire.worker.meter import Meter
from gradwire.worker.sync.exchange import Exchange
from gradwire.worker.sync.replica import Unsent
from gradwire.worker.sync.shard import Decoded

log = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 0.5  # until the server says otherwise
_AMPLE_QUEUE_SECONDS = 0.15  # with this much work in hand, the server need not hear of each batch at once
_OWN_FLUSH = messages.Flush(is_final=True)
_NOT_FINITE = "the worker's weights or gradients are no longer finite"


@dataclass
class OwnSteps:
    """Those on private data, over all of a worker's sessions. Nobody else can take them again."""

    count: int = 0
    unsettled: int = 0  # that no update had included when the connection broke
    unsent: tuple[Unsent, list[int]] | None = None  # what no push had taken by then, and the samples of its steps


@dataclass(frozen=True)
class Trained:
    """One batch that a loop has trained on."""

    lease: Lease | None  # None on private data
    samples: int
    seconds: float
    loss: float = 0.0
    weight: float = 0.0  # 0 if the loss is not known
    metrics: Mapping[str, float] = field(default_factory=dict)
    is_cached: bool = False
    is_filled: bool = False  # by the loop itself: the server knows only its place, and not its samples
    mark: float = 0.0  # these four are as in `Computed`
    length: int = 0
    progress: float = 0.0
    gaps: list[int] = field(default_factory=list)
    own_position: int = 0


@dataclass(frozen=True)
class Proposal:
    """An edit of the weights."""

    message: messages.Edit
    body: list[Buffer]


class Session:
    def __init__(
        self, hooks: LoopHooks, link: Endpoint, peer: int, welcome: messages.Welcome, codec: Codec | None, own: OwnSteps
    ) -> None:
        assert hooks.replica
        self.meter = Meter(link.traffic(peer) or Traffic())
        self.batches = self.flushed_bytes = 0
        self._hooks, self._replica, self._link, self._peer, self._own = hooks, hooks.replica, link, peer, own
        self._send = functools.partial(link.send, peer)
        self._exchange = Exchange(self._replica, welcome.incarnation, codec, self._send, self.meter, own.count)
        self._leases: dict[int, tuple[Lease, memoryview]] = {}
        self._lease_bytes: dict[int, int] = {}  # of those that the loop has taken
        self._told: dict[type, messages.Message] = {}
        self.welcome, self.has_all_leases = welcome, False
        self.judged: messages.Judged | None = None  # the answer to its last validation
        self.unkept = 0  # uploads of best weights that have not arrived
        self._held_flush: messages.Flush | None = None
        self._last_number = self._proposed = self._pulled = self._to_pull = 0
        self._must_push = self._has_begun = self._has_had_lease = self.has_finished = False
        self._is_parked = False  # it keeps its view current, and starts no new generation
        self._reported_at, self._report_seconds = 0.0, _FIRST_REPORT_SECONDS
        self._replica.take_version(welcome.version)

    # What a loop may do now

    @property
    def orders(self) -> messages.Orders | None:
        return self._exchange.orders

    @property
    def may_step(self) -> bool:
        return self._has_begun and self._is_under_way and not self._exchange.is_too_far_ahead

    @property
    def has_lease(self) -> bool:
        """In lockstep, one of the open round."""
        round_end = self.orders.round_end if self.orders else None
        return bool(self._leases) and (round_end is None or min(self._leases) < round_end)

    @property
    def leases(self) -> list[Lease]:
        """In the order in which they will be taken."""
        return [self._leases[number][0] for number in sorted(self._leases)]

    @property
    def is_level(self) -> bool:
        return self._exchange.is_level

    @property
    def has_unpushed(self) -> bool:
        return self._exchange.has_unpushed

    @property
    def lacks_batches(self) -> bool:
        return self._has_had_lease and self._is_under_way and not self._leases and not self._must_push

    # What a loop tells

    def tell(self, message: messages.Declare | messages.WantBatches | messages.EpochEnds) -> None:
        """Unless it is what the server knows already."""
        if message != self._told.get(type(message)):
            self._told[type(message)] = message
            self._send(message)

    def note_validated(self, report: messages.Validated) -> None:
        self.judged = None
        self._send(report)

    def send_best(self, weights: list[Chunk]) -> None:
        self.unkept += 1
        self._send(messages.BestWeights(), weights)

    def take_lease(self) -> tuple[Lease, memoryview]:
        """With its packed batch, if the server has sent one."""
        lease, body = self._leases.pop(min(self._leases))
        self._last_number, self._must_push, self._lease_bytes[lease.number] = lease.number, False, len(body)
        return lease, body

    def count_step(self, lease: Lease | None) -> None:
        """It is in the weights, or on its way there. `note_trained` follows once its figures are known."""
        if self._counts(lease):
            self._exchange.count_step()

    def note_trained(self, batch: Trained) -> None:
        lease, own = batch.lease, self._own
        if not self._counts(lease):
            return
        is_filled = lease is not None and batch.is_filled
        self._exchange.note_batch(lease.number if lease else None, batch.samples, is_filled)
        self._exchange.own_position = batch.own_position
        self._must_push &= lease is not None
        self.batches, own.count = self.batches + 1, own.count + (lease is None)
        self.meter.totals["compute_seconds"] += batch.seconds
        computed = messages.Computed(
            generation=self._exchange.generation or 0,
            number=lease.number if lease else own.count,
            loss=batch.loss,
            weight=batch.weight,
            seconds=batch.seconds,
            metrics={name: value for name, value in batch.metrics.items() if abs(value) < messages.LARGEST},
            kept=batch.is_cached,
            batch_bytes=self._lease_bytes.pop(lease.number, 0) if lease else 0,
            own_samples=0 if lease else batch.samples,
            mark=batch.mark or 0,  # a byte, where 0.0 takes nine
            version=self._replica.version or 0,
            length=batch.length,
            samples=batch.samples if is_filled else None,
            progress=batch.progress or 0,
            gaps=batch.gaps,
        )
        is_ample = lease is None or len(self._leases) * batch.seconds > _AMPLE_QUEUE_SECONDS
        self._link.send(self._peer, computed, lazily=is_ample)

    def note_failed(self, failure: messages.Failed) -> None:
        self._send(failure)
        if failure.spoiled:
            self._drop_work()

    def note_thawed(self, names: list[str]) -> None:
        """Frozen weights had a gradient. The batch is computed again, once its whole gradient can be pushed."""
        self._tell_of_change(names, drops_work=True)
        self._drop_work()

    def watch_frozen(self) -> None:
        """After a step. Raises UsageError for a change that cannot be shared."""
        if self._exchange.generation is not None and self._replica.frozen.changed():
            self.flush()

    def propose(self, edit: Proposal) -> bool:
        """Whether the run's outcome of it is in the replica."""
        if edit.message.id != self._proposed:
            self._proposed = edit.message.id
            self._send(edit.message, edit.body)
        return not self._awaits_edit

    def finish(self, edit: Proposal | None, how: messages.Finished) -> None:
        """The loop has taken its last step. The session then waits for the run's end."""
        if self.has_finished or self._own.unsent:
            return
        self.flush()
        self.report()
        self._is_parked = self.has_finished = True
        if edit:
            self.propose(edit)
        self._send(how)

    # What the client calls

    def prepare(self, message: messages.Message, body: memoryview) -> Future[Decoded] | None:
        """Runs on the link's thread."""
        return self._exchange.prepare(message, body, functools.partial(self._link.post, "decoded"))

    def hear(self, message: messages.Message, body: memoryview, decoding: Future[Decoded] | None = None) -> None:
        match message:
            case Lease():
                if message.generation == self._exchange.generation:
                    self._leases[message.number], self._has_had_lease = (message, body), True
                    self.has_all_leases = False
            case messages.NoMore():
                self.has_all_leases = message.generation == self._exchange.generation
            case messages.Judged():
                self.judged = message
            case messages.Kept():
                self.unkept -= 1
            case messages.RunFigures():
                self._report_seconds = message.report_seconds
                if None not in message.loss:
                    log.info("%s", _figures_line(message, self.batches))
            case _:
                self._exchange.queue(message, body, decoding)
                self._follow_orders()

    def work(self) -> bool:
        """Whether a push was due."""
        if clock.now() - self._reported_at >= self._report_seconds:
            self.report()
        self._follow_orders()
        if self.orders is None or self._exchange.generation is None or self._replica.version is None:
            return False
        try:
            self._replica.check_pushes()
            if not self._is_push_due(self.orders):
                return False
            self._exchange.push_in_turn()
        except NonFiniteError:
            self._give_up_on_weights()
        return True

    def flush(self, order: messages.Flush = _OWN_FLUSH) -> None:
        """Push everything, the remainder too. It then waits to be restarted."""
        before = self.meter.totals["compressed_bytes"]
        self._hooks.settle()
        try:
            self._exchange.flush(order.free_bytes)
        except NonFiniteError:
            self._give_up_on_weights()
        if (generation := self._exchange.generation) is not None:
            if names := self._replica.frozen.changed(thorough=True):
                self._tell_of_change(names, drops_work=False)
            self._send(messages.Flushed(generation), self._hooks.last_digits())
        self._drop_work()
        self.flushed_bytes = int(self.meter.totals["compressed_bytes"] - before)

    def report(self) -> None:
        self._reported_at = clock.now()
        report = self._hooks.make_report(self.meter.take("server"), self.meter.traffic.arrivals.take_bursts())
        self._send(msgspec.structs.replace(report, busy_cores=self.meter.busy_cores()))

    def salvage(self) -> None:
        """The connection broke. Others will do the leased batches again, so work that includes any is not kept."""
        exchange = self._exchange
        if self._has_begun:
            self._own.unsettled = len(exchange.own_steps) + self._replica.own_steps_in_flight
            is_kept = exchange.generation is not None and not exchange.unpushed
            self._own.unsent = (self._replica.unsent(), exchange.own_steps) if is_kept else None

    def transfers(self) -> list[Transfer]:
        done, size = self._link.arriving(self._peer, Lane.PULL) or (0, 0)
        if size := max(size, self._to_pull):
            return [Transfer("pulling the model", self._pulled + done, self._pulled + size)]
        unsent = int(self.meter.totals["compressed_bytes"]) - self.meter.traffic.confirmed(Lane.MODEL)
        if self.flushed_bytes and unsent > 0:
            return [Transfer("sending the remainder", max(0, self.flushed_bytes - unsent), self.flushed_bytes)]
        return []

    # Orders

    @property
    def _is_under_way(self) -> bool:
        has_weights = self._exchange.generation is not None and self._replica.version is not None
        return has_weights and self.orders is not None and not self.orders.is_paused

    @property
    def _awaits_edit(self) -> bool:
        """No push may follow an edit until that is in the replica: it would add older steps to the edited weights."""
        return self._proposed > (self.orders.settled_edit if self.orders else 0)

    def _counts(self, lease: Lease | None) -> bool:
        generation = self._exchange.generation
        return generation is not None and (lease is None or lease.generation == generation)

    def _is_push_due(self, orders: messages.Orders) -> bool:
        if orders.round_end is not None:
            return self._exchange.has_unpushed and not self.has_lease
        return not self._awaits_edit and self._exchange.is_due(is_asked=self._must_push or orders.is_paused)

    def _follow_orders(self) -> None:
        while heard := self._exchange.next_message():
            self._obey(*heard)
        if not self._replica.shard.view.agrees():
            self._ask_for_a_pull()
        if self._held_flush and not self._awaits_edit:
            order, self._held_flush = self._held_flush, None
            self.flush(order)
        if not self._has_begun and self._is_under_way:  # not earlier: another worker may yet bring a later view
            self._has_begun = True
            if self._own.unsent:
                self._exchange.take_up(*self._own.unsent)
            self._own.unsent, self._own.unsettled = None, 0

    def _obey(self, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Contents():
                self._drop_work()
                self._replica.shard.view.agrees(wait=True)  # whatever the answer, the pull replaces it
                self._replica.take_version(None)
                self._send(messages.Want(message.version, self._replica.differing(body)))
            case messages.Pull():
                if not self._replica.load(message, body):
                    self._ask_for_a_pull()
                self._pulled, self._to_pull = (self._pulled + len(body)) * bool(message.bytes_left), message.bytes_left
                self.report() if not message.bytes_left else None
            case messages.Orders():
                self._exchange.follow(message)
            case messages.Restart() if not self._is_parked:
                self._drop_work()
                self._exchange.restart(message.generation)
                self.flushed_bytes = 0
                self._send(messages.Ready(message.generation))
                self._hooks.on_restarted()
            case messages.Flush(is_final=True) if self._awaits_edit and self._exchange.generation is not None:
                self._held_flush = message
            case messages.Flush(is_final=True):
                self.flush(message)
            case messages.Flush():
                self._must_push = True
            case messages.Extra():
                if not isinstance(state := decode_batch(body) if len(body) else {}, dict):
                    raise PeerError("the modules' extra state is not a dict")
                self._replica.extra.write(state)
                self._replica.extra.set_attributes(message.attributes)

    def _tell_of_change(self, names: list[str], drops_work: bool) -> None:
        """Work that is dropped has not moved them, so the server needs only the values of a base."""
        layout, self._is_parked = self._replica.layout, True
        entries = [entry for entry in layout.untrained if entry.name in names]
        has_values = not drops_work or any(entry.kind == "base" for entry in entries)
        self._send(messages.Changed(names, drops_work), layout.upload_of(entries) if has_values else [])

    def _ask_for_a_pull(self) -> None:
        log.warning("this worker's view differs from the server's; pulling it again")
        self._drop_work()
        self._replica.take_version(None)
        self._send(messages.Diverged())

    def _give_up_on_weights(self) -> None:
        place = (self._exchange.generation or 0, self._last_number)
        self.note_failed(messages.Failed(*place, _NOT_FINITE, spoiled=True, is_not_finite=True))
        self._hooks.on_not_finite()

    def _drop_work(self) -> None:
        self._exchange.drop_work()
        self._leases, self._lease_bytes, self._must_push, self._held_flush = {}, {}, False, None
        self._hooks.on_work_dropped()


def _figures_line(figures: messages.RunFigures, batches: int) -> str:
    own, run = (
        f"loss {loss:.4f}, {speed:.0f} samples/s, {waiting:.0%} waiting"
        for loss, speed, waiting in zip(figures.loss, figures.samples_per_second, figures.waiting, strict=True)
    )
    return f"this worker: {batches} batches, {own} | the run: {figures.progress:.0%}, {figures.workers} training, {run}"
