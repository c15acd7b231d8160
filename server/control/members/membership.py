"""Admitting workers, keeping each one current, and taking its work back.

A worker's work belongs to a generation. Whatever goes wrong, the generation ends and the worker restarts from the view.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from gradwire.compression.registry import parse_codec
from gradwire.core import events
from gradwire.core.errors import UsageError
from gradwire.core.records import Finding
from gradwire.core.text import printable
from gradwire.protocol import messages
from gradwire.protocol.limits import MAX_NAME_LENGTH, MAX_WORKERS
from gradwire.server.control.members.downlink import Downlink
from gradwire.server.control.planning.replanning import Replanner
from gradwire.server.control.pushing.edits import Edits
from gradwire.server.control.pushing.pushes import Pushes
from gradwire.server.control.state import pacing
from gradwire.server.control.state.actions import Drop, Outbox
from gradwire.server.control.state.phase import Lifecycle
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.control.work import loops
from gradwire.server.control.work.leasing import Leaser
from gradwire.server.control.work.sites import Sites
from gradwire.server.data.ledger import Ledger
from gradwire.server.model.requests import MAJORITY

_MAX_STRIKES = 5
_MAX_REASON_LENGTH = 4000


@dataclass(frozen=True)
class Identity:
    """What a worker's request to join is compared with."""

    incarnation: str  # of this server process
    fingerprint: str
    frozen_digest: str
    first_buffers_digest: str
    first_version: int
    host: str = ""
    cores: int = 1
    has_job: bool = True  # with none, workers bring their own loops and data
    shared: messages.Dataset | None = None  # of those, the data that the run deals out


@dataclass
class Membership:
    _identity: Identity
    _lifecycle: Lifecycle
    _workers: Workers
    _ledger: Ledger
    _replanner: Replanner
    _leaser: Leaser
    _pushes: Pushes
    _downlink: Downlink
    _sites: Sites
    _edits: Edits
    _loops: loops.Loops
    _outbox: Outbox
    _set_aside: dict[str, str] = field(default_factory=dict)  # worker id -> why

    def admit(self, peer: int, request: messages.Join, guest: str | None) -> WorkerState | None:
        identity = self._identity
        for earlier in (
            worker for worker in self._workers.all if (worker.id, worker.guest) == (request.worker_id, guest)
        ):
            self.dismiss(earlier, "it connected again")
        if refusal := self._refusal_of(request):
            self._outbox.send(peer, messages.Refusal(refusal, is_final=request.worker_id in self._set_aside))
            self._outbox.add(Drop(peer, refusal))
            return None
        name = self._free_name(guest or printable(request.name))
        loop = loops.new_loop(self._workers, request.loop, identity.has_job)
        site = self._sites.admit(request.worker_id, name, loop, request.loop)
        threads_here = request.cpu_threads if request.host == identity.host else 0
        own = (request.has_data or not identity.has_job, request.codec, threads_here, guest)
        self._workers.add(worker := WorkerState(peer, request.worker_id, name, loop, site, *own))
        if request.frozen_digest == identity.frozen_digest:
            is_untrained = request.version is None and request.buffers_digest == identity.first_buffers_digest
            self._downlink.place(worker, identity.first_version if is_untrained else request.version, request.checksum)
        standing = () if identity.has_job else (self._ledger.done > 0, self._loops.progress, self._loops.gaps)
        self._outbox.send(
            peer, messages.Welcome(name, identity.incarnation, worker.cursor.version, loop.index, *standing)
        )
        self._outbox.add(events.WorkerChanged(name, "joining", person=guest or msgspec.UNSET))
        if request.other_precision:
            text = f"{name} holds the same frozen weights {printable(request.other_precision)}, and trains along."
            self._outbox.add(events.Notice(Finding("precision", text, name)))
        return worker

    def remove(self, peer: int, reason: str) -> None:
        if worker := self._workers.remove(peer):
            self._sites.note_left(worker)
            self._end_generation(worker, "it left", is_present=False)
            self._pushes.forget(worker)
            self._replanner.scaling.gain.forget(worker.name)
            self._downlink.note_left(worker)
            self._outbox.add(events.WorkerChanged(worker.name, "left", reason))

    def dismiss(self, worker: WorkerState, reason: str) -> None:
        self._outbox.add(Drop(worker.peer, reason))
        self.remove(worker.peer, reason)

    def restart(self, worker: WorkerState, cause: str, now: float, is_present: bool = True) -> None:
        self._end_generation(worker, cause, is_present and not worker.status.is_spare)
        self.catch_up(worker, now)

    def make_spare(self, worker: WorkerState, now: float) -> None:
        """It stands by once it has flushed. If it has never pushed, others do its batches again instead."""
        worker.status.is_spare = True
        self._outbox.add(events.WorkerChanged(worker.name, "spare", "the link is too thin for it to help"))
        if worker.pushes.last_id and pacing.owes_flush(worker, self._replanner.plan):
            self._outbox.send(worker.peer, pacing.final_flush(worker))
        else:
            self.restart(worker, "it stands by", now)

    def recall(self, worker: WorkerState, now: float) -> None:
        worker.status.is_spare = False
        self.catch_up(worker, now)

    def stall(self, worker: WorkerState) -> None:
        """It gets nothing more until its training loop answers."""
        self._end_generation(worker, "it stalled", is_present=False)
        worker.status.lapses += 1
        worker.status.is_stalled = True
        self._outbox.send(worker.peer, messages.Restart(worker.status.generation))
        self._outbox.add(events.WorkerChanged(worker.name, "stalled", "its leases lapsed"))

    def confirm_ready(self, worker: WorkerState, now: float) -> None:
        status = worker.status
        if status.is_stalled:  # it got no updates meanwhile, so it restarts once more when it has them
            status.is_stalled = False
            self.restart(worker, "it stalled", now, is_present=False)
        elif not status.is_restart_due:
            status.is_ready = True
            worker.timing.note_activity(now)
            self._downlink.note_caught_up(worker)
            self._leaser.wake(worker)
            if not status.is_present:
                status.is_present = True
                self._workers.refresh()
                self._outbox.add(events.WorkerChanged(worker.name, "training"))

    def catch_up(self, worker: WorkerState, now: float) -> None:
        """Send what the worker's view lacks and, once it lacks nothing, what to do next."""
        status = worker.status
        if status.is_spare and not status.is_present:
            return
        if status.is_stalled or worker.timing.link.is_unknown:  # other traffic would spoil the first probe
            return
        if self._downlink.needs_pull(worker):
            if status.is_ready and worker.cursor.version is not None and not worker.loop.is_on_shared_data:
                self._flush_before_pull(worker)
                return
            if status.is_present or not status.is_restart_due:
                self._end_generation(worker, "it had to pull the model", is_present=False)
            self._downlink.start_pull(worker, now)
        self._downlink.replay(worker)
        if not self._downlink.is_current(worker):
            return
        if (orders := self._orders_for(worker)) != status.orders:
            self._outbox.send(worker.peer, orders)
            status.orders = orders
        if status.is_restart_due:
            self._outbox.send(worker.peer, messages.Restart(status.generation))
            status.is_restart_due = False

    def _flush_before_pull(self, worker: WorkerState) -> None:
        """A pull ends its generation, and nobody can take steps on private data again."""
        if not worker.status.is_flushing_to_pull:
            worker.status.is_flushing_to_pull = True
            self._outbox.send(worker.peer, pacing.final_flush(worker))

    def catch_all_up(self, now: float) -> None:
        for worker in self._workers.all:
            self.catch_up(worker, now)
        self._leaser.wake_all()

    def refuse_push(self, worker: WorkerState, age: int, reason: str, now: float, is_faulty: bool) -> None:
        verdict = f"its pushes keep being refused; the last because {reason}"
        if not (is_faulty and self.strike(worker, verdict, is_harmful=True, even_alone=True)):
            self._outbox.add(events.PushChecked(worker.name, False, age, reason))
            self.restart(worker, "a push of its was refused", now)

    def accept_push(self, worker: WorkerState, age: int) -> None:
        worker.status.strikes = 0
        self._outbox.add(events.PushChecked(worker.name, True, age))

    def strike(self, worker: WorkerState, reason: str, is_harmful: bool, even_alone: bool = False) -> bool:
        """Whether this fault, on top of those since its last good push, sets the worker aside."""
        worker.status.strikes += 1
        others_do_well = any(other.pushes.last_id and not other.status.strikes for other in self._workers.present)
        if worker.status.strikes < _MAX_STRIKES or not (even_alone or others_do_well):
            return False
        self.set_aside(worker, reason[-_MAX_REASON_LENGTH:], is_harmful and len(self._workers.present) >= MAJORITY)
        return True

    def set_aside(self, worker: WorkerState, evidence: str, is_harmful: bool) -> None:
        """The earlier work of a harmful one is not trusted either."""
        if worker.id in self._set_aside:
            return
        if is_harmful:
            self._pushes.disown(worker)
        lines = evidence.strip().splitlines()  # of a traceback, the last says the most
        text = f"{worker.name} was set aside: {' '.join(lines[:1] + lines[1:][-1:]).rstrip('.')}."
        self._outbox.add(
            events.Notice(Finding("set_aside", f"{text} Check its device, drivers and data.", worker.name))
        )
        self.bar(worker, f"set aside: {evidence}")

    def bar(self, worker: WorkerState, reason: str) -> None:
        self._set_aside[worker.id] = reason
        self._sites.note_barred(worker)
        self._outbox.send(worker.peer, messages.Refusal(reason, is_final=True))
        self.dismiss(worker, reason)

    def _orders_for(self, worker: WorkerState) -> messages.Orders:
        orders = pacing.orders_for(worker, self._replanner.plan, self._workers, self._pushes.round_end)
        if orders.plan.payload == "change":
            orders = msgspec.structs.replace(orders, scale=self._replanner.scale)
        is_paused = self._lifecycle.is_paused or not self._lifecycle.has_started
        if pacing.can_wait_for_updates(worker, orders.steps, self._downlink.round_bytes):
            orders = msgspec.structs.replace(orders, ahead=0)
        is_by_epoch = worker.loop.epochs_wanted != messages.EVERY_EPOCH
        return msgspec.structs.replace(
            orders,
            is_paused=is_paused,
            reading=worker.data.reading,
            epochs_done=loops.epochs_done(worker, self._ledger) if is_by_epoch else 0,
            epoch_start=self._ledger.restart_point[1] if is_by_epoch else 0,
            push_at=worker.level.push_at,
            settled_edit=self._edits.settled_for(worker),
        )

    def _refusal_of(self, request: messages.Join) -> str | None:
        if request.layout_fingerprint != self._identity.fingerprint:
            return "the worker's model differs from the server's"
        try:
            parse_codec(request.codec or "none")
        except UsageError as error:
            return printable(str(error))
        if len(self._workers.by_peer) >= MAX_WORKERS:
            return f"the run has its limit of {MAX_WORKERS} workers"
        return self._set_aside.get(request.worker_id)

    def _free_name(self, wanted: str) -> str:
        taken, name, copy = {worker.name for worker in self._workers.all}, wanted, 1
        while name in taken:
            copy += 1
            name = f"{wanted[: MAX_NAME_LENGTH - 5]}-{copy}"
        return name

    def _end_generation(self, worker: WorkerState, cause: str, is_present: bool) -> None:
        status = worker.status
        self._leaser.take_back(worker)
        self._pushes.end_generation(worker, cause)
        status.generation, status.is_ready, status.is_restart_due = status.generation + 1, False, True
        status.is_flushing_to_pull = False
        if status.is_present != is_present:
            status.is_present = is_present
            self._workers.refresh()
