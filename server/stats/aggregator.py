"""The stats aggregator: events in, snapshots out. Its memory is bounded, however long the run."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Mapping
from typing import Any

import msgspec

from gradwire.core import events
from gradwire.core.discovery import modules_in
from gradwire.core.records import (
    EARLIER_WORKERS,
    MAX_METRICS,
    Criterion,
    Epoch,
    EventDict,
    Rates,
    Snapshot,
    Validation,
    Work,
    WorkerSnapshot,
    better,
    bounded,
    compression_ratios,
)
from gradwire.server.stats import checks
from gradwire.server.stats.curves import Curve, Parts, paired_improvement
from gradwire.server.stats.health import Evidence, Health
from gradwire.server.stats.verdict import verdict

CHECKS = [module.check for module in modules_in(checks)]
MAX_DEPARTED = 256
MAX_EPOCHS = 100
_MAX_CURVES = 64
_ASSESSMENT_SECONDS = 0.5
_SUMMED = tuple(name for name in Work.__struct_fields__ if name.endswith(("_seconds", "_bytes", "_up", "_down")))
_COUNTED = ("batches", "samples", "steps", "lost_steps", "tokens", "pushes", "pushes_refused", *_SUMMED)
_PHASES = ("forward", "backward", "optimizer", "encode", "decode", "waiting")


class _Recent(msgspec.Struct):
    """Sums in which older reports fade, from which a worker's rates come."""

    reported_at: float
    seconds: float = 0.0
    sums: dict[str, float] = {}
    batches: int = 0  # these three since the last report
    samples: int = 0
    tokens: float = 0.0


class _State(msgspec.Struct):
    run: Snapshot
    health: Health
    curves: dict[str, Curve] = {}
    shards: set[int] = set()
    epoch_sums: dict[int, dict[str, tuple[float, float]]] = {}
    epoch_validations: dict[int, dict[str, float]] = {}
    first_parts: Parts = []
    lowest: Validation | None = None  # by loss


class Stats:
    def __init__(self, job: str, window: int = 50, patience: int | None = None, best: str | None = None) -> None:
        """`patience` is --early-stop."""
        self._criterion, self._is_criterion_given = Criterion.parse(best), best is not None
        self._state = _State(Snapshot(job, 0), Health())
        self._window, self._shards = window, 1
        self._evidence = Evidence(self._state.run, self._state.health, window, {}, patience)
        self._recent: dict[str, _Recent] = {}
        self._epoch_means: dict[int, Epoch] = {}
        self._assessed_at = 0.0

    def record(self, event: events.Event, seconds: float) -> None:
        run, health = self._state.run, self._state.health
        match event:
            case events.BatchComputed():
                self._on_loss(event, seconds)
            case events.PushChecked():
                for work in (run, self._worker(event.worker)):
                    work.pushes += event.accepted
                    work.pushes_refused += not event.accepted
                    work.staleness = work.staleness.plus(event.staleness, self._window)
            case events.RoundApplied():
                run.rounds, run.samples, run.epochs = event.round, event.samples, event.epochs
                for name, (batches, samples) in event.by.items():
                    worker = self._worker(name)
                    worker.batches, worker.samples = worker.batches + batches, worker.samples + samples
                    run.batches += batches
                if event.lr is not None and math.isfinite(event.lr):
                    run.lr = event.lr
                    self._plot("lr", event.lr)
            case events.BatchesReopened():
                for work in (run, self._worker(event.worker)):
                    work.batches, work.samples = work.batches - event.batches, work.samples - event.samples
            case events.StepsLost():
                for work in (run, self._worker(event.worker)):
                    work.lost_steps += event.steps
            case events.Recovered():
                earlier = self._worker(EARLIER_WORKERS)  # whose they were is not known
                earlier.batches += event.batches - run.batches
                earlier.samples += event.samples - run.samples
                run.rounds, run.batches, run.samples = event.round, event.batches, event.samples
            case events.NetworkReport():
                self._on_network(event, seconds)
            case events.GradientReport():
                self._on_gradient(event)
            case events.MetricsReport():
                self._add_metrics(self._worker(event.worker), event.epoch, event.metrics, self._window / 10)
            case events.WorkerChanged():
                self._on_worker(event)
            case events.Resynced():
                self._worker(event.worker).view_agrees = False
            case events.Notice():
                health.note(event.finding, seconds)
            case events.ScalingChanged():
                run.scaling = event.scaling
            case events.PlanChanged():
                run.plan = event.plan
            case events.Validated() if not self._on_validation(event):
                return
        for check in CHECKS:
            for finding in check(event, self._evidence):
                health.note(finding, seconds)

    def set_model(self, weights: int, matrices: Mapping[str, int], shards: int) -> None:
        """`matrices` gives the size of each parameter with two or more dimensions."""
        self._state.run.weights, self._evidence.matrices, self._shards = weights, dict(matrices), shards

    def take_findings(self) -> list[EventDict]:
        news = self._state.health.take_news()
        return [{"event": "finding", **msgspec.structs.asdict(finding)} for finding in news]

    def stop_reason(self) -> str | None:
        return self._state.health.stop_reason(self._evidence.patience, self._state.run.validation is not None)

    def snapshot(self, **current: Any) -> Snapshot:
        """A copy that later events leave alone. `current` holds the fields that no event carries."""
        state, run = self._state, self._state.run
        self._average_workers()
        figures = {
            "workers": {name: copy.copy(worker) for name, worker in run.workers.items()},
            "history": {name: curve.copy() for name, curve in state.curves.items()},
            "by_epoch": [self._epoch(number) for number in sorted(state.epoch_sums)],
            "shards_covered": min(1.0, len(state.shards) / self._shards),
            "findings": state.health.findings,
            "verdict": verdict(run, state.lowest or run.best_validation, bool(state.first_parts)),
        }
        return msgspec.structs.replace(run, **figures, **current)

    def assess(self, seconds: float) -> None:
        """The judgements that look at the whole run."""
        run, self._assessed_at = self._state.run, seconds
        self._average_workers()
        self._evidence.losses = self._state.curves.get("loss", Curve()).points
        self.record(events.Assessed(), seconds)
        if not run.steps:
            return
        if run.rates.samples:
            self._plot("samples_per_second", run.rates.samples)
        for name, ratio in zip(("up", "down"), compression_ratios(run.weights, run), strict=True):
            if ratio:
                self._plot(f"compression/{name}", ratio)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = msgspec.to_builtins(self._state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = msgspec.convert(state, _State)
        self._evidence.run, self._evidence.health = self._state.run, self._state.health
        self._state.health.resume()
        for worker in self._state.run.workers.values():
            worker.state, worker.rates = "left", Rates()

    def _on_worker(self, event: events.WorkerChanged) -> None:
        name, worker = event.worker, self._worker(event.worker)
        worker.state, worker.view_agrees = event.state, event.state == "training"
        worker.person = event.person or worker.person
        if worker.state != "training":
            worker.rates = Rates()
            self._recent.pop(name, None)
        if worker.state == "left":
            self._state.health.watch.recent.pop(name, None)
            self._fold_departed()

    def _on_loss(self, event: events.BatchComputed, seconds: float) -> None:
        run, worker = self._state.run, self._worker(event.worker)
        weight, samples = event.weight, event.samples
        tokens = weight if run.tokens or weight not in (samples, 0) else 0
        if (recent := self._recent.get(worker.name)) is None:
            recent = self._recent[worker.name] = _Recent(seconds)
        recent.batches, recent.samples = recent.batches + 1, recent.samples + samples
        recent.tokens += tokens
        worker.shard = event.shard
        self._state.shards.add(event.shard)
        for work in (run, worker):
            work.steps, work.tokens = work.steps + 1, work.tokens + tokens
            if weight:
                work.losses = work.losses.plus(event.loss, self._window)
        if weight:
            worker.loss = worker.losses.smoothed
            self._plot("loss", event.loss)
            self._add_to_epoch(event.epoch, "loss", event.loss, weight)
            if event.metrics:
                metrics = {name: (value, weight) for name, value in event.metrics.items()}
                self._add_metrics(worker, event.epoch, metrics, self._window)

    def _add_metrics(self, worker: Work, epoch: int, metrics: Mapping[str, Any], window: float) -> None:
        run = self._state.run
        known = len(run.metrics)
        kept = {n: pair for n, pair in metrics.items() if n in run.metrics or (known := known + 1) <= MAX_METRICS}
        for name, (value, weight) in kept.items():
            self._add_to_epoch(epoch, name, value, weight)
            self._plot(f"train/{name}", value)
        for work in (run, worker):
            share = min(1.0, max(2 / (window + 1), 1 / max(1, work.steps)))
            work.metrics, work.best_metrics = dict(work.metrics), dict(work.best_metrics)  # snapshots hold the old
            for name, (value, _) in kept.items():
                before = work.metrics.get(name, bounded(value))
                smoothed = work.metrics[name] = before + share * (bounded(value) - before)
                best = work.best_metrics.get(name, smoothed) if work.steps > self._window else smoothed
                work.best_metrics[name] = better(name, best, smoothed)

    def _add_to_epoch(self, epoch: int, name: str, value: float, weight: float) -> None:
        state = self._state
        sums = state.epoch_sums.setdefault(epoch, {})
        total, weights = sums.get(name, (0.0, 0.0))
        sums[name] = (total + bounded(value) * weight, weights + weight)
        self._epoch_means.pop(epoch, None)
        if len(state.epoch_sums) > MAX_EPOCHS:
            oldest = min(state.epoch_sums)
            for by_epoch in (state.epoch_sums, state.epoch_validations, self._epoch_means):
                by_epoch.pop(oldest, None)

    def _epoch(self, number: int) -> Epoch:
        if number not in self._epoch_means:
            means = {name: total / weight for name, (total, weight) in self._state.epoch_sums[number].items() if weight}
            self._epoch_means[number] = Epoch(number, means, self._state.epoch_validations.get(number, {}))
        return self._epoch_means[number]

    def _on_network(self, event: events.NetworkReport, seconds: float) -> None:
        run, worker = self._state.run, self._worker(event.worker)
        for name in _SUMMED:
            if amount := getattr(event, name):
                setattr(worker, name, getattr(worker, name) + amount)
                setattr(run, name, getattr(run, name) + amount)
        worker.memory = event.memory or worker.memory
        recent = self._recent.get(worker.name)
        if recent and (event.compute_seconds or event.waiting_seconds):
            self._update_rates(worker, recent, event, seconds)
        if seconds - self._assessed_at >= _ASSESSMENT_SECONDS:
            self.assess(seconds)

    def _update_rates(self, worker: WorkerSnapshot, recent: _Recent, event: events.NetworkReport, now: float) -> None:
        codecs = event.encode_seconds + event.decode_seconds
        for_others = event.waiting_seconds - event.data_waiting_seconds
        amounts = {
            "batches": recent.batches,
            "samples": recent.samples,
            "tokens": recent.tokens,
            "bytes_up": event.model_bytes_up,
            "bytes_down": event.model_bytes_down + event.pull_bytes + event.data_bytes,
            "compute": event.compute_seconds,
            "codecs": codecs,
            "waiting": event.waiting_seconds,
            "data_waiting": event.data_waiting_seconds,
            "round_waiting": 0.0 if event.link_seconds is None else max(0.0, for_others - event.link_seconds),
        }
        # The worker's own times count where reports reach the server in a bunch.
        seconds = max(now - recent.reported_at, amounts["compute"] + codecs + amounts["waiting"])
        fading = math.exp(-max(amounts["batches"], 1) / self._window)
        recent.seconds = fading * recent.seconds + seconds
        recent.sums = {name: fading * recent.sums.get(name, 0.0) + amount for name, amount in amounts.items()}
        recent.reported_at, recent.batches, recent.samples, recent.tokens = now, 0, 0, 0.0
        worker.rates = Rates(**{name: bounded(total / recent.seconds) for name, total in recent.sums.items()})
        for phase in _PHASES if amounts["batches"] else ():
            self._plot(f"time/{phase}", getattr(event, f"{phase}_seconds") / amounts["batches"])

    def _on_gradient(self, event: events.GradientReport) -> None:
        run, worker = self._state.run, self._worker(event.worker)
        for norm in event.norms:
            run.gradient_norms = run.gradient_norms.plus(norm, self._window)
            worker.gradient_norms = worker.gradient_norms.plus(norm, self._window)
        if event.norms:
            self._plot("gradient_norm", statistics.fmean(event.norms))
        if event.overall:
            run.gradient = worker.gradient = event.overall
            run.gradients = event.parameters
            self._plot("parameter_norm", run.gradient.parameter_norm)

    def _on_validation(self, event: events.Validated) -> bool:
        """Whether it is news."""
        state, run = self._state, self._state.run
        if not _is_finite(event.loss):
            return False
        metrics = {name: value for name, value in event.metrics.items() if _is_finite(value)}
        earlier, latest = run.validation, Validation(event.round, event.samples, event.loss, metrics)
        run.validation = latest
        if run.first_validation is None:
            run.first_validation, state.first_parts = latest, event.parts
        if Criterion().prefers(latest, state.lowest or run.best_validation):
            state.lowest = latest
            run.improvement = paired_improvement(state.first_parts, event.parts) if earlier else None
        if run.best_validation is None or self._criterion.prefers(latest, run.best_validation):
            run.best_validation = latest
        bests = run.best_validation_metrics
        bests = bests | {name: better(name, bests.get(name, value), value) for name, value in metrics.items()}
        bests = run.best_validation.metrics if self._is_criterion_given else bests
        run.best_validation_metrics = dict(list(bests.items())[:MAX_METRICS])
        if (
            earlier and earlier.samples == latest.samples and not event.worker
        ):  # the same weights again, as after a resume
            return False
        figures = {"loss": latest.loss, **metrics}
        for name, value in figures.items():
            self._plot(f"validation/{name}", value, latest.samples)
        ended = math.floor(event.epochs + 1e-6) - 1
        if ended in state.epoch_sums:
            state.epoch_validations.setdefault(ended, figures)
            self._epoch_means.pop(ended, None)
        return True

    def _average_workers(self) -> None:
        run = self._state.run
        present = [worker for worker in run.workers.values() if worker.state == "training"]
        losses = [worker.loss for worker in present if worker.loss is not None]
        run.loss = statistics.fmean(losses) if losses else run.loss
        run.views_agreeing = statistics.fmean(worker.view_agrees for worker in present) if present else None
        totals = [sum(column) for column in zip(*(msgspec.structs.astuple(w.rates) for w in present), strict=True)]
        amounts = Rates.__struct_fields__.index("compute")  # amounts add up; shares of time are averaged
        run.rates = Rates(*totals[:amounts], *(total / len(present) for total in totals[amounts:]))

    def _plot(self, name: str, value: float, samples: int | None = None) -> None:
        curves = self._state.curves
        if name not in curves and (len(curves) < _MAX_CURVES or not name.startswith(("train/", "validation/"))):
            curves[name] = Curve()
        if name in curves:
            curves[name].add(self._state.run.samples if samples is None else samples, value)

    def _worker(self, name: str) -> WorkerSnapshot:
        workers = self._state.run.workers
        if name not in workers:
            workers[name] = WorkerSnapshot(name, "left")  # until an event says otherwise
        return workers[name]

    def _fold_departed(self) -> None:
        """The earliest of them share one entry, so that totals stay true."""
        workers = self._state.run.workers
        departed = [name for name, worker in workers.items() if worker.state == "left" and name != EARLIER_WORKERS]
        for name in departed[:-MAX_DEPARTED]:
            gone, earlier = workers.pop(name), self._worker(EARLIER_WORKERS)
            for figure in _COUNTED:
                setattr(earlier, figure, getattr(earlier, figure) + getattr(gone, figure))


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
