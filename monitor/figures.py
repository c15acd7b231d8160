"""A snapshot as labelled text and as plain numbers, for every view to share."""

from __future__ import annotations

import msgspec

from gradwire.core.records import (
    Finding,
    Memory,
    Series,
    Snapshot,
    Transfer,
    WorkerSnapshot,
    compression_ratios,
    shares_of_work,
)
from gradwire.core.text import format_bytes, format_duration, format_rate

Rows = list[list[str]]  # the first holds the headings
PHASES = ("forward", "backward", "optimizer", "encode", "decode", "network", "waiting")
_BAR_WIDTH = 20


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}x" if value >= 10 else f"{value:.1f}x"


def named(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in figures.items())


def transfer_line(transfer: Transfer) -> str:
    share = min(1.0, transfer.done / max(1, transfer.total))
    bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
    return f"{transfer.what} [{bar}] {share:.0%} of {format_bytes(transfer.total)}"


def faults(run: Snapshot) -> list[Finding]:
    """The findings that no present assessment repeats."""
    return [finding for finding in run.findings if all(finding.kind != now.kind for now in assessments(run))]


def describe_finding(finding: Finding) -> str:
    times = "once, at" if finding.count == 1 else f"{finding.count} times, last at"
    return f"{finding.text} ({times} {format_duration(finding.seconds)})"


def assessments(run: Snapshot) -> list[Finding]:
    return [finding for finding in (run.verdict, run.trend, run.bottleneck) if finding]


def overview(run: Snapshot) -> dict[str, str]:
    """Every figure of the whole run, a line for each subject."""
    up, down = map(ratio, compression_ratios(run.weights, run))
    left = "" if run.seconds_left is None else f", {format_duration(run.seconds_left)} left"
    tokens = f", {number(run.tokens)} tokens" if run.tokens else ""
    agreeing = "" if run.views_agreeing is None else f"; {run.views_agreeing:.0%} of views agree"
    lines = {
        "Progress": f"{run.progress:.0%} in {format_duration(run.train_seconds)}{left}: {run.epochs:.2f} epochs, "
        f"{run.rounds} rounds, {run.steps} steps, {run.samples} samples{tokens}, {run.shards_covered:.0%} of shards",
        "Plan": f"{run.plan}; learning rate {number(run.lr)}" if run.plan else "",
        "Scaling": scaling(run),
        "Speed-up": outlook(run),
        "Loss": f"{number(run.loss)} across workers; {_series(run.losses)}" if run.losses.count else "",
        "Training": f"{named(run.metrics)} (best: {named(run.best_metrics)})" if run.metrics else "",
        "Validation": _validation(run),
        "Speed": speed(run),
        "Shares of the work": shares(run),
        "Time": ", ".join(f"{phase} {format_duration(getattr(run, f'{phase}_seconds'))}" for phase in PHASES),
        "Network": f"up {format_bytes(run.model_bytes_up)} ({up}), down {format_bytes(run.model_bytes_down)} ({down}), "
        f"pulls {format_bytes(run.pull_bytes)}, data {format_bytes(run.data_bytes)}",
        "Pushes": f"{run.pushes} accepted, {run.pushes_refused} refused; staleness {run.staleness.smoothed:.1f}, "
        f"at most {run.staleness.highest:.0f}{agreeing}",
        "Gradient norm": _series(run.gradient_norms) if run.gradient_norms.count else "",
        "Gradient": named(msgspec.structs.asdict(run.gradient)).replace("_", " ") if run.gradient else "",
        "Server memory": _memory(run.memory) if run.memory.process_bytes else "",
    }
    return {subject: line for subject, line in lines.items() if line}


def scaling(run: Snapshot) -> str:
    if (now := run.scaling) is None or now.highest_gain == 1:
        return "" if now is None or now.is_on else "none"
    if now.gain == 1 and now.limit == "workers":
        return f"a step stood for up to {now.highest_gain:.2g} of one machine's; none while one worker trains"
    if now.unscaled:
        return f"{now.unscaled} is left alone"
    limit = {"noise": ": the batch is past its useful size", "instability": ": the loss rose"}.get(now.limit, "")
    applied = f"steps {now.step_gain:.2g}x, momentum^{now.momentum_power:.2g}"
    return f"a step stands for {now.gain:.2g} of one machine's ({applied}){limit}"


def outlook(run: Snapshot) -> str:
    if (now := run.scaling) is None or now.speed_up is None:
        return ""
    another = "would help" if now.would_another_help else f"would not help, because of {now.speed_limit}"
    return f"about {now.speed_up:g}x expected; another worker {another}"


def shares(run: Snapshot) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares_of_work(run).items())


def speed(run: Snapshot) -> str:
    rates = run.rates
    tokens = f", {number(rates.tokens)} tokens/s" if run.tokens else ""
    link = f"up {format_rate(rates.bytes_up)}, down {format_rate(rates.bytes_down)}"
    return f"{number(rates.samples)} samples/s{tokens}; {link}"


def tables(run: Snapshot) -> dict[str, Rows]:
    """Those with no rows are left out."""
    workers = run.workers.values()
    gradient_headings = ["parameter", "norm", "mean", "deviation", "minimum", "maximum", "parameter norm"]
    made = {
        "Workers": [
            ["worker", "state", "shard", "steps", "samples/s", "loss", "metrics", "gradient norm", "memory"],
            *map(_learning_row, workers),
        ],
        "Time and network": [
            ["worker", *PHASES, "model up", "model down", "data", "pushes", "refused", "staleness"],
            *(_cost_row(run.weights, worker) for worker in workers),
        ],
        "Epochs": [
            ["epoch", "training", "validation"],
            *([str(epoch.epoch + 1), named(epoch.training), named(epoch.validation)] for epoch in run.by_epoch),
        ],
        "Gradients by parameter": [
            gradient_headings,
            *([name, *map(number, msgspec.structs.astuple(row))] for name, row in run.gradients.items()),
        ],
    }
    return {title: rows for title, rows in made.items() if len(rows) > 1}


def scalars(run: Snapshot) -> dict[str, float]:
    """What the exports record as training goes."""
    up, down = compression_ratios(run.weights, run)
    figures = {
        "train/loss": run.loss,
        **{f"train/{name}": value for name, value in run.metrics.items()},
        "train/lr": run.lr,
        "gradient/norm": run.gradient_norms.smoothed if run.gradient_norms.count else None,
        "gradient/parameter_norm": run.gradient.parameter_norm if run.gradient else None,
        "speed/samples_per_second": run.rates.samples or None,
        "speed/tokens_per_second": run.rates.tokens or None,
        "speed/waiting_share": run.rates.waiting,
        "network/compression_up": up,
        "network/compression_down": down,
        "network/staleness": run.staleness.smoothed,
    }
    return {name: value for name, value in figures.items() if value is not None}


def _series(series: Series) -> str:
    names = ("last", "smoothed", "deviation", "first", "lowest", "highest")
    return named({name: getattr(series, name) for name in names})


def _validation(run: Snapshot) -> str:
    if not (run.validation and run.best_validation and run.first_validation):
        return ""
    latest = named({"loss": run.validation.loss, **run.validation.metrics})
    best = named({"loss": run.best_validation.loss, **run.best_validation_metrics})
    return f"{latest} (best: {best}; first loss {number(run.first_validation.loss)})"


def _memory(memory: Memory) -> str:
    text = format_bytes(memory.process_bytes)
    if memory.gpu_allocated_bytes is not None:
        text += f"; GPU {format_bytes(memory.gpu_allocated_bytes)} of {format_bytes(memory.gpu_reserved_bytes or 0)}"
    return text if memory.gpu_utilisation is None else f"{text}, {memory.gpu_utilisation:.0%} busy"


def _learning_row(worker: WorkerSnapshot) -> list[str]:
    norm = worker.gradient_norms.smoothed if worker.gradient_norms.count else None
    figures = map(number, (worker.shard, worker.steps, worker.rates.samples, worker.loss))
    return [worker.name, worker.state, *figures, named(worker.metrics), number(norm), _memory(worker.memory)]


def _cost_row(weights: int, worker: WorkerSnapshot) -> list[str]:
    times = (format_duration(getattr(worker, f"{phase}_seconds")) for phase in PHASES)
    ways = zip((worker.model_bytes_up, worker.model_bytes_down), compression_ratios(weights, worker), strict=True)
    sizes = [*(f"{format_bytes(sent)} ({ratio(saved)})" for sent, saved in ways), format_bytes(worker.data_bytes)]
    pushes = [str(worker.pushes), str(worker.pushes_refused), f"{worker.staleness.smoothed:.1f}"]
    return [worker.name, *times, *sizes, *pushes]
