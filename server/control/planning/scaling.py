"""The scale of the run's optimizer steps, and telling the user what it is and what it gains."""

from __future__ import annotations

import math

from gradwire.algorithms.measurements import Measurements, ModelFacts
from gradwire.algorithms.planning import wording
from gradwire.algorithms.planning.forecast import forecast, limit_of, with_workers
from gradwire.algorithms.planning.planner import is_all_set, is_scaled
from gradwire.algorithms.registry import ALGORITHMS
from gradwire.algorithms.scaling.gain import Gain
from gradwire.core.events import Notice, ScalingChanged
from gradwire.core.plan import Plan, Scale
from gradwire.core.records import Finding, Scaling
from gradwire.core.settings.declared import Settings
from gradwire.protocol.messages import Computed
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.model.requests import MAJORITY

_OUTLOOK_SECONDS = 5.0  # between two; each takes several plans
_WORTHWHILE = 0.2  # of a whole machine, that another worker must add


class RunScaling:
    def __init__(self, settings: Settings, model: ModelFacts, workers: Workers, outbox: Outbox) -> None:
        self.gain, self.is_on = Gain(), is_scaled(settings)
        self._settings, self._model, self._workers, self._outbox = settings, model, workers, outbox
        self._highest = 1.0
        self._told: Scaling | None = None
        self._outlook: tuple[float | None, bool | None, str] = (None, None, "")
        self._looked_at, self._looked_for = -math.inf, ("", 0)
        self._named: set[str] = set()

    @property
    def unscaled(self) -> str:
        """The optimizers that are left alone."""
        own = (worker.loop.unscaled for worker in self._workers.present)
        return next(filter(None, (self._model.unscaled, *own)), "")

    def scale(self, plan: Plan) -> Scale | None:
        """None leaves the optimizer exactly as it is."""
        if not self.is_on or (count := self._count(plan)) <= 1:
            return None
        scale = ALGORITHMS[plan.mode].scale(
            plan, min(self.gain.value, count), self.gain.averaged, self._model.is_adaptive
        )
        return Scale(round(scale.gain, 2), round(scale.span, 2), round(scale.averaged, 2))

    def note_batch(self, worker: WorkerState, batch: Computed, plan: Plan) -> None:
        self.gain.note_workers(self._count(plan))
        is_judged = bool(batch.own_samples) and len(self._workers.present) >= MAJORITY
        self.gain.note_batch(worker.name, batch.loss if batch.weight else None, is_wary=is_judged)

    def tell(self, plan: Plan, measured: Measurements, now: float) -> None:
        scale, situation = self.scale(plan), (str(plan), measured.workers)
        is_due = situation != self._looked_for or now - self._looked_at >= _OUTLOOK_SECONDS
        if is_due and measured.step_seconds and self._workers.present:
            self._looked_at, self._looked_for, self._outlook = now, situation, self._look_out(plan, measured)
        if scale and (name := self.unscaled) and name not in self._named:
            self._named.add(name)
            self._outbox.add(Notice(Finding("unscaled", wording.left_alone(name))))
        gain = min(self.gain.value, self._count(plan)) if scale else 1.0
        self._highest, scale = max(self._highest, gain), scale or Scale()
        figures = (self.is_on, gain, self._highest, scale.gain, scale.span, self.gain.limit, self.gain.alarms)
        if (scaling := Scaling(*figures, self.unscaled, *self._outlook)) != self._told:
            self._told = scaling
            self._outbox.add(ScalingChanged(scaling))

    def _count(self, plan: Plan) -> float:
        return plan.round_batches if plan.closing == "batches" else round(self._workers.stepping_count, 2)

    def _look_out(self, plan: Plan, measured: Measurements) -> tuple[float | None, bool | None, str]:
        if measured.typical is None or is_all_set(self._settings):  # no probe has measured the link
            return None, None, ""
        settings, more = self._settings, with_workers(measured, measured.workers + 1)
        if not any(worker.loop.is_on_shared_data for worker in self._workers.present):
            return round(forecast(settings, measured, plan).speed_up, 1), False, wording.UNDIVIDED
        would_help = forecast(settings, more).speed_up >= forecast(settings, measured).speed_up + _WORTHWHILE
        limit = limit_of(settings, measured if would_help else more)
        return round(forecast(settings, measured, plan).speed_up, 1), would_help, wording.LIMITS[limit]
