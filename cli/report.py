"""The command `report`."""

from __future__ import annotations

from pathlib import Path

import click

_WHERE = "where to write (default: report, or comparison for several runs, in the first run's folder)"


@click.command()
@click.argument("runs", metavar="RUN_FOLDER...", nargs=-1, required=True, type=Path)
@click.option("--out", metavar="DIR", type=Path, help=_WHERE)
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Write a run's plots and figures as a page and as PNGs; for several, what differs comes first."""
    from gradwire.launch.tools.inspection import write_report
    from gradwire.monitor.terminal import Terminal

    folders = [folder.expanduser() for folder in runs]
    page, differences = write_report(folders, out and out.expanduser())
    if differences:
        Terminal("normal").show_table(differences)
    print(f"Wrote {page}, and its plots beside it")
