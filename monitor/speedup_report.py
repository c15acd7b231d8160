"""The table of `gradwire bench speedup`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from gradwire.core.text import printable


def speedup_tables(rows: Sequence[Mapping[str, Any]]) -> Iterator[Table]:
    """One for each workload. A cell has the speed-up, the range of its seeds, and the loss reached."""
    for workload, group in itertools.groupby(rows, lambda row: row["workload"]):
        own = list(group)
        entrants = list(dict.fromkeys(row["entrant"] for row in own))
        title = f"{printable(workload)}: times sooner than one machine, which ends at {own[0]['one_machine_loss']:.4g}"
        table = Table("link", "workers", *entrants, title=Text(title), box=box.SIMPLE_HEAD)
        for (link, workers), line in itertools.groupby(own, lambda row: (row["link"], row["workers"])):
            cells = {row["entrant"]: _cell(row) for row in line}
            table.add_row(link, str(workers), *(cells.get(entrant, "") for entrant in entrants))
        yield table


def _cell(row: Mapping[str, Any]) -> str:
    seeds = row["speed_ups"]
    spread = f" ({min(seeds):.2f} to {max(seeds):.2f})" if len(seeds) > 1 else ""
    return f"{row['speed_up']:.2f}x{spread}, loss {row['loss']:.4g}"
