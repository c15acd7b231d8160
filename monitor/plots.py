"""The report's plots, as PNG. They use no global state of matplotlib, so any thread may draw them."""

from __future__ import annotations

import io
import itertools
import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from gradwire.core.records import Points, Snapshot
from gradwire.core.text import printable

_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 4)))
_MAX_LINES = 8  # for each run
_FEW_POINTS = 30
_LOGARITHMIC_SPAN = 100


@dataclass(frozen=True)
class _Plot:
    title: str
    shows: Callable[[str], bool]  # by the curve's name
    may_be_logarithmic: bool = True


def _is_metric(name: str) -> bool:
    return name.startswith(("train/", "validation/")) and name != "validation/loss"


_PLOTS = {
    "loss": _Plot("Training loss", lambda name: name == "loss"),
    "validation": _Plot("Validation loss", lambda name: name == "validation/loss"),
    "accuracy": _Plot("Accuracy", lambda name: _is_metric(name) and "accuracy" in name, False),
    "metrics": _Plot("The job's metrics", lambda name: _is_metric(name) and "accuracy" not in name),
    "learning-rate": _Plot("Learning rate", lambda name: name == "lr", False),
    "gradient": _Plot("Gradient and parameter norms", lambda name: name in ("gradient_norm", "parameter_norm")),
    "time": _Plot("Seconds for each batch", lambda name: name.startswith("time/")),
    "throughput": _Plot("Samples a second", lambda name: name == "samples_per_second"),
    "compression": _Plot("Compression against fp32 at every step", lambda name: name.startswith("compression/")),
}


def draw_plots(runs: Mapping[str, Snapshot]) -> dict[str, bytes]:
    """By the plot's name. One with nothing to show is left out."""
    drawn = {}
    for name, plot in _PLOTS.items():
        curves = {label: {n: p for n, p in run.history.items() if p and plot.shows(n)} for label, run in runs.items()}
        if any(curves.values()):
            drawn[name] = _draw(plot, curves)
    return drawn


def _one_for_each_position(points: Points) -> Points:
    """The batches of one round share a position."""
    groups = itertools.groupby(points, key=lambda point: point[0])
    return [(position, statistics.fmean(value for _, value in group)) for position, group in groups]


def _draw(plot: _Plot, runs: dict[str, dict[str, Points]]) -> bytes:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(title=plot.title, xlabel="samples")
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))[:_MAX_LINES]
    lines, labels, values = [], [], list[float]()
    for run_number, (label, curves) in enumerate(runs.items()):
        for number, name in enumerate(names):
            if name not in curves:
                continue
            positions, heights = zip(*_one_for_each_position(curves[name]), strict=True)
            colour, dashes = (run_number, _DASHES[number % len(_DASHES)]) if len(runs) > 1 else (number, "-")
            marker = "o" if len(heights) < _FEW_POINTS else ""
            lines += axes.plot(positions, heights, color=f"C{colour}", linestyle=dashes, marker=marker, markersize=3)
            words = [label] * (len(runs) > 1) + [name.removeprefix("time/").removeprefix("compression/")] * (
                len(names) > 1
            )
            labels.append(printable(": ".join(words))[:60].replace("$", r"\$"))  # or matplotlib reads it as TeX
            values += heights
    if plot.may_be_logarithmic and 0 < _LOGARITHMIC_SPAN * min(values) < max(values):
        axes.set_yscale("log")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if any(labels):
        axes.legend(lines, labels, fontsize="small", ncols=1 + (len(lines) > 6))
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
