"""One admitted worker's connection: the bytes that the link counted and the figures that it reports, as events."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gradwire.core import events
from gradwire.core.model.layout import Entry
from gradwire.core.records import Figures, Snapshot, Transfer
from gradwire.core.text import printable
from gradwire.protocol.messages import Burst, Lane, Report, RunFigures
from gradwire.protocol.stream import Traffic
from gradwire.server.control.state.workers import WorkerState
from gradwire.server.stats.gradients import gradient_event

_FIGURES_SECONDS = 3.0


class Connection:
    def __init__(self, worker: WorkerState, traffic: Traffic) -> None:
        self.worker, self.traffic = worker, traffic
        self._counted: dict[str, int] = {}
        self._pushes_counted = self._pulled_before = 0
        self._told_at = -math.inf

    @property
    def new_pushes(self) -> int:
        """Since the last network event."""
        return self.worker.pushes.last_id - self._pushes_counted

    def time_link(self, down: Sequence[Burst] = ()) -> None:
        self.worker.timing.link.note_traffic(self.traffic.round_trip or 0.0, self.traffic.arrivals.take_bursts(), down)

    def pull_progress(self) -> Transfer | None:
        cursor = self.worker.cursor
        if cursor.pulling is None or not cursor.pull_bytes:
            self._pulled_before = self.traffic.sent[Lane.PULL]
            return None
        done = min(self.traffic.confirmed(Lane.PULL) - self._pulled_before, cursor.pull_bytes)
        return Transfer(f"{self.worker.name} pulls the model", max(0, done), cursor.pull_bytes)

    def events_of(self, report: Report, entries: Sequence[Entry]) -> Iterator[events.Event]:
        network = self.network_event(report.figures)
        network.memory = report.memory or msgspec.UNSET
        yield network
        if report.norms:
            yield gradient_event(self.worker.name, report, entries)
        if report.metrics:
            metrics = {printable(metric[:200]): list(pair) for metric, pair in report.metrics.items()}
            yield events.MetricsReport(self.worker.name, report.epoch, metrics)

    def run_figures(self, run: Snapshot, report_seconds: float, now: float) -> RunFigures | None:
        """What to tell the worker, if it is time to."""
        if now - self._told_at < _FIGURES_SECONDS:
            return None
        self._told_at, own = now, run.workers.get(self.worker.name) or Snapshot(run.job, 0)
        training = sum(worker.state == "training" for worker in run.workers.values())
        pairs = (own.loss, run.loss), (own.rates.samples, run.rates.samples), (own.rates.waiting, run.rates.waiting)
        return RunFigures(report_seconds, run.progress, training, *pairs)

    def network_event(self, figures: Figures) -> events.NetworkReport:
        link, sent, received = self.worker.timing.link, self.traffic.sent, self.traffic.received
        totals = {
            "model_bytes_up": received[Lane.MODEL],
            "model_bytes_down": sent[Lane.MODEL],
            "pull_bytes": sent[Lane.PULL],
            "data_bytes": sent[Lane.DATA],
            "control_bytes": sent[Lane.CONTROL] + received[Lane.CONTROL] + sent[Lane.PROBE] + received[Lane.PROBE],
        }
        amounts: dict[str, Any] = {name: total - self._counted.get(name, 0) for name, total in totals.items()}
        event = events.NetworkReport(worker=self.worker.name, **msgspec.structs.asdict(figures) | amounts)
        carrying = link.seconds_for(event.model_bytes_up, event.model_bytes_down + event.data_bytes)
        event.receive_rate, event.link_seconds = link.down.value or 0.0, self.new_pushes * link.round_trip + carrying
        self._counted, self._pushes_counted = totals, self.worker.pushes.last_id
        return event
