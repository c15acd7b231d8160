"""The results of `gradwire bench compression` as tables and a plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from gradwire.core.text import format_bytes, format_rate

Row = dict[str, Any]


def codec_tables(codecs: list[Row], trained: list[Row]) -> list[Table]:
    tables = []
    for name, rows in _by_input(codecs).items():
        table = Table("codec", "vs fp32", "error", "encode", "decode", "pays below", title=name, box=box.SIMPLE_HEAD)
        for row in rows:
            speeds = (f"{format_bytes(row[f'{way}_bytes_per_second'])}/s" for way in ("encode", "decode"))
            limit = row["pays_below_bytes_per_second"]
            figures = f"{row['ratio_to_fp32']:.1f}x", f"{row['relative_error']:.2g}"
            table.add_row(row["codec"], *figures, *speeds, format_rate(limit) if limit else "never")
        tables.append(table)
    if trained:
        table = Table("codec", "model bytes", "loss", *trained[0]["metrics"], title="held out", box=box.SIMPLE_HEAD)
        for row in trained:
            scores = (f"{value:.4f}" for value in (row["loss"], *row["metrics"].values()))
            table.add_row(row["codec"], format_bytes(row["model_bytes"]), *scores)
        tables.append(table)
    return tables


def plot_codecs(codecs: list[Row], trained: list[Row], path: Path) -> None:
    panels = [
        (name, rows, ("ratio_to_fp32", "times smaller than fp32"), ("relative_error", "relative error"))
        for name, rows in _by_input(codecs).items()
    ]
    if trained:
        panels.append(("training", trained, ("model_bytes", "model bytes sent"), ("loss", "held-out loss")))
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    for axes, (title, rows, (x, x_label), (y, y_label)) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for row in rows:
            axes.scatter(row[x], row[y], color="C0")
            axes.annotate(row["codec"], (row[x], row[y]), xytext=(3, 3), textcoords="offset points", rotation=30)
        axes.set(title=title, xlabel=x_label, ylabel=y_label, xscale="log")
        axes.margins(0.15)
    figure.savefig(path, dpi=120)


def _by_input(codecs: list[Row]) -> dict[str, list[Row]]:
    return {name: [row for row in codecs if row["input"] == name] for name in (row["input"] for row in codecs)}
