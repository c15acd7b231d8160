"""The round loop. It has no socket, clock or disk: events and the time go in, actions come out."""

from __future__ import annotations

from typing import Any

from gradwire.core.errors import PeerError
from gradwire.core.settings import Settings
from gradwire.core.text import printable
from gradwire.protocol import messages
from gradwire.server import pacing
from gradwire.server.actions import Action, Outbox
from gradwire.server.crew import Crew
from gradwire.server.downlink import Downlink
from gradwire.server.failures import judge_batch
from gradwire.server.leasing import Caching, Leaser
from gradwire.server.ledger import Ledger, Ticket
from gradwire.server.master import Master
from gradwire.server.measuring import measure
from gradwire.server.member import Member
from gradwire.server.planner import make_plan
from gradwire.server.progress import Progress
from gradwire.server.roster import Identity, Roster
from gradwire.server.rounds import Round
from gradwire.server.screening import Screen
from gradwire.server.update_log import UpdateLog

SURVEY_SECONDS = 0.25
_ASLEEP_SECONDS = 2.0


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
        self.outcome: str | None = None  # "completed" or "stopped"
        self.started = False
        if state:
            self.rounds, self.train_seconds = state["rounds"], state["train_seconds"]
            progress.elapsed = state["elapsed"]
            self.ledger.load_state_dict(state["ledger"])
            master.load_state_dict(state["master"])
        self._settings, self._identity = settings, identity
        self._outbox = Outbox()
        self._log = UpdateLog(self.rounds, master.view_checksum, master.layout.pull_bytes())
        self._downlink = Downlink(master, self._log, self.crew, self._outbox)
        self._leaser = Leaser(self.ledger, self.crew, progress, caching, self._outbox)
        parts = (self.crew, self.ledger, self._downlink, self._outbox)
        self._roster = Roster(identity, *parts, self._orders_for, self._on_revoked)
        self._screen = Screen(master.layout)
        self._round = Round()
        self._unpublished: dict[int, int] = {}  # peer -> its last push that is applied but not in the view
        self._to_fill: dict[int, Member] = {}
        self._now = self._surveyed_at = self._published_at = 0.0
        self._stopping: tuple[str, float] | None = None  # the outcome, and when to give up on the last pushes
        self.plan, _ = make_plan(settings, measure(self.crew, self.master, self.ledger, self.progress), None)

    # What the caller asks

    def take_actions(self) -> list[Action]:
        return self._outbox.take()

    @property
    def wants_tickets(self) -> bool:
        return not self.ledger.exhausted and self.ledger.waiting < 16 + 2 * len(self.crew.members)

    @property
    def next_deadline(self) -> float:
        publication = self._published_at + self.crew.pace / 2 if self._unpublished else self._round.deadline
        return min(publication if self.plan.closing != "batches" else float("inf"), self._surveyed_at + SURVEY_SECONDS)

    @property
    def flush_seconds(self) -> float:
        return pacing.flush_seconds(self.crew, self._log.latest_size)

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
        return self._roster.admit(peer, request, self.master.layout.fingerprint, self._now)

    def leave(self, peer: int, reason: str) -> None:
        self._roster.remove(peer, reason)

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
                self._downlink.arrived(member, message, now)
                self._roster.catch_up(member, self._now)
            case messages.Ready() if message.term == member.term and not member.ready:
                self._roster.confirm_ready(member, now)
                self._to_fill[peer] = member
            case messages.Failed() if message.term == member.term:
                self._on_failed(member, message)
            case messages.Diverged():
                self._outbox.emit("resync", worker=member.name)
                member.cursor = None
                self._roster.catch_up(member, self._now)
            case messages.Goodbye():
                self._roster.dismiss(member, "it said goodbye")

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
            self._stopping = (outcome, self._now + self.flush_seconds)
            for member in self.crew.present if self.plan.closing != "batches" else ():
                self._outbox.send(member.peer, messages.Flush(drop_leases=True))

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

    def _orders_for(self, member: Member) -> messages.Orders:
        return pacing.orders_for(member, self.plan, self.crew, self._round.until)

    def _on_revoked(self, member: Member) -> None:
        self._round.expected.discard(member)
        self._to_fill |= self.crew.members

    def _on_computed(self, member: Member, report: messages.Computed) -> None:
        if ticket := member.leased.get(report.number):
            member.batch_bytes += 0.2 * (ticket.sent_bytes - member.batch_bytes)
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
        self._outbox.emit(
            "loss", worker=member.name, loss=report.loss, weight=report.weight, metrics=report.metrics, **place
        )

    def _on_failed(self, member: Member, failure: messages.Failed) -> None:
        reason = printable(failure.reason, keep_lines=True)
        ticket = member.leased.pop(failure.number, None) or member.computed.pop(failure.number, None)
        if ticket is not None:
            member.active_at = self._now
            self._outbox.emit("failure", worker=member.name, epoch=ticket.epoch, batch=ticket.index, reason=reason)
            is_news = not ticket.failed_on
            ticket.failed_on.append(member.worker_id)
            self._judge_batch(ticket, f"fails on every worker. On {member.name}:\n{reason}")
            if is_news and self._roster.strike(member, f"batch after batch fails on it:\n{reason}"):
                return
        if failure.spoiled:
            self._roster.restart(member, self._now)

    def _judge_batch(self, ticket: Ticket, fault: str) -> None:
        self._to_fill |= self.crew.members
        judge_batch(ticket, fault, self.crew, self.ledger, self._settings.skip_batches, self._outbox)

    # Pushes and rounds

    def _on_push(self, member: Member, push: messages.Push, body: memoryview) -> None:
        if push.incarnation != self._identity.incarnation or push.id <= member.last_push:
            return  # a resend
        member.last_push, member.active_at = push.id, self._now
        age = self.rounds - push.base
        if push.term != member.term or not member.ready:
            self._outbox.emit("push", worker=member.name, accepted=False, staleness=age, reason="its leases had lapsed")
            return
        allowed = pacing.allowed_staleness(member, self.plan, self.crew, self._settings.staleness is not None)
        if age > allowed and self.plan.closing != "batches":
            self._refuse(member, age, f"it is {age} rounds old")
            return
        try:
            tickets = self._admit_push(member, push, body)
        except PeerError as error:
            verdict = f"its pushes keep being refused; the last because {error}"
            if not self._roster.strike(member, verdict, even_alone=True):
                self._refuse(member, age, str(error))
            return
        member.strikes = 0
        self._round.accept(member, push.id, tickets, self._now, pacing.period(self.plan, self.crew))
        self._outbox.emit("push", worker=member.name, accepted=True, staleness=age)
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
        is_alone = len(self.crew.present) == 1
        self.master.add(self._screen.open(push, body, tickets, member.worker_id, is_alone))
        for number in push.batches:
            member.computed.pop(number, None) or member.leased.pop(number)
        return tickets

    def _refuse(self, member: Member, age: int, reason: str) -> None:
        self._outbox.emit("push", worker=member.name, accepted=False, staleness=age, reason=reason)
        self._roster.restart(member, self._now)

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
        for member, push_id in closed.included.items():
            self._unpublished[member.peer] = push_id
            waited = self._now - closed.pushed_at[member]
            member.head_start = round(waited / self.crew.pace_of(member))  # so that the next pushes arrive together
        rate = factor * self.master.stepper.base_rates[0]
        self._outbox.emit(
            "round", round=self.rounds, samples=ledger.samples, epochs=ledger.epochs_done, lr=rate, by=applied
        )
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
        plan, reason = make_plan(self._settings, measure(self.crew, self.master, self.ledger, self.progress), self.plan)
        if str(plan) != str(self.plan) or not self.rounds:
            self._outbox.emit("plan", plan=str(plan), reason=reason)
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
            self._roster.catch_up(member, self._now)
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
                self._outbox.send(member.peer, messages.Flush())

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
                self._roster.stall(member)
            self._roster.catch_up(member, self._now)
        self._to_fill |= self.crew.members

    def _is_overdue(self, member: Member) -> bool:
        until = self._round.until
        held = (*member.leased, *member.computed)
        owes_answer = member.present and not member.ready and not member.restart_due
        owes_work = owes_answer or (bool(held) and (until is None or min(held) < until))
        if not owes_work or member.settled_at or (until is None and member in self._round.included):
            member.active_at = self._now  # it is waiting for us
        return self._now - member.active_at > pacing.patience(member, self._settings.timeout)
