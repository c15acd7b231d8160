"""Measuring the run for the planner, deciding whether to follow its plan, and telling the user."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import deque

from msgspec import UNSET

from gradwire.algorithms.measurements import Measurements, ModelFacts, Route
from gradwire.algorithms.planning import costs, wording
from gradwire.algorithms.planning.planner import Proposal, Standing, make_plan
from gradwire.compression.registry import parse_codec
from gradwire.core.events import Notice, PlanChanged
from gradwire.core.plan import Plan, Scale
from gradwire.core.records import Finding
from gradwire.core.settings.declared import Settings
from gradwire.server.control.planning.scaling import RunScaling
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.data.ledger import Ledger
from gradwire.server.data.progress import Progress

_PLANNING_SECONDS, _SETTLED_PLANNING_SECONDS = 0.25, 1.0
_EAGER_SECONDS = 2.0  # after a change
_REPORTS_TO_BE_TIMED = 3  # of a worker's codecs; the first ones are slow
_LEAST_STAY_SECONDS, _LONGEST_STAY_SECONDS = 1.0, 30.0
_FIRST_QUIET_SECONDS = 10.0  # between two lines about the plan; it doubles with each
_LEAST_SCRIPT_STEPS = 128  # that a loop is taken to last
_FULL = 0.75  # of the cores; from there on, the server takes its time from the workers
_MOST_BY_QUEUEING = 6.0  # times, by which the rates of workers on one link are taken to seem different
_WARNING_SECONDS = 1.0  # for which a costly plan must last


class Replanner:
    def __init__(
        self,
        settings: Settings,
        model: ModelFacts,
        workers: Workers,
        ledger: Ledger,
        progress: Progress,
        may_cache: bool,
        cores: int,
        outbox: Outbox,
    ) -> None:
        self._settings, self._model, self._workers, self._ledger = settings, model, workers, ledger
        self._progress, self._may_cache, self._cores, self._outbox = progress, may_cache, cores, outbox
        self.scaling = RunScaling(settings, model, workers, outbox)
        self._server_slowness: deque[float] = deque(maxlen=15)
        self.measured = self._measure()
        self._proposal = make_plan(settings, self.measured)
        self.plan = self._proposal.plan
        self._planned_at = self._changed_at = self._told_at = -math.inf
        self._costly_since: float | None = None
        self._planned_for = self._changes = self._known = 0
        self._quiet_seconds = _FIRST_QUIET_SECONDS
        self._recorded = self._told = ""
        self._has_warned = False

    @property
    def proposed(self) -> Plan:
        return self._proposal.plan

    @property
    def scale(self) -> Scale | None:
        return self.scaling.scale(self.plan)

    def note_worker_codecs(self, worker: WorkerState, seconds: float, pushes: int) -> None:
        """Kept as a multiple of what the plan was expected to cost, so that it holds for other plans too."""
        if not seconds:  # a virtual clock stands still in them
            return
        model = self.measured.model
        rounds = pushes / (model.fragments if self.plan.payload == "change" else 1)
        worker.timing.codec_slowness.append(
            seconds / rounds / costs.worker_seconds(model, self.plan, self._planned_for)
        )

    def note_server_round(self, seconds: float, pushes: int) -> None:
        if not seconds:
            return
        model = self.measured.model
        whole = seconds * (model.fragments if self.plan.payload == "change" else 1)
        self._server_slowness.append(whole / costs.server_seconds(model, self.plan, pushes))

    def propose(self, now: float, afresh: bool = False) -> Plan | None:
        """Another plan, if it is time for one. The caller then calls `adopt`, at once or after a flush."""
        present, knowledge = len(self._workers.present), self._knowledge()
        is_news, self._planned_for = afresh or present != self._planned_for, present
        has_learnt, self._known = knowledge > self._known, max(knowledge, self._known)
        pause = _PLANNING_SECONDS if now - self._changed_at < _EAGER_SECONDS else _SETTLED_PLANNING_SECONDS
        if not (is_news or has_learnt) and now - self._planned_at < pause:
            return None
        self.measured, self._planned_at = self._measure(), now
        stay = min(_LONGEST_STAY_SECONDS, _LEAST_STAY_SECONDS * 1.5**self._changes)
        is_settling = not is_news and now - self._changed_at < stay
        standing: Standing = "guessed" if has_learnt else "settling" if is_settling else "settled"
        self._proposal = make_plan(self._settings, self.measured, None if afresh else self.plan, standing)
        if self._proposal.plan != self.plan or afresh:
            return self._proposal.plan
        self._announce(self._proposal, now)
        return None

    def adopt(self, plan: Plan, now: float) -> None:
        if str(plan) != str(self.plan):
            self._changed_at, self._changes = now, min(self._changes + 1, 10)
        self.plan = plan
        self._announce(self._proposal, now)

    def _knowledge(self) -> int:
        """1 once a step is timed, and 2 once the codecs are too."""
        timings = [worker.timing for worker in self._workers.present]
        has_steps = any(timing.is_timed for timing in timings)
        return has_steps + (has_steps and any(len(timing.codec_slowness) >= _REPORTS_TO_BE_TIMED for timing in timings))

    def _announce(self, proposal: Proposal, now: float) -> None:
        summary, is_sure = str(self.plan), proposal.is_measured
        is_worth_telling = is_sure and summary != self._told and now - self._told_at >= self._quiet_seconds
        if summary != self._recorded or is_worth_telling:
            text = wording.describe(self.plan, proposal.reason) if is_worth_telling else UNSET
            self._outbox.add(PlanChanged(summary, proposal.reason, text))
            self._recorded = summary
        if is_worth_telling:
            self._told, self._told_at, self._quiet_seconds = summary, now, 2 * self._quiet_seconds
        self._costly_since = (self._costly_since or now) if proposal.warning and is_sure else None
        if self._costly_since and now - self._costly_since >= _WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            self._outbox.add(Notice(Finding("quality", proposal.warning or "")))

    def _measure(self) -> Measurements:
        workers, ledger, progress = self._workers, self._ledger, self._progress
        served = (worker for worker in workers.all if not worker.status.is_stalled and not worker.status.is_spare)
        slowest, typical = _slowest_and_typical([route for worker in served if (route := _route(worker))])
        timed = [worker for worker in workers.present if worker.timing.is_timed]
        paces = [workers.pace_of(worker) for worker in timed]
        slowness = [
            statistics.median_low(worker.timing.codec_slowness) for worker in timed if worker.timing.codec_slowness
        ]
        count, share_done = max(1, len(workers.present)), progress.at(ledger.amount_done)
        batches = ledger.done / share_done if ledger.done and share_done else math.inf
        if progress.epochs and (batch := ledger.peek()) and batch.share and not ledger.done:
            batches = progress.epochs / batch.share
        elif ledger.exhausted:
            batches = min(batches, ledger.done + ledger.out + ledger.waiting)
        batches = min(batches, progress.batches or math.inf)
        if batches == math.inf and any(worker.loop.sets_own_pace for worker in workers.all):  # it may end at any time
            batches = max(2 * ledger.done, _LEAST_SCRIPT_STEPS * count)
        threads = [worker.threads_here for worker in workers.present if worker.threads_here]
        loads = (w.timing.busy_cores or w.threads_here for w in workers.present if w.threads_here)
        are_cores_full = bool(threads) and sum(threads) >= self._cores and sum(loads) >= _FULL * self._cores
        return Measurements(
            model=self._model,
            workers=count,
            effective_workers=workers.effective_count,
            step_seconds=min(paces, default=None),
            computing_seconds=min((worker.timing.computing or math.inf for worker in timed), default=None),
            is_scaled=self.scaling.is_on and not self.scaling.unscaled,
            swinging=self.scaling.gain.noise.swinging,
            is_fragile=self.scaling.gain.is_fragile,
            straggling=max(paces) - min(paces) if paces else 0.0,
            pushes_per_slowest_step=max(
                1.0, max(map(workers.pace_of, workers.present), default=0.0) * workers.batches_per_second
            ),
            worker_slowness=statistics.median_low(slowness or [1.0]),
            server_slowness=statistics.median_low(self._server_slowness or [1.0]),
            server_share=len(threads) / count / sum(threads) if are_cores_full else 0.0,
            run_steps=batches / workers.effective_count,
            cacheable_bytes=max((w.leases.cacheable_bytes for w in timed), default=math.inf) if self._may_cache else 0,
            own_codecs=tuple(parse_codec(worker.codec) for worker in workers.present if worker.codec),
            slowest=slowest,
            typical=typical,
        )


def _slowest_and_typical(routes: list[Route]) -> tuple[Route | None, Route | None]:
    """Small messages queue on a shared link. Only the last shows each worker's share, and the others seem faster."""
    if not routes:
        return None, None
    routes.sort(key=lambda route: -1 / route.up_rate - 1 / route.down_rate)
    middle, up, down = routes[len(routes) // 2], min(r.up_rate for r in routes), min(r.down_rate for r in routes)
    spread = min(_MOST_BY_QUEUEING, 1 + len(routes) / 2)
    typical = dataclasses.replace(
        middle,
        up_rate=up if middle.up_rate < spread * up else middle.up_rate,
        down_rate=down if middle.down_rate < spread * down else middle.down_rate,
    )
    return dataclasses.replace(routes[0], up_rate=up, down_rate=down), typical


def _route(worker: WorkerState) -> Route | None:
    link = worker.timing.link
    if link.up.value is None or link.down.value is None:
        return None
    return Route(link.up.value, link.down.value, link.round_trip, worker.timing.batch_bytes)
