"""A snapshot as lines and tables."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from gradwire.core.records import Snapshot, Validation, WorkerSnapshot, compression_ratio
from gradwire.core.text import format_bytes, format_duration, printable
from gradwire.monitor.figures import (
    assessments,
    describe_finding,
    faults,
    number,
    outlook,
    overview,
    scaling,
    shares,
    tables,
)


def progress_line(run: Snapshot) -> str:
    if run.status in ("starting", "paused") or not any(worker.state == "training" for worker in run.workers.values()):
        return f"waiting for {run.waiting_for}" if run.waiting_for else "starting"
    loss = "" if run.loss is None else f"  loss {run.loss:.4f}"
    left = "" if run.seconds_left is None else f"  {format_duration(run.seconds_left)} left"
    faster = f"  {run.scaling.speed_up:g}x one machine" if run.scaling and run.scaling.speed_up else ""
    place = f"{run.progress:4.0%}  epoch {run.epochs:.2f}  round {run.rounds}  {run.samples} samples"
    return f"{place}{loss}  {number(run.rates.samples)} samples/s{left}{faster}"


def status_report(run: Snapshot) -> list[Table | str]:
    waiting = f", waiting for {run.waiting_for}" if run.waiting_for else ""
    parts: list[Table | str] = [f"{run.job}: {run.status}{waiting}"]
    parts += [f"{subject}: {line}" for subject, line in overview(run).items()]
    if rows := tables(run).get("Workers"):
        shown = [[cell for cell, heading in zip(row, rows[0], strict=True) if heading != "metrics"] for row in rows]
        parts += [_table([heading.removeprefix("gradient ") for heading in shown[0][1:]], shown[1:]), _time_table(run)]
    return [*parts, *_health(run)]


def closing_report(run: Snapshot) -> list[Table | str]:
    lines = [f"Run {run.status}: {run.samples} samples in {run.rounds} rounds, {format_duration(run.train_seconds)}."]
    if run.first_validation and run.validation:
        lines.append(f"Validation: {_scores(run.validation)} (at the start: {_scores(run.first_validation)}).")
    if ratio := compression_ratio(run):
        sent = run.model_bytes_up + run.model_bytes_down
        change = f"{ratio:.1f}x fewer" if ratio >= 1 else f"{1 / ratio:.2f}x more"
        lines.append(
            f"Model traffic: {format_bytes(sent)}, {change} bytes than fp32 both ways at every step "
            f"({format_bytes(sent * ratio)}), pulls aside."
        )
    lines += [f"{label}: {text}." for label, text in (("Scaling", scaling(run)), ("Speed-up", outlook(run))) if text]
    if any(worker.person for worker in run.workers.values()):
        lines.append(f"Shares of the work: {shares(run)}.")
    if run.stop_reason:
        lines.append(f"Stopped early, because {run.stop_reason}.")
    lines += _health(run)
    return [_traffic_table(run), _time_table(run), *lines] if run.workers else [*lines]


def _health(run: Snapshot) -> list[str]:
    return [*(finding.text for finding in assessments(run)), *map(describe_finding, faults(run))]


def _scores(validation: Validation) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in {"loss": validation.loss, **validation.metrics}.items())


def _table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    """Each row begins with a worker's name."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1))
    table.add_column("worker", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _traffic_table(run: Snapshot) -> Table:
    def row(worker: WorkerSnapshot) -> list[str]:
        sizes = (worker.model_bytes_up, worker.model_bytes_down, worker.pull_bytes, worker.data_bytes)
        loss = "-" if worker.loss is None else f"{worker.loss:.4f}"
        return [worker.name, str(worker.batches), loss, *map(format_bytes, sizes)]

    return _table(["batches", "loss", "model up", "model down", "pulls", "data"], map(row, run.workers.values()))


def _time_table(run: Snapshot) -> Table:
    def row(worker: WorkerSnapshot) -> list[str]:
        codecs = worker.encode_seconds + worker.decode_seconds
        times = (worker.compute_seconds, codecs, worker.network_seconds, worker.waiting_seconds)
        sizes = (worker.raw_bytes, worker.compressed_bytes)
        return [worker.name, *map(format_duration, times), *map(format_bytes, sizes)]

    return _table(
        ["compute", "codecs", "network", "waiting", "pushed as fp32", "as sent"], map(row, run.workers.values())
    )
