"""The table of `gradwire estimate`."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.table import Table

from gradwire.core.records import Estimate
from gradwire.core.text import format_bytes, format_duration


def estimate_report(estimates: Sequence[Estimate]) -> list[Table | str]:
    table = Table("workers", "time", "speed-up", "worth it", "limited by", box=box.SIMPLE_HEAD, pad_edge=False)
    for each in estimates:
        workers = str(each.workers) + (f", of which {each.workers_used} train" * (each.workers_used < each.workers))
        worth = "" if each.workers == 1 else "yes" if each.is_worth_it else "no"
        table.add_row(workers, format_duration(each.seconds), f"{each.speed_up:.1f}x", worth, each.limit)
    lines = [
        f"A step takes {format_duration(estimates[0].step_seconds)} here. The time leaves out starting up.",
        f"Memory: about {format_bytes(max(each.server_bytes for each in estimates))} on the server, and "
        f"{format_bytes(estimates[0].worker_bytes)} on each worker beyond what training alone takes.",
        "The speed-up is how much sooner the run should reach a loss than one machine does.",
    ]
    if len({round(each.batches, -1) for each in estimates}) > 1:
        lines.append("More workers train on more batches here: each takes all of its own steps, or all of the time.")
    return [table, *lines]
