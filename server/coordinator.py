"""The round loop. It has no socket, clock or disk: events and the time go in, actions come out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.settings import Settings
from gradwire.core.text import printable
from gradwire.protocol import messages
from gradwire.protocol.limits import MAX_WORKERS
from gradwire.server import pacing
from gradwire.server.actions import Action, Drop, Emit, Send
from gradwire.server.crew import Crew
from gradwire.server.downlink import Downlink
from gradwire.server.leasing import Caching, Leaser
from gradwire.server.ledger import Ledger, Ticket
from gradwire.server.master import Master
from gradwire.server.measuring import measure
from gradwire.server.member import Member
from gradwire.server.planner import Measurements, make_plan
from gradwire.server.progress import Progress
from gradwire.server.rounds import Round
from gradwire.server.screening import Screen
from gradwire.server.update_log import UpdateLog

SURVEY_SECONDS = 0.25
FLUSH_SECONDS = 5.0
_ASLEEP_SECONDS = 2.0
_MAX_STRIKES = 5
_TRIES_PER_BATCH = 3


@dataclass(frozen=True)
class Identity:
    incarnation: str
    frozen_digest: str


class Coordinator:
    """Report each event by its method, call `advance`, then carry out `take_actions()`."""

    def __init__(
        self,
        settings: Settings,
        master: Master,
        progress: Progress,
        identity: Identity,
        caching: Caching | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.master, self.progress = master, progress
        self.ledger, self.crew = Ledger(), Crew()
        self.rounds = 0
        self.train_seconds = 0.0
        self.batch_bytes = 0.0
        self.outcome: str | None = None  # "completed" or "stopped"
        self.started = False
        if state:
            self.rounds, self.train_seconds = state["rounds"], state["train_seconds"]
            progress.elapsed = state["elapsed"]
            self.ledger.load_state_dict(state["ledger"])
            master.load_state_dict(state["master"])
        self._settings, self._identity = settings, identity
        self._actions: list[Action] = []
        self._log = UpdateLog(self.rounds, master.view_checksum)
        self._downlink = Downlink(master, self._log, self.crew, self._actions)
        self._leaser = Leaser(self.ledger, self.crew, progress, caching, self._actions)
        self._screen = Screen(master.layout)
        self._round = Round()
        self._unpublished: dict[int, int] = {}  # peer -> its last push that is applied but not in the view
        self._set_aside: dict[str, str] = {}
        self._to_fill: dict[int, Member] = {}
        self._now = self._surveyed_at = self._published_at = 0.0
        self._stopping: tuple[str, float] | None = None  # the outcome, and when to give up on the last pushes
        self.plan, self.plan_reason = make_plan(settings, self._measure(), None)

    # What the caller asks

    def take_actions(self) -> list[Action]:
        actions = list(self._actions)
        self._actions.clear()
        return actions

    @property
    def wants_tickets(self) -> bool:
        return not self.ledger.exhausted and self.ledger.waiting < 16 + 2 * len(self.crew.members)

    @property
    def next_deadline(self) -> float:
        publication = self._published_at + self.crew.pace / 2 if self._unpublished else self._round.deadline
        return min(publication if self.plan.closing != "batches" else float("inf"), self._surveyed_at + SURVEY_SECONDS)

    def waiting_for(self) -> str:
        missing = (self._settings.min_workers or 1) - len(self.crew.present)
        if not self.started:
            return f"{missing} more worker{'s' * (missing > 1)}" if missing > 0 else ""
        return ", ".join(self._round.holdouts(self.crew.present)) if self.crew.present else "a worker: none is left"

    def state_dict(self) -> dict[str, Any]:
        """Consistent at any time, since a push counts only when its round closes."""
        return {
            "rounds": self.rounds,
            "train_seconds": self.train_seconds,
            "elapsed": self.progress.elapsed,
            "ledger": self.ledger.state_dict(),
            "master": self.master.state_dict(),
        }

    # Events

    def supply(self, tickets: list[Ticket], exhausted: bool) -> None:
        self.ledger.supply(tickets, exhausted)
        self._to_fill |= self.crew.members

    def join(self, peer: int, request: messages.Join) -> Member | None:
        for earlier in [member for member in self.crew.members.values() if member.worker_id == request.worker_id]:
            self._dismiss(earlier, "it connected again")
        if refusal := self._refusal_of(request):
            self._actions += [Send(peer, messages.Refusal(refusal)), Drop(peer, refusal)]
            return None
        member = Member(peer, request.worker_id, self.crew.free_name(printable(request.name)), request.has_data)
        member.lacks_frozen = request.frozen_digest != self._identity.frozen_digest
        if (
            request.version is not None
            and not member.lacks_frozen
            and self._log.knows(request.version, request.checksum)
        ):
            member.cursor = request.version
        self.crew.members[peer] = member
        self._actions.append(Send(peer, messages.Welcome(member.name, self._identity.incarnation)))
        self._emit("worker", worker=member.name, state="joining")
        self._catch_up(member)
        return member

    def leave(self, peer: int, reason: str) -> None:
        if member := self.crew.members.pop(peer, None):
            self._revoke(member, present=False)
            self._downlink.release_copies()
            self._emit("worker", worker=member.name, state="left", reason=reason)

    def hear(self, peer: int, message: messages.Message, body: memoryview, now: float) -> None:
        member = self.crew.members.get(peer)
        if member is None or self.outcome:
            return
        self._pass_time(now)
        match message:
            case messages.Computed():
                self._on_computed(member, message)
            case messages.Push():
                self._on_push(member, message, body)
            case messages.Arrived():
                if message.version >= member.settled_at > 0:
                    member.settled_at, member.active_at = 0, now
                self._downlink.arrived(member, message)
                self._catch_up(member)
            case messages.Ready() if message.term == member.term and not member.ready:
                self._on_ready(member)
            case messages.Failed() if message.term == member.term:
                self._on_failed(member, message)
            case messages.Diverged():
                self._emit("resync", worker=member.name)
                member.cursor = None
                self._catch_up(member)
            case messages.Goodbye():
                self._dismiss(member, "it said goodbye")

    def note_unreadable(self, peer: int, lease: messages.Lease, reason: str) -> None:
        """The server could not load this lease's batch."""
        member = self.crew.members.get(peer)
        if member and member.term == lease.term and (ticket := member.leased.pop(lease.number, None)):
            ticket.failed_on += [other.worker_id for other in self.crew.present]  # no other would fare better
            self._judge_batch(ticket, f"cannot be read: {reason}")

    def note_transfer(self, member: Member) -> None:
        """Its link is busy with its push or its batches, which is progress too."""
        member.active_at = self._now

    def stop(self, outcome: str = "stopped") -> None:
        if self._stopping is None:
            self._stopping = (outcome, self._now + FLUSH_SECONDS)
            if self.plan.closing != "batches":
                self._actions += [Send(member.peer, messages.Flush(drop_leases=True)) for member in self.crew.present]

    def advance(self, now: float) -> None:
        if self.outcome:
            return
        self._pass_time(now)
        if now - self._surveyed_at >= SURVEY_SECONDS:
            self._survey()
        if not self.started and not self._stopping and not self.waiting_for():
            self.started = True
            self._open_round()
        if self.progress.is_out_of_time:
            self.stop("completed")
        while self.started and self._round.is_due(self.plan, self.ledger, now):
            self._close_round()
        if self._unpublished and self._is_time_to_publish():
            self._publish()
        if self.ledger.is_complete:
            self.outcome = "completed"
        elif self._stopping:
            self._wind_down(*self._stopping)
        elif self.started and self._to_fill:
            self._fill()

    # Workers

    def _refusal_of(self, request: messages.Join) -> str | None:
        if request.layout_fingerprint != self.master.layout.fingerprint:
            return "the worker's model differs from the server's"
        if len(self.crew.members) >= MAX_WORKERS:
            return f"the run has its limit of {MAX_WORKERS} workers"
        return self._set_aside.get(request.worker_id)

    def _dismiss(self, member: Member, reason: str) -> None:
        self._actions.append(Drop(member.peer, reason))
        self.leave(member.peer, reason)

    def _revoke(self, member: Member, present: bool) -> None:
        """End the worker's term: its batches go back, and nothing that it still sends for them counts."""
        for ticket in (*member.leased.values(), *member.computed.values()):
            self.ledger.give_back(ticket)
        member.leased, member.computed = {}, {}
        member.term += 1
        member.ready, member.restart_due, member.head_start = False, True, 0
        self._round.expected.discard(member)
        self._to_fill |= self.crew.members
        if member.present != present:
            member.present = present
            self.crew.refresh()

    def _catch_up(self, member: Member) -> None:
        """Send what the worker's view lacks and, once it lacks nothing, what to do next."""
        if member.stalled:
            return
        if self._downlink.needs_pull(member):
            if member.ready or member.present or not member.restart_due:
                self._revoke(member, present=False)
            member.cursor = None
            self._downlink.start_pull(member)
        self._downlink.replay(member)
        if not self._downlink.is_current(member):
            return
        if member.restart_due:
            self._actions.append(Send(member.peer, messages.Restart(member.term)))
            member.restart_due, member.orders_due = False, True
        if member.orders_due:
            self._actions.append(Send(member.peer, pacing.orders_for(member, self.plan, self.crew, self._round.until)))
            member.orders_due = False

    def _on_ready(self, member: Member) -> None:
        if member.stalled:  # it got no updates meanwhile, so it restarts once more when it has them
            member.stalled = False
            self._revoke(member, present=False)
            self._catch_up(member)
        elif not member.restart_due:
            if not member.present:
                self._emit("worker", worker=member.name, state="training")
            member.ready = member.present = True
            member.active_at = self._now
            self.crew.refresh()
            self._to_fill[member.peer] = member

    def _on_computed(self, member: Member, report: messages.Computed) -> None:
        was_timed = member.pace is not None
        member.time_step(report.seconds)
        if not was_timed:
            self.crew.refresh()
        if report.term != member.term or (ticket := member.leased.pop(report.number, None)) is None:
            return
        member.computed[ticket.number] = ticket
        member.active_at = self._now
        if report.kept:
            self._leaser.mark_cached(member, ticket)
        self._to_fill[member.peer] = member
        place = {"epoch": ticket.epoch, "batch": ticket.index, "shard": ticket.shard, "samples": ticket.samples}
        self._emit("loss", worker=member.name, loss=report.loss, weight=report.weight, metrics=report.metrics, **place)

    def _on_failed(self, member: Member, failure: messages.Failed) -> None:
        reason = printable(failure.reason, keep_lines=True)
        ticket = member.leased.pop(failure.number, None) or member.computed.pop(failure.number, None)
        if ticket is not None:
            member.active_at = self._now
            self._emit("failure", worker=member.name, epoch=ticket.epoch, batch=ticket.index, reason=reason)
            is_news = not ticket.failed_on
            ticket.failed_on.append(member.worker_id)
            self._judge_batch(ticket, f"fails on every worker. On {member.name}:\n{reason}")
            if is_news and self._strike(member, f"batch after batch fails on it:\n{reason}"):
                return
        if failure.spoiled:
            self._revoke(member, present=True)
            self._catch_up(member)

    def _judge_batch(self, ticket: Ticket, fault: str) -> None:
        self._to_fill |= self.crew.members
        on_all = all(other.worker_id in ticket.failed_on for other in self.crew.present)
        if not on_all or len(ticket.failed_on) < _TRIES_PER_BATCH:
            self.ledger.give_back(ticket)
            return
        samples = "" if ticket.indices is None else f" (samples {ticket.indices.tolist()})"
        verdict = f"batch {ticket.index} of epoch {ticket.epoch}{samples} {fault}"
        if self.ledger.skipped >= self._settings.skip_batches:
            raise GradwireError(f"{verdict.rstrip()}\nMend it and resume, or let --skip-batches pass over it.")
        self._emit("skip", reason=verdict)
        self.ledger.complete(ticket, skipped=True)

    def _strike(self, member: Member, reason: str, even_alone: bool = False) -> bool:
        """Whether this fault, on top of those since its last good push, sets the worker aside."""
        member.strikes += 1
        others_do_well = any(other.last_push and not other.strikes for other in self.crew.present)
        if member.strikes < _MAX_STRIKES or not (even_alone or others_do_well):
            return False
        self._set_aside[member.worker_id] = reason = f"set aside: {reason}"[-4000:]
        self._actions.append(Send(member.peer, messages.Refusal(reason)))
        self._dismiss(member, reason)
        return True

    # Pushes and rounds

    def _on_push(self, member: Member, push: messages.Push, body: memoryview) -> None:
        if push.incarnation != self._identity.incarnation or push.id <= member.last_push:
            return  # a resend
        member.last_push, member.active_at = push.id, self._now
        age = self.rounds - push.base
        if push.term != member.term or not member.ready:
            self._emit("push", worker=member.name, accepted=False, staleness=age, reason="its leases had lapsed")
            return
        allowed = pacing.allowed_staleness(member, self.plan, self.crew, self._settings.staleness is not None)
        if age > allowed and self.plan.closing != "batches":
            self._refuse(member, age, f"it is {age} rounds old")
            return
        try:
            tickets = self._admit_push(member, push, body)
        except PeerError as error:
            if not self._strike(member, f"its pushes keep being refused; the last because {error}", even_alone=True):
                self._refuse(member, age, str(error))
            return
        member.strikes = 0
        self._round.accept(member, push.id, tickets, self._now, pacing.period(self.plan, self.crew))
        self._emit("push", worker=member.name, accepted=True, staleness=age)
        if self.plan.closing == "push":
            self._close_round()

    def _admit_push(self, member: Member, push: messages.Push, body: memoryview) -> list[Ticket]:
        held = {number: member.computed.get(number) or member.leased.get(number) for number in push.batches}
        tickets = [ticket for ticket in held.values() if ticket is not None]
        until = self._round.until
        if len(tickets) != len(push.batches) or (until is not None and max(push.batches) >= until):
            raise PeerError("it covers batches that the worker does not hold")
        if push.base > self.rounds or (until is not None and push.base != self.rounds):
            raise PeerError("it was computed on another version")
        contribution, norm = self._screen.open(push, body, sum(ticket.samples for ticket in tickets))
        # A huge result is believed when another worker got one for the same batch, or when there is no other.
        is_confirmed = any(ticket.doubted_from - {member.worker_id} for ticket in tickets)
        if self._screen.is_absurd(norm) and not is_confirmed and len(self.crew.present) > 1:
            for ticket in tickets:
                ticket.doubted_from.add(member.worker_id)
                ticket.failed_on.append(member.worker_id)
            raise PeerError(f"its norm of {norm:.3g} is absurd for this run")
        self._screen.remember(norm)
        self.master.add(contribution)
        for number in push.batches:
            member.computed.pop(number, None) or member.leased.pop(number)
        return tickets

    def _refuse(self, member: Member, age: int, reason: str) -> None:
        self._emit("push", worker=member.name, accepted=False, staleness=age, reason=reason)
        self._revoke(member, present=True)
        self._catch_up(member)

    def _close_round(self) -> None:
        closed, ledger = self._round, self.ledger
        share = sum(ticket.share for _, ticket in closed.tickets)
        factor = self.progress.rate_factor(ledger.epochs_done, share, self.crew.pace)
        self.master.step(self.plan, factor)
        applied: dict[str, list[int]] = {}
        for member, ticket in closed.tickets:
            ledger.complete(ticket)
            batches, samples = applied.get(member.name, (0, 0))
            applied[member.name] = [batches + 1, samples + ticket.samples]
        self.rounds += 1
        self.train_seconds = self.progress.elapsed
        lead = min((len(member.computed) for member in closed.included if member.present), default=0)
        for member, push_id in closed.included.items():
            self._unpublished[member.peer] = push_id
            member.head_start = max(0, len(member.computed) - lead)  # so that the next pushes arrive together
        rate = factor * self.master.stepper.base_rates[0]
        self._emit("round", round=self.rounds, samples=ledger.samples, epochs=ledger.epochs_done, lr=rate, by=applied)
        if self.plan.closing == "push":
            self._round = Round()
        else:
            self._publish()

    def _is_time_to_publish(self) -> bool:
        """On a timer, or the traffic of `async` would grow with the square of the worker count."""
        all_pushed = len(self._unpublished) >= len(self.crew.present)
        going_stale = 2 * (self.rounds - self._log.version) > self.plan.staleness
        return all_pushed or going_stale or self._now - self._published_at >= self.crew.pace / 2

    def _publish(self) -> None:
        self._log.append(self.rounds, self.master.publish(self.plan.down), self._unpublished)
        for peer in self._unpublished.keys() & self.crew.members.keys():
            self.crew.members[peer].settled_at = self.rounds
        self._unpublished, self._published_at = {}, self._now
        self._leaser.update_bytes = self._log.latest_size
        self._open_round()

    def _open_round(self) -> None:
        self.crew.refresh()
        plan, reason = make_plan(self._settings, self._measure(), self.plan)
        if str(plan) != str(self.plan) or not self.rounds:
            self.plan_reason = reason
            self._emit("plan", plan=str(plan), reason=reason)
        self.plan, self._round = plan, Round()
        if plan.closing == "batches":
            self._round.until = self.ledger.done_below + plan.round_batches
        elif plan.closing == "deadline":
            in_step = (m for m in self.crew.present if pacing.keeps_step(m, plan, self.crew, self._log.latest_size))
            self._round.expected = {m for m in in_step if m.has_work or (m.ready and self.ledger.waiting)}
        for member in list(self.crew.members.values()):
            member.orders_due = True
            if plan.closing == "batches":
                member.active_at = self._now
            self._catch_up(member)
        self._to_fill |= self.crew.members

    def _fill(self) -> None:
        members, self._to_fill = [m for m in self._to_fill.values() if m.ready], {}
        idle = [member for member in members if not member.leased]
        if self._round.until is not None:
            self._leaser.fill_in_lockstep(self.plan, self._round.until)
        else:
            self._leaser.fill(members, self.plan)
        for member in idle:
            member.active_at = self._now if member.leased else member.active_at
            if member.leased or self._round.until is not None or not self.ledger.exhausted:
                continue
            if not member.computed:
                self._round.expected.discard(member)
            elif not member.flushed:
                member.flushed = True
                self._actions.append(Send(member.peer, messages.Flush()))

    def _wind_down(self, outcome: str, deadline: float) -> None:
        """In lockstep the open round is dropped, so that a resumed run takes the same steps as an unbroken one."""
        if self.plan.closing == "batches":
            self.outcome = outcome
        elif self._now >= deadline or not any(member.computed for member in self.crew.present):
            if self._round.tickets:
                self._close_round()
            self.outcome = outcome

    # Time

    def _pass_time(self, now: float) -> None:
        gap, self._now = max(0.0, now - self._now) if self._now else 0.0, now
        if self.started:
            self.progress.elapsed += gap
        if gap > _ASLEEP_SECONDS:  # the server was suspended or busy, which is not the workers' fault
            for member in self.crew.members.values():
                member.active_at = min(now, member.active_at + gap)

    def _survey(self) -> None:
        """All that takes a look at every worker, kept out of the path of each message."""
        self._surveyed_at = self._now
        self.crew.refresh()
        for member in list(self.crew.members.values()):
            if self._is_overdue(member) and len(self.crew.present) > 1:
                member.lapses += 1
                self._revoke(member, present=False)
                member.stalled = True
                self._actions.append(Send(member.peer, messages.Restart(member.term)))
                self._emit("worker", worker=member.name, state="stalled", reason="its leases lapsed")
            self._catch_up(member)
        self._to_fill |= self.crew.members

    def _is_overdue(self, member: Member) -> bool:
        until = self._round.until
        held = (*member.leased, *member.computed)
        owes_work = bool(held) and (until is None or min(held) < until)
        if not owes_work or member.settled_at or (until is None and member in self._round.included):
            member.active_at = self._now  # it is waiting for us
        return self._now - member.active_at > pacing.patience(member, self._settings.timeout)

    def _measure(self) -> Measurements:
        return measure(self.crew, self.master, self.batch_bytes)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._actions.append(Emit({"event": kind, **fields}))
