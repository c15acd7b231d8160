"""The dashboard: one snapshot, fitted to a terminal of a given size."""

from __future__ import annotations

import itertools

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from gradwire.core.records import Points, Snapshot, WorkerSnapshot, compression_ratios
from gradwire.core.text import format_bytes, format_duration, printable
from gradwire.monitor.figures import (
    assessments,
    describe_finding,
    faults,
    named,
    number,
    outlook,
    ratio,
    scaling,
    speed,
    transfer_line,
)

_BLOCKS = " ▁▂▃▄▅▆▇█"
_GOOD = ("improving", "falling", "compute")
_AXIS_WIDTH = 9
_MIN_CURVE_ROWS, _MAX_CURVE_ROWS = 3, 8
_STATE_ORDER = {"stalled": 0, "training": 1, "joining": 2, "left": 3}
_WIDE = 100
_MAX_TRANSFERS = 3


def dashboard(run: Snapshot, console: Console) -> Group:
    width = console.width
    head = _head(run, width)
    room = console.height - 1 - len(head)
    health = _health(run, console, max(2, room // 3 + 1))
    room -= len(health) + 1  # and the table's headings
    worker_rows = max(2, min(len(run.workers), room - _MIN_CURVE_ROWS))
    curve = _curve(run.history.get("loss", []), width, min(_MAX_CURVE_ROWS, room - worker_rows))
    return Group(*head, *curve, *_workers(run, worker_rows, width), *health)


def _line(*parts: str | tuple[str, str]) -> Text:
    line = Text(no_wrap=True, overflow="crop")
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        line.append(printable(text), style)
    return line


def _head(run: Snapshot, width: int) -> list[Text]:
    is_held_up = run.waiting_for and not any(worker.state == "training" for worker in run.workers.values())
    state = f"waiting for {run.waiting_for}" if is_held_up or (run.waiting_for and not run.plan) else run.plan
    left = "" if run.seconds_left is None else f"  {format_duration(run.seconds_left)} left"
    place = f" {run.progress:4.0%}  epoch {run.epochs:.2f}  round {run.rounds}  lr {number(run.lr)}{left}"
    length = max(10, width - max(60, len(place)))
    done = round(run.progress * length)
    rest = "─" * (length - done)
    up, down = map(ratio, compression_ratios(run.weights, run))
    agreeing = "" if run.views_agreeing is None else f"; {run.views_agreeing:.0%} of views agree"
    lines = {
        "training": named({"loss": run.loss, **run.metrics}) if run.loss is not None else "",
        "validation": "",
        "speed": speed(run) if run.rates.samples else "",
        "scaling": scaling(run),
        "speed-up": outlook(run),
        "compression": f"up {up}, down {down}; {run.pushes} pushes, {run.pushes_refused} refused{agreeing}",
    }
    if run.validation and run.best_validation:
        latest = named({"loss": run.validation.loss, **run.validation.metrics})
        lines["validation"] = f"{latest} (best loss {number(run.best_validation.loss)})"
    return [
        _line((run.job, "bold"), "  ", (run.status, "cyan"), "  ", state),
        _line(("━" * done, "green"), (rest, "dim"), place),
        *(_line(transfer_line(transfer)) for transfer in run.transfers[:_MAX_TRANSFERS]),
        *(_line((f"{label:<12}", "dim"), text) for label, text in lines.items() if text),
    ]


def _curve(points: Points, width: int, rows: int) -> list[Text]:
    columns, values = width - _AXIS_WIDTH - 1, [value for _, value in points]
    if len(values) < 2 or rows < 2 or columns < 2:
        return []
    cuts = [len(values) * column // columns for column in range(columns + 1)]
    spans = (values[start : max(stop, start + 1)] for start, stop in itertools.pairwise(cuts))
    means = [sum(span) / len(span) for span in spans]
    low, high = min(means), max(means)
    eighths = [1 + round((mean - low) / (high - low or 1) * (8 * rows - 1)) for mean in means]
    labels = {rows // 2: "loss", rows - 1: f"{high:.3g}", 0: f"{low:.3g}"}
    return [
        _line(
            (f"{labels.get(row, ''):>{_AXIS_WIDTH}} ", "dim"),
            ("".join(_BLOCKS[max(0, min(8, height - 8 * row))] for height in eighths), "cyan"),
        )
        for row in reversed(range(rows))
    ]


def _workers(run: Snapshot, rows: int, width: int) -> list[RenderableType]:
    """When they do not all fit, those in trouble and the slowest come first."""
    workers, hidden = list(run.workers.values()), list[WorkerSnapshot]()
    if len(workers) > rows:
        workers.sort(key=lambda worker: (_STATE_ORDER.get(worker.state, 0), -(worker.rates.pace or 0)))
        workers, hidden = workers[: rows - 1], workers[rows - 1 :]
    headings = ["state", "steps", "loss", "a batch", "waiting", "up", "down"]
    headings += ["samples/s", "norm", "memory"] if width >= _WIDE else []
    cells = [_worker_cells(run, worker)[: len(headings)] for worker in workers]
    used = sum(2 + max(map(len, column)) for column in zip(headings, *cells, strict=True))
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("worker", no_wrap=True, overflow="crop", max_width=max(6, width - used))
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True, overflow="crop")
    slow = run.bottleneck.worker if run.bottleneck else None
    for worker, row in zip(workers, cells, strict=True):
        style = (
            "dim" if worker.state == "left" else "yellow" if worker.state == "stalled" or worker.name == slow else ""
        )
        table.add_row(_line(worker.name), *map(_line, row), style=style)
    training = sum(worker.state == "training" for worker in hidden)
    more = [_line((f"and {len(hidden)} more, of which {training} are training", "dim"))] if hidden else []
    return [table, *more] if workers else []


def _worker_cells(run: Snapshot, worker: WorkerSnapshot) -> list[str]:
    seconds = worker.rates.pace
    timing = [format_duration(seconds), f"{worker.rates.waiting:.0%}"] if seconds else ["-", "-"]
    ratios = map(ratio, compression_ratios(run.weights, worker))
    rest = (worker.rates.samples, worker.gradient_norms.smoothed)
    memory = format_bytes(worker.memory.gpu_allocated_bytes or worker.memory.process_bytes)
    return [worker.state, str(worker.steps), number(worker.loss), *timing, *ratios, *map(number, rest), memory]


def _health(run: Snapshot, console: Console, rows: int) -> list[Text]:
    current = assessments(run)
    found = faults(run)
    sentences = [(describe_finding(finding), "yellow") for finding in found[:2]]
    sentences += [(finding.text, "green" if finding.kind in _GOOD else "") for finding in current]
    sentences += [(describe_finding(finding), "yellow") for finding in found[2:rows]]
    wrapped = (Text(printable(text), style).wrap(console, console.width) for text, style in sentences)
    return list(itertools.islice(itertools.chain.from_iterable(wrapped), rows))
