"""The command `estimate`."""

from __future__ import annotations

from typing import Any

import click

from gradwire.cli.flags import given_settings, settings, worker_counts

_SETTINGS = """args link epochs steps max_time local_data mode scaling up down local_steps round_batches device threads
    precision micro_batch config"""


@click.command()
@click.argument("job", metavar="JOB_OR_SCRIPT")
@click.argument("passed_on", nargs=-1, metavar="[-- ARGUMENTS]")
@worker_counts("1,2,4,8")
@settings("run", only=_SETTINGS.split())
@click.option("--here", is_flag=True, help="the workers share this machine, as under `run`")
@click.option("--json", is_flag=True, help="print a list with an object for each number of workers")
def estimate(job: str, passed_on: tuple[str, ...], counts: list[int], here: bool, json: bool, **flags: Any) -> None:
    """Time a few steps here, and say how long several workers would take.

    JOB_OR_SCRIPT is a job file, a built-in job, or a script, whose own arguments come after --.
    """
    import contextlib
    import sys

    import msgspec
    from rich.console import Console

    from gradwire.core.settings.config import gather_settings
    from gradwire.core.settings.declared import Settings
    from gradwire.launch.estimate import predicting
    from gradwire.monitor.estimate_report import estimate_report

    chosen = Settings(**gather_settings("run", given_settings(flags)))
    with contextlib.redirect_stdout(sys.stderr):  # what a job prints must not spoil the JSON
        estimates = predicting.estimate([job, *passed_on], chosen, counts, here)
    if json:
        print(msgspec.json.format(msgspec.json.encode(estimates)).decode())
    else:
        Console(markup=False, highlight=False).print(*estimate_report(estimates), sep="\n")
