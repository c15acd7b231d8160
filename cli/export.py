"""The command `export`."""

from __future__ import annotations

from pathlib import Path

import click

_BASE = "a model's name or folder, a state dict or the job file (default: the model that the run began with)"


@click.command()
@click.argument("run", metavar="RUN_FOLDER", type=Path)
@click.option("--base", metavar="NAME_OR_PATH", help=_BASE)
@click.option("--merge", is_flag=True, help="merge a PEFT adapter into its base, as a folder that transformers loads")
@click.option("--best", is_flag=True, help="the weights of the best validation, and not the last")
@click.option("--out", metavar="PATH", type=Path, help="where to write (default: whole.pt or merged, in RUN_FOLDER)")
def export(run: Path, base: str | None, merge: bool, best: bool, out: Path | None) -> None:
    """Write a run's weights and its frozen base as one model."""
    from gradwire.launch.tools import export

    print(f"Wrote {export.export(run.expanduser(), out and out.expanduser(), base, best, merge)}")
