"""The stats aggregator: events in, snapshots out."""

from __future__ import annotations

import copy
import math
from typing import Any

import msgspec

from gradwire.core.records import Event, Snapshot, Validation, WorkerSnapshot

_SMOOTHING = 0.05
_SUMMED = tuple(
    name for name in WorkerSnapshot.__struct_fields__ if name.endswith(("_seconds", "_bytes", "_up", "_down"))
)


class Stats:
    def __init__(self, job: str, weights: int) -> None:
        self._run = Snapshot(job, weights)
        self._losses_seen: dict[str, int] = {}

    def record(self, event: Event) -> None:
        run = self._run
        match event["event"]:
            case "worker":
                self._worker(event).state = event["state"]
            case "loss" if event["weight"]:
                worker = self._worker(event)
                seen = self._losses_seen[worker.name] = self._losses_seen.get(worker.name, 0) + 1
                previous = event["loss"] if worker.loss is None else worker.loss
                worker.loss = previous + max(_SMOOTHING, 1 / seen) * (event["loss"] - previous)
            case "push":
                worker = self._worker(event)
                worker.pushes += event["accepted"]
                worker.pushes_refused += not event["accepted"]
            case "network":
                worker = self._worker(event)
                for name in _SUMMED:
                    setattr(worker, name, getattr(worker, name) + event.get(name, 0))
            case "round":
                run.rounds, run.samples, run.epochs = event["round"], event["samples"], event["epochs"]
                for name, (batches, samples) in event["by"].items():
                    run.workers[name].batches += batches
                    run.workers[name].samples += samples
            case "plan":
                run.plan = event["plan"]
            case "validation" if math.isfinite(event["loss"]):
                metrics = {name: value for name, value in event["metrics"].items() if math.isfinite(value)}
                run.validation = Validation(event["round"], event["samples"], event["loss"], metrics)
                run.first_validation = run.first_validation or run.validation
                if run.best_validation is None or run.validation.loss < run.best_validation.loss:
                    run.best_validation = run.validation

    def snapshot(self, **current: Any) -> Snapshot:
        """A copy that later events leave alone. `current` holds the fields that no event carries."""
        workers = {name: copy.copy(worker) for name, worker in self._run.workers.items()}
        losses = [worker.loss for worker in workers.values() if worker.state != "left" and worker.loss is not None]
        self._run.loss = sum(losses) / len(losses) if losses else self._run.loss
        return msgspec.structs.replace(self._run, workers=workers, **current)

    def state_dict(self) -> dict[str, Any]:
        return {"run": msgspec.to_builtins(self._run), "losses_seen": dict(self._losses_seen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run, self._losses_seen = msgspec.convert(state["run"], Snapshot), state["losses_seen"]
        for worker in self._run.workers.values():
            worker.state = "left"

    def _worker(self, event: Event) -> WorkerSnapshot:
        name = event["worker"]
        if name not in self._run.workers:
            self._run.workers[name] = WorkerSnapshot(name)
        return self._run.workers[name]
