"""The round loop. It has no socket, clock, disk or tensor: events and the time go in, actions come out.

Read `hear`, `answered` and `advance` first. The parts that `__init__` makes call only those made before them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from gradwire.algorithms.measurements import Measurements, ModelFacts
from gradwire.algorithms.planning.planner import is_all_set
from gradwire.core import events
from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.plan import Plan
from gradwire.core.records import Finding
from gradwire.core.settings.declared import Settings
from gradwire.core.text import format_duration, printable
from gradwire.protocol import messages
from gradwire.protocol.arrivals import filler
from gradwire.server.control.bookmarks import make_bookmark
from gradwire.server.control.members.downlink import Downlink
from gradwire.server.control.members.membership import Identity, Membership
from gradwire.server.control.members.spares import Spares
from gradwire.server.control.planning.replanning import Replanner
from gradwire.server.control.pushing import levelling
from gradwire.server.control.pushing.edits import Edits
from gradwire.server.control.pushing.pushes import Pushes
from gradwire.server.control.pushing.rounds import Rounds
from gradwire.server.control.state import pacing
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.phase import NEW_LAYOUT, Lifecycle, Phase
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.control.work import loops
from gradwire.server.control.work.datasets import Datasets
from gradwire.server.control.work.failures import Failures
from gradwire.server.control.work.leasing import Caching, Leaser
from gradwire.server.control.work.loops import Loops
from gradwire.server.control.work.sites import Sites
from gradwire.server.data.ledger import BatchRef, Ledger
from gradwire.server.data.progress import Progress
from gradwire.server.model import requests
from gradwire.server.model.update_log import UpdateLog

TICK_SECONDS = 0.25
_ASLEEP_SECONDS = 2.0
_DEADLINE_MARGIN_SECONDS = 3.0
_NOTABLE_IDLE_SHARE = 0.1
EDITS_IN_ASYNC = (
    "a forward pass changes trained weights, and in async mode every worker's change would be added up: "
    "use --mode local or sync"
)


class Coordinator:
    """Report each event by its method, call `advance`, then carry out `outbox.take()`."""

    def __init__(
        self,
        settings: Settings,
        model: ModelFacts,
        log: UpdateLog,
        progress: Progress,
        identity: Identity,
        caching: Caching | None = None,
        state: dict[str, Any] | None = None,
        returning: int | None = None,
    ) -> None:
        """`returning` workers were in the run a moment ago. It waits a while for them, in place of --min-workers."""
        self._returning, self._gathering_since = returning, 0.0
        self._most_workers = math.inf  # that can still come
        self._settings, self._model, self._identity, self.progress = settings, model, identity, progress
        self.lifecycle = lifecycle = Lifecycle()
        self.workers, self.ledger, self.outbox = workers, ledger, outbox = Workers(), Ledger(), Outbox()
        self.train_seconds = self._now = self._ticked_at = 0.0
        self._sites, self._edits = Sites(ledger, outbox), Edits(workers, ledger, outbox)
        self._loops, self._datasets = Loops(workers, ledger, outbox), Datasets(identity.shared, workers, ledger, outbox)
        if state:
            for part in (self._sites, self._loops, self._datasets):
                part.load_state_dict(state)
            self.train_seconds = state["train_seconds"]
            progress.load_state_dict(state, settings.max_time)
            ledger.load_state_dict(state["ledger"])
        self.rounds = Rounds(log.version, outbox)
        self.replanner = Replanner(
            settings, model, workers, ledger, progress, caching is not None, identity.cores, outbox
        )
        self._failures = Failures(settings.skip_batches, workers, ledger, outbox)
        self._downlink = Downlink(log, model.pull_bytes, workers, outbox)
        self._leaser = Leaser(caching, workers, ledger, progress, self._failures, log, outbox)
        parts = (self.replanner, self._leaser, self._failures, self.rounds, self._sites, self._datasets)
        self._pushes = Pushes(model.fragments, lifecycle, workers, ledger, progress, *parts, log, outbox)
        self._membership = Membership(
            identity,
            lifecycle,
            workers,
            ledger,
            *parts[:2],
            self._pushes,
            self._downlink,
            self._sites,
            self._edits,
            self._loops,
            outbox,
        )
        self._spares = Spares(settings, workers, self.replanner, self._membership, outbox)

    # What the server asks

    @property
    def plan(self) -> Plan:
        return self.replanner.plan

    @property
    def wants_batches(self) -> bool:
        return not self.ledger.exhausted and self.ledger.waiting < 16 + 2 * len(self.workers.by_peer)

    @property
    def share_done(self) -> float:
        """By the run's limits or the scripts' own lengths, whichever will end it first."""
        return max(self.progress.at(self.ledger.amount_done), self._loops.progress)

    @property
    def next_deadline(self) -> float:
        return min(self._pushes.next_deadline, self._ticked_at + TICK_SECONDS)

    @property
    def _measured(self) -> Measurements:
        """With the scripts' own length. Plans do not count on that, since a loop may break off."""
        measured, share = self.replanner.measured, self._loops.progress and self.share_done
        if not share or not self.ledger.done:
            return measured
        return dataclasses.replace(measured, run_steps=self.ledger.done / share / measured.effective_workers)

    @property
    def _flush_seconds(self) -> float:
        return pacing.flush_seconds(self.plan, self.workers, self._model.size)

    @property
    def seconds_ending(self) -> float:
        return self._now - self.lifecycle.flush_began if self.lifecycle.phase is Phase.ENDING else 0.0

    def waiting_for(self) -> str:
        if not self.lifecycle.has_started:
            is_patient = self._now - self._gathering_since < self._settings.timeout
            wanted = self._settings.min_workers if self._returning is None else self._returning * is_patient
            missing = int(max(1, min(wanted or 1, self._most_workers))) - sum(
                w.status.is_present or w.loop.is_finished for w in self.workers.all
            )
            return f"{missing} more worker{'s' * (missing > 1)}" if missing > 0 else ""
        if self.lifecycle.is_paused and not self.lifecycle.awaited:
            return "`gradwire control` to resume it"
        if self.lifecycle.awaited:
            return "the remainder of " + ", ".join(sorted(worker.name for worker in self.lifecycle.awaited))
        return (
            ", ".join(self.rounds.holdouts(self.workers.present)) if self.workers.present else "a worker: none is left"
        )

    def state_dict(self) -> dict[str, Any]:
        """It matches the global model as of its last answer, since a push counts only when its round has closed."""
        times = {"train_seconds": self.train_seconds, **self.progress.state_dict(self._settings.max_time)}
        scripts = self._sites.state_dict({w.id for w in self.workers.all})
        scripts |= self._loops.state_dict() | self._datasets.state_dict()
        return {"rounds": self.rounds.applied, **times, "ledger": self.ledger.state_dict(), **scripts}

    def is_behind(self, version: int | None, done: int) -> bool:
        """Whether a script's view holds work that this server lost when it was killed."""
        is_open = not self._identity.has_job and self.lifecycle.phase in (Phase.GATHERING, Phase.TRAINING)
        return is_open and (version or 0) > self.rounds.applied and done >= max(1, self.ledger.done)

    # Events

    def supply(self, batches: list[BatchRef], exhausted: bool) -> None:
        whole_epochs = self.ledger.whole_epochs
        self.ledger.supply(batches, exhausted)
        if self.ledger.whole_epochs > whole_epochs and not self._identity.has_job:  # loops wait to hear of that
            self._membership.catch_all_up(self._now)
        self._leaser.wake_all()

    def join(self, peer: int, request: messages.Join, now: float, guest: str | None = None) -> WorkerState | None:
        self._pass_time(now)
        if worker := self._membership.admit(peer, request, guest):
            self._start_probe(worker)
            self._membership.catch_up(worker, now)
        return worker

    def leave(self, peer: int, reason: str) -> None:
        if worker := self.workers.by_peer.get(peer):
            self._sites.note_broken(worker, self._now)
        self._membership.remove(peer, reason)

    def hear(self, peer: int, message: messages.Message, body: memoryview, now: float) -> None:
        if (worker := self.workers.by_peer.get(peer)) is None:
            return
        self._pass_time(now)
        status = worker.status
        match message:
            case messages.Computed():
                if worker.timing.time_step(message.seconds, message.batch_bytes):
                    self.workers.refresh()
                self.replanner.scaling.note_batch(worker, message, self.plan)
                self._loops.note_step(worker, message)
                self._sites.note_step(worker, message)
                if not message.own_samples:
                    self._leaser.note_computed(worker, message, now)
                if self._loops.has_stopped_early:  # only now, since it may have been validating the same epoch
                    self.stop("completed")
            case messages.Push():
                self._on_push(worker, message, body)
            case messages.Arrived():
                self._downlink.arrived(worker, message, now)
                self._membership.catch_up(worker, now)
            case messages.Want():
                self._downlink.send_pull(worker, message)
            case messages.Ready() if message.generation == status.generation and not status.is_ready:
                self._membership.confirm_ready(worker, now)
            case messages.Failed() if message.generation == status.generation:
                self._on_failed(worker, message)
            case messages.Flushed() if message.generation == status.generation:
                self._pushes.note_flushed(worker)
                self._membership.restart(worker, "it flushed", now)
            case messages.Diverged():
                self.outbox.add(events.Resynced(worker.name))
                self._downlink.place(worker, None, 0)
                self._membership.catch_up(worker, now)
            case messages.Changed():
                if message.drops_work:
                    self._membership.restart(worker, "frozen weights thawed on it", now)
                self.lay_out_anew(keeps_round=True)
            case messages.Declare():
                try:
                    self._datasets.declare(worker, message, now)
                except UsageError as error:
                    self.bar(worker, str(error))
            case messages.WantBatches():
                self._loops.want(worker.loop, message)
                self._leaser.wake(worker)
                self._membership.catch_up(worker, now)
            case messages.EpochEnds() if self._datasets.end_stream(message.steps):
                self._leaser.end_first_epoch(message.steps)
            case messages.Edit():
                self._edits.take(worker, message, body, self.plan.local_steps)
            case messages.Finished():
                self._loops.finish(worker.loop, message)
                self._sites.note_finished(worker)
                self._membership.restart(worker, "it finished", now, is_present=False)
            case messages.Goodbye():
                self._membership.dismiss(worker, "it said goodbye")

    def answered(self, answer: requests.Answer, now: float) -> None:
        """The global model has dealt with the oldest request that has an answer."""
        self._pass_time(now)
        match answer:
            case requests.PushAdded():
                held = self._pushes.on_checked(answer)
                if answer.refusal is None:
                    self._membership.accept_push(held.worker, held.age)
                    if answer.doubt:
                        self.outbox.add(events.Notice(answer.doubt))
                elif answer.is_harmful:
                    self._membership.set_aside(held.worker, answer.refusal, is_harmful=True)
                elif held.push.generation == held.worker.status.generation:
                    self._membership.refuse_push(held.worker, held.age, answer.refusal, now, is_faulty=True)
            case requests.RoundClosed():
                self._pushes.on_closed(answer)
                self.train_seconds = self.progress.elapsed
                if answer.changed:
                    self.lay_out_anew(keeps_round=False)
                if answer.publication:
                    self._publish(answer.publication)
                elif self.plan.closing == "batches":
                    self._go_on(may_replan=False)
            case requests.Publication():
                self._publish(answer)
            case requests.EditApplied(publication=None):
                self.bar(self._edits.on_answered(None), f"its edit of the weights was refused: {answer.refusal}")
            case requests.EditApplied(publication=requests.Publication() as publication):
                self._edits.on_answered(self.rounds.count_edit())
                self._downlink.publish(self.rounds.applied, publication, {}, self._bookmark())
                self._membership.catch_all_up(now)
            case requests.ViewCopy():
                self._downlink.take_copy(answer)
                self._membership.catch_all_up(now)
                self._downlink.release_copies()

    def note_probe(self, worker: WorkerState, seconds_down: float, seconds_up: float, now: float) -> None:
        link, everyone = worker.timing.link, self.workers.all
        if link.probe_bytes and worker in everyone:
            expected = max(len(everyone), 1 if self.lifecycle.has_started else self._settings.min_workers or 1)
            probing = sum(bool(other.timing.link.probe_bytes) for other in everyone)
            if size := link.note_probe(seconds_down, seconds_up, self._model.size, expected, probing, now):
                self.outbox.send(worker.peer, messages.Probe(), [filler(size)])
            self._membership.catch_up(worker, now)

    def note_unreadable(self, peer: int, lease: messages.Lease, reason: str) -> None:
        """The server could not load this lease's batch, so no other worker would fare better."""
        worker = self.workers.by_peer.get(peer)
        if (
            worker
            and worker.status.generation == lease.generation
            and (batch := self._leaser.release(worker, lease.number))
        ):
            self._judge_batch(batch, self.workers.present, f"cannot be read: {reason}")

    def stop(self, outcome: str | GradwireError = "stopped") -> None:
        """The run ends after a flush. An error is raised only then, so that it costs no trained weights."""
        if self.lifecycle.phase in (Phase.GATHERING, Phase.TRAINING):
            self._begin_flush()
            self._tell_of_idling()
        self.lifecycle.end_after_flush(outcome)
        if lockstep := self.rounds.lockstep:  # so that a resumed run takes the same steps as an unbroken one
            self.rounds.discard(lockstep)

    def lay_out_anew(self, keeps_round: bool) -> None:
        """Ends this coordinator's part of the run. A worker's moved weights include the open round's forward passes."""
        if keeps_round and (lockstep := self.rounds.lockstep) and lockstep.pushes:
            self.rounds.cut_short(lockstep)
        if self.lifecycle.phase is not Phase.ENDING:
            self.stop(NEW_LAYOUT)

    def pause(self, is_paused: bool) -> None:
        """Workers keep their leases and their remainders."""
        if is_paused != self.lifecycle.is_paused:
            self.lifecycle.pause(is_paused)
            self.outbox.add(events.Paused(is_paused))
            self._membership.catch_all_up(self._now)

    def expect_at_most(self, workers: float) -> None:
        """So many can still come."""
        self._most_workers = workers

    def reserve_time(self, saving_seconds: float) -> None:
        """--max-time includes the flush and the last files."""
        if limit := self._settings.max_time:
            self.progress.limit_time(limit - min(saving_seconds + self._flush_seconds, limit / 4))

    def end_within(self, seconds: float) -> None:
        """With a flush, if there is time for one."""
        if seconds < math.inf and seconds <= _DEADLINE_MARGIN_SECONDS + 1.5 * self._flush_seconds:
            self.stop()
        if seconds <= 0 and self.seconds_ending > _DEADLINE_MARGIN_SECONDS:
            self.skip_flush("the deadline left no time for the flush")

    def bar(self, worker: WorkerState, reason: str) -> None:
        self._membership.bar(worker, reason)

    def skip_flush(self, cause: str) -> None:
        self.stop()
        self.lifecycle.cut_flush_short()
        for worker in list(self.lifecycle.awaited):
            self._membership.restart(worker, cause, self._now)

    def advance(self, now: float) -> None:
        self._pass_time(now)
        if now - self._ticked_at >= TICK_SECONDS:
            self._tick()
        if self.lifecycle.phase is Phase.GATHERING and not self.waiting_for():
            self._train(self.replanner.propose(now, afresh=True) or self.plan)
        for worker in self._datasets.decide(now):
            self._membership.catch_up(worker, now)
        self._pushes.reopen_disowned()
        has_all = self.ledger.is_complete or self.ledger.done >= (self.progress.batches or math.inf)
        are_finished = self._loops.are_all_finished and not self._sites.may_return(self._settings.timeout, now)
        if has_all or self.progress.is_out_of_time or (self.lifecycle.has_started and are_finished):
            self.stop("completed")
        is_flushed = self.lifecycle.phase in (Phase.SWITCHING, Phase.ENDING) and self._is_flushed()
        if self._edits.advance(is_flushed):
            self._membership.catch_all_up(now)
        match self.lifecycle.phase:
            case Phase.TRAINING:
                for worker in self._leaser.fill(self.plan, self._pushes.round_end, now):
                    self.rounds.excuse(worker)
            case Phase.SWITCHING if is_flushed:
                self._train(self.replanner.proposed)
            case Phase.ENDING if is_flushed and self._edits.is_idle:
                self._end()
        self._pushes.close_due_rounds(now)

    def _end(self) -> None:
        self.replanner.scaling.tell(self.plan, self._measured, self._now)
        self._sites.tell_of_lost_steps()
        has_gaps = not self.lifecycle.goes_on and self._sites.tell_of_gaps({w.loop.index for w in self.workers.all})
        has_trained = self.ledger.done > 0 and (self._pushes.has_moved or self._identity.first_version > 0)
        self.lifecycle.end(is_whole=has_trained and not has_gaps)

    # Batches and pushes

    def _on_push(self, worker: WorkerState, push: messages.Push, body: memoryview) -> None:
        if push.incarnation != self._identity.incarnation or not self._pushes.is_new(worker, push):
            return
        worker.timing.note_activity(self._now)
        self._leaser.wake(worker)
        losses = loops.note_push(worker)
        levelling.note_push(worker, push, self._model.fragments)
        if push.edited and self.plan.closing == "push":
            self.stop(UsageError(EDITS_IN_ASYNC))
        age, allowed = self._pushes.age_of(push), self._settings.staleness
        if push.generation != worker.status.generation or not worker.status.is_ready:
            self.outbox.add(events.PushChecked(worker.name, False, age, "its leases had lapsed"))
        elif not push.is_final and age > pacing.allowed_staleness(worker, self.plan, self.workers, allowed):
            self._membership.refuse_push(worker, age, f"it is {age} rounds old", self._now, is_faulty=False)
        else:
            try:
                self._pushes.take(worker, push, body, losses, self._now)
            except PeerError as error:
                self._membership.refuse_push(worker, age, str(error), self._now, is_faulty=True)

    def _on_failed(self, worker: WorkerState, failure: messages.Failed) -> None:
        reason = printable(failure.reason, keep_lines=True)
        if batch := self._leaser.release(worker, failure.number):
            worker.timing.note_activity(self._now)
            cause = (reason, failure.is_not_finite, failure.parameter and printable(failure.parameter))
            self.outbox.add(events.BatchFailed(worker.name, batch.epoch, batch.index, *cause))
            is_first = not self._failures.has_failed(batch)
            self._judge_batch(
                batch,
                [worker],
                f"fails on every worker. On {worker.name}:\n{reason}",
                reason if failure.is_mistake else None,
            )
            verdict = f"batch after batch fails on it:\n{reason}"
            if is_first and self._membership.strike(worker, verdict, is_harmful=failure.is_not_finite):
                return
        if failure.is_not_finite:
            self.replanner.scaling.gain.back_off()
        if failure.spoiled:
            self._membership.restart(worker, "a batch failed on it", self._now)

    def _judge_batch(
        self, batch: BatchRef, failed_on: Iterable[WorkerState], fault: str, mistake: str | None = None
    ) -> None:
        self._leaser.wake_all()
        try:
            self._failures.judge(batch, failed_on, fault, mistake)
        except GradwireError as error:
            self.stop(error)

    def _publish(self, publication: requests.Publication) -> None:
        included = self._pushes.on_published(self._now)
        self._downlink.publish(self.rounds.applied, publication, included, self._bookmark())
        self._go_on(may_replan=self._pushes.round_end is None)

    def _bookmark(self) -> messages.Bookmark | None:
        """A job's run has none: a view lacks the state of the server's optimizer."""
        return None if self._identity.has_job else make_bookmark(self.state_dict(), len(self.workers.by_peer))

    # Plans and flushes

    def _go_on(self, may_replan: bool) -> None:
        """Under the same plan or a better one. Local steps end with a flush."""
        if self.lifecycle.phase is Phase.TRAINING:
            plan = self.replanner.propose(self._now) if may_replan else None
            if plan and self.plan.payload == "change" and plan.payload == "gradient":
                self._begin_flush()
            else:
                if plan:
                    self.replanner.adopt(plan, self._now)
                self._pushes.open_lockstep_round(self._now)
        self._keep_level()
        self._membership.catch_all_up(self._now)

    def _keep_level(self) -> None:
        is_training = self.lifecycle.has_started and not self.lifecycle.is_paused
        levelling.keep_level(self.workers, self.rounds, self.plan, self._settings.timeout, is_training, self._now)

    def _train(self, plan: Plan) -> None:
        """A new mode restarts the workers: a lease could overtake new orders, but none is given during a restart."""
        is_new_mode = plan.payload != self.plan.payload
        self.lifecycle.train()
        self.replanner.adopt(plan, self._now)
        self._pushes.open_lockstep_round(self._now)
        for worker in self.workers.all:
            if is_new_mode and worker.status.orders and not worker.status.is_stalled:
                self._membership.restart(worker, "the mode changed", self._now, worker.status.is_present)
        self._keep_level()
        self._membership.catch_all_up(self._now)

    def _begin_flush(self) -> None:
        owing = [worker for worker in self.workers.present if pacing.owes_flush(worker, self.plan)]
        self.lifecycle.begin_flush(owing, self._now)
        for worker in owing:
            worker.timing.note_activity(self._now)
            self.outbox.send(worker.peer, pacing.final_flush(worker))

    def _is_flushed(self) -> bool:
        for worker in list(self.lifecycle.awaited):
            if self._now - worker.timing.active_at > pacing.patience_in_flush(worker, self.workers):
                self._membership.stall(worker)
        return not self.lifecycle.awaited and self.rounds.hurry(self._now)

    # Time

    def _pass_time(self, now: float) -> None:
        gap, self._now = max(0.0, now - self._now) if self._now else 0.0, now
        self._gathering_since = self._gathering_since or now
        is_training = bool(self.workers.present) and not self.lifecycle.is_paused and gap <= _ASLEEP_SECONDS
        self.progress.pass_time(gap * self.lifecycle.has_started, is_training or self.lifecycle.phase is Phase.ENDING)
        for worker in self.workers.all if gap > _ASLEEP_SECONDS else ():  # the server's pause is not their silence
            worker.timing.note_activity(min(now, worker.timing.active_at + gap))

    def _tell_of_idling(self) -> None:
        progress = self.progress
        if progress.seconds and progress.idle > _NOTABLE_IDLE_SHARE * progress.seconds:
            text = (
                f"The run spent {format_duration(progress.idle)} of its {format_duration(progress.elapsed)} with no "
                "worker, paused or asleep, so the model has had less training than --max-time suggests."
            )
            self.outbox.add(events.Notice(Finding("idle", text)))

    def _tick(self) -> None:
        """All that looks at every worker, kept out of the path of each message."""
        now = self._ticked_at = self._now
        self.workers.refresh()
        for worker in self.workers.all if self.lifecycle.phase in (Phase.GATHERING, Phase.TRAINING) else ():
            is_excused = self.lifecycle.is_paused or self._loops.may_pause(worker)
            if is_excused or not pacing.owes_work(worker, self.plan, self._pushes.round_end):
                worker.timing.note_activity(now)
            is_overdue = now - worker.timing.active_at > pacing.patience(worker, self._settings.timeout)
            if is_overdue and len(self.workers.present) > 1:
                self._membership.stall(worker)
            if worker.status.is_ready and worker.timing.link.wants_probe(now):
                self._start_probe(worker)
        self._go_on(may_replan=self.plan.closing == "deadline")  # a long round must not delay a better plan
        if self.lifecycle.phase is Phase.TRAINING and not self.lifecycle.is_paused:
            self.replanner.scaling.tell(self.plan, self._measured, now)
            self._spares.review(now)

    def _start_probe(self, worker: WorkerState) -> None:
        if not is_all_set(self._settings):
            self.outbox.send(worker.peer, messages.Probe(), [filler(worker.timing.link.start_probe())])
