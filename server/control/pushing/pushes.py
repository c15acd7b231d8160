"""From a push to its round, and from a closed round to the ledger. The arithmetic is asked of the global model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradwire.core import events
from gradwire.core.errors import PeerError
from gradwire.core.records import Finding
from gradwire.protocol.messages import Push
from gradwire.server.control.planning.replanning import Replanner
from gradwire.server.control.pushing.leavers import Leavers
from gradwire.server.control.pushing.rounds import HeldPush, Round, Rounds
from gradwire.server.control.state import pacing
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.phase import Lifecycle, Phase
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.control.work import loops
from gradwire.server.control.work.datasets import Datasets
from gradwire.server.control.work.failures import Failures
from gradwire.server.control.work.leasing import Leaser
from gradwire.server.control.work.redoing import Redoing
from gradwire.server.control.work.sites import Sites
from gradwire.server.data.ledger import BatchRef, Ledger
from gradwire.server.data.progress import Progress
from gradwire.server.model import requests
from gradwire.server.model.update_log import UpdateLog

_MAX_UNSETTLED = 256  # of one worker's pushes
_SLOW = 3.0  # times the fastest worker's step


@dataclass
class Pushes:
    _fragments: int
    _lifecycle: Lifecycle
    _workers: Workers
    _ledger: Ledger
    _progress: Progress
    _replanner: Replanner
    _leaser: Leaser
    _failures: Failures
    _rounds: Rounds
    _sites: Sites
    _datasets: Datasets
    _log: UpdateLog
    _outbox: Outbox
    _unpublished: dict[int, int] = field(default_factory=dict)  # peer -> its last push that the view lacks
    _published_at: float = 0.0
    _is_publishing: bool = False
    has_moved: bool = False  # the weights, by some push
    _rate_factor: float = 1.0  # of the last round
    _left: list[str] = field(default_factory=list)  # since the last push

    def __post_init__(self) -> None:
        self._redoing = Redoing(self._ledger, self._outbox)
        self._leavers = Leavers(self._workers, self._rounds)

    @property
    def round_end(self) -> int | None:
        """In lockstep, the open round holds the batches below this number. None between two rounds."""
        return opened.round_end if (opened := self._rounds.lockstep) else None

    @property
    def next_deadline(self) -> float:
        publication = self._published_at + self._workers.pace / 2 if self._may_publish else math.inf
        return min(publication, self._rounds.next_deadline)

    # Pushes

    def is_new(self, worker: WorkerState, push: Push) -> bool:
        is_new, worker.pushes.last_id = push.id > worker.pushes.last_id, max(push.id, worker.pushes.last_id)
        return is_new

    def age_of(self, push: Push) -> int:
        """In rounds of the whole model."""
        age = max(0, self._rounds.applied + len(self._rounds.closing) - push.base)
        return age if push.fragment is None else age // self._fragments

    def take(
        self, worker: WorkerState, push: Push, body: memoryview, losses: Sequence[requests.StepLoss], now: float
    ) -> None:
        """Put it into a round, or raise PeerError. Its payload is checked later, on the model's thread."""
        plan, counts = self._replanner.plan, worker.pushes
        if plan.closing == "batches" and self._lifecycle.phase is Phase.ENDING and not push.is_final:
            return
        batches = self._batches_of(worker, push)
        earlier = None if push.is_final or push.fragment is None else self._rounds.open.get((push.fragment, False))
        if earlier and not earlier.level and any(held.worker is worker for held in earlier.pushes):
            self._close(earlier)  # two overlapping pushes in one mean would each count for half
        opened = self._rounds.open.get((push.fragment, push.is_final)) or self._begin(worker, push)
        told = worker.leases.told
        pushed = [
            requests.PushedBatch(t.epoch, t.index, t.samples, t.indices, t.content, told.get(t.number)) for t in batches
        ]
        for number in push.batches:
            self._leaser.release(worker, number)
        samples = counts.unmerged_samples + push.own_samples + sum(batch.samples for batch in batches)
        counts.unmerged_samples = 0 if push.fragment in (None, self._fragments - 1) else samples
        counts.unsettled, counts.final = counts.unsettled + 1, counts.final + push.is_final
        counts.has_remainder |= pacing.leaves_remainder(worker, plan)
        # A huge result is believed when another worker got one for the same batch, or when there is no other.
        is_alone = len(self._workers.present) == 1
        is_believed = is_alone or any(self._failures.was_absurd_elsewhere(worker, batch) for batch in batches)
        period = max(pacing.period(plan, self._workers), pacing.transfer_seconds(worker, self._log.round_bytes))
        self._rounds.enter(opened, HeldPush(worker, push, batches, self.age_of(push)), now, period)
        left, self._left = self._left, []
        request = requests.AddPush(
            opened.id,
            opened.plan,
            push,
            body,
            max(1, samples),
            is_believed,
            sender=worker.name,
            workers=len(self._workers.present),
            version=self._rounds.applied,
            fragments=self._fragments,
            batches=pushed,
            left=left,
            losses=losses,
            is_slow=self._workers.pace_of(worker) > _SLOW * self._workers.pace,
            has_remainder=counts.has_remainder,
            is_on_shared_data=worker.loop.is_on_shared_data,
            is_sampled=plan.closing != "push" and not is_alone and not push.is_final and not push.fragment,
        )
        self._outbox.add(request)
        if plan.closing == "push":
            self._close(opened)

    def on_checked(self, answer: requests.PushAdded) -> HeldPush:
        held = self._rounds.checked(is_refused=answer.refusal is not None)
        if answer.refusal is None:
            return held
        worker, push = held.worker, held.push
        worker.pushes.unsettled -= 1
        for batch in held.batches:
            if answer.is_absurd:
                self._failures.note_absurd(worker, batch)
            self._ledger.give_back(batch)
        self._leaser.wake_all()
        is_last = push.generation == worker.pushes.flushed_generation and (push.is_final or push.fragment is not None)
        if is_last and not answer.is_harmful:
            self._lose_remainder(worker, f"its last push was refused: {answer.refusal}")
        return held

    def note_flushed(self, worker: WorkerState) -> None:
        worker.pushes.flushed_generation, worker.pushes.has_remainder = worker.status.generation, False

    def end_generation(self, worker: WorkerState, cause: str) -> None:
        if worker.pushes.has_remainder:
            self._lose_remainder(worker, cause)
        worker.pushes.has_remainder, worker.pushes.final = False, 0
        self._rounds.excuse(worker)
        self._lifecycle.stop_awaiting(worker)

    def disown(self, worker: WorkerState) -> None:
        """Others are to do its batches again, unless the run has already ended on them."""
        worker.pushes.has_remainder, worker.pushes.is_disowned = False, True  # the remainder is no loss
        if not self._ledger.is_complete:
            self._redoing.disown(worker)

    def forget(self, worker: WorkerState) -> None:
        self._redoing.forget(worker)
        self._left += [worker.name] if worker.pushes.last_id else []

    def reopen_disowned(self) -> None:
        if self._rounds.lockstep is None and self._redoing.reopen():
            self._leaser.wake_all()

    def _lose_remainder(self, worker: WorkerState, cause: str) -> None:
        text = (
            f"The remainder of {worker.name} is lost, because {cause}: the model lacks the small changes that the "
            "codec had not sent yet, and may score lower until it has trained on."
        )
        self._outbox.add(events.Notice(Finding("remainder", text, worker.name)))
        self._lifecycle.note_lost_remainder(worker)

    def _batches_of(self, worker: WorkerState, push: Push) -> list[BatchRef]:
        plan, lockstep, counts = self._replanner.plan, self._rounds.lockstep, worker.pushes
        is_gradient = plan.payload == "gradient"
        if is_gradient != (push.fragment is None) or (push.fragment or 0) >= self._fragments:
            raise PeerError("it is not of the kind that the plan asks for")
        if push.edited and not is_gradient:
            raise PeerError("it is not of the kind that this worker sends")
        if counts.unsettled >= _MAX_UNSETTLED or (push.is_final and counts.final >= self._fragments):
            raise PeerError("it is one of too many")
        held = {n: worker.leases.to_push.get(n) or worker.leases.to_compute.get(n) for n in push.batches}
        batches = [batch for batch in held.values() if batch is not None]
        if len(batches) != len(push.batches) or (is_gradient and bool(batches) == push.is_final):
            raise PeerError("it covers batches that the worker does not hold")
        in_lockstep = plan.closing == "batches" and not push.is_final
        if in_lockstep and (lockstep is None or max(push.batches) >= (lockstep.round_end or 0)):
            raise PeerError("it covers batches of another round")
        if push.base > self._rounds.applied or (in_lockstep and lockstep and push.base < lockstep.base):
            raise PeerError("it was computed on another version")
        if push.samples and len(push.samples) != len(batches):
            raise PeerError("it counts the samples of other batches than it covers")
        filled = zip(batches, push.samples, strict=False)
        return [dataclasses.replace(batch, samples=samples) for batch, samples in filled] or batches

    # Rounds

    def open_lockstep_round(self, now: float) -> None:
        plan = self._replanner.plan
        self.reopen_disowned()
        if plan.closing == "batches" and self._rounds.lockstep is None and not self._rounds.closing:
            self._rounds.begin_lockstep(plan, self._log.version, self._ledger.end_of_next(plan.round_batches))
            for worker in self._workers.all:
                worker.timing.note_activity(now)

    def close_due_rounds(self, now: float) -> None:
        for opened in list(self._rounds.open.values()):
            if opened.is_due(self._ledger, now):
                self._close(opened)
        if self._may_publish and self._is_time_to_publish(now):
            self._is_publishing = True
            self._outbox.add(requests.Publish(self._replanner.plan.down))

    def on_closed(self, answer: requests.RoundClosed) -> None:
        closed, ledger = self._rounds.closed(), self._ledger
        if not closed.pushes:
            return  # all were refused or skipped
        applied: dict[str, list[int]] = {}
        for held in closed.pushes:
            held.worker.pushes.unsettled -= 1
            self._unpublished[held.worker.peer] = held.push.id
            counts = applied.setdefault(held.worker.name, [0, 0])
            self.has_moved |= held.push.weight > 0
            self._sites.note_merged(held.worker, held.push.own_batches)
            self._datasets.note_merged(held.worker, held.push.own_position)
            if held.push.own_batches and not held.worker.pushes.is_disowned:
                ledger.count_unleased(held.push.own_batches, held.push.own_samples)
                counts[:] = counts[0] + held.push.own_batches, counts[1] + held.push.own_samples
                if held.worker.peer in self._workers.by_peer:
                    self._redoing.note_own(held.worker, held.push.own_batches, held.push.own_samples)
            for batch in held.batches:
                if held.worker.pushes.is_disowned:
                    ledger.give_back(batch)
                    self._leaser.wake_all()
                    continue
                ledger.complete(batch)
                is_cheap = batch.content is None or len(self._workers.present) >= requests.MAJORITY
                if is_cheap and held.worker.peer in self._workers.by_peer:
                    self._redoing.note_done(held.worker, batch)
                self._failures.forget(batch)
                counts[:] = counts[0] + 1, counts[1] + batch.samples
        if answer.noise:
            self._replanner.scaling.gain.note_noise(answer.noise)
        if not closed.is_final:
            self._replanner.note_server_round(answer.seconds, len(closed.pushes))
        place = (self._rounds.applied, ledger.samples, ledger.epochs_done)
        self._outbox.add(events.RoundApplied(*place, answer.rate, applied))

    def on_published(self, now: float) -> dict[int, int]:
        """Each peer's last push that the update includes."""
        included, self._unpublished, self._published_at, self._is_publishing = self._unpublished, {}, now, False
        return included

    def _begin(self, sender: WorkerState, push: Push) -> Round:
        plan, workers = self._replanner.plan, self._workers
        kept_level = {worker for worker in workers.present if worker.level.push_at is not None}
        level, expected = set[WorkerState](), set[WorkerState]()
        if sender in kept_level and not self._lifecycle.is_paused and self._lifecycle.phase is Phase.TRAINING:
            level = {worker for worker in kept_level if worker.level.is_owing or push.is_final}
        if push.is_final:
            expected = set(self._lifecycle.awaited)
        elif plan.closing == "deadline":
            others = (worker for worker in workers.present if worker not in kept_level and not worker.pushes.final)
            in_step = (worker for worker in others if pacing.keeps_step(worker, plan, workers, self._log.round_bytes))
            expected = set(filter(self._is_busy, in_step))
        return self._rounds.begin(plan, push, expected, level)

    def _is_busy(self, worker: WorkerState) -> bool:
        if worker.loop.is_away or not loops.is_in_pass(worker, self._ledger):
            return worker.status.is_ready and not worker.loop.is_away
        upcoming = None if self._lifecycle.awaited else self._ledger.peek()
        gets_more = worker.status.is_ready and upcoming is not None and loops.may_lease(worker, upcoming)
        return bool(worker.leases.numbers) or gets_more

    def _close(self, closed: Round) -> None:
        plan, phase = self._replanner.plan, self._lifecycle.phase
        if closed.is_final:  # in lockstep, a worker's gradients count for its share of a round
            factor = self._rate_factor * len(closed.pushes) / max(len(closed.pushes), plan.round_batches)
        else:
            shares = [batch.share for held in closed.pushes for batch in held.batches]
            size = (sum(shares), len(shares))
            factor = self._rate_factor = self._progress.rate_factor(self._ledger.amount_done, size, self._workers.pace)
        loops.note_missed_round(closed.expected)
        skips_publishing = plan.closing == "push" or (phase is Phase.ENDING and closed.is_final)
        codec = (self._replanner.proposed if phase is Phase.SWITCHING else plan).down
        step = (factor, None if skips_publishing else codec, self._ledger.done, self._replanner.scale)
        leaving = self._leavers.weigh(closed, is_training=phase is Phase.TRAINING)
        self._rounds.close(closed, requests.CloseRound(closed.id, closed.plan, *step, leaving))

    @property
    def _may_publish(self) -> bool:
        return self._replanner.plan.closing == "push" and bool(self._unpublished) and not self._is_publishing

    def _is_time_to_publish(self, now: float) -> bool:
        """On a timer, or the traffic of `async` would grow with the square of the worker count."""
        all_pushed = len(self._unpublished) >= len(self._workers.present)
        going_stale = 2 * (self._rounds.applied - self._log.version) > self._replanner.plan.staleness
        return all_pushed or going_stale or now - self._published_at >= self._workers.pace / 2
