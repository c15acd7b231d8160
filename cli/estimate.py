"""The command `estimate`."""

from __future__ import annotations

import argparse
from typing import Any

from gradwire.cli.flags import add_command, add_counts, add_settings, given_counts, given_settings, pass_on_rest

_SETTINGS = """args link epochs steps max_time local_data mode scaling up down local_steps round_batches device threads
    precision micro_batch config"""


def register(commands: Any) -> None:
    purpose = "time a few steps here, and say how long several workers would take and whether they are worth it"
    parser = add_command(commands, "estimate", purpose, _estimate)
    told = "a job file, a built-in job, or a script, whose own arguments come last, after --"
    parser.add_argument("job", metavar="JOB_OR_SCRIPT", help=told)
    pass_on_rest(parser)
    add_counts(parser, "1,2,4,8")
    add_settings(parser, "run", only=_SETTINGS.split())
    parser.add_argument("--here", action="store_true", help="the workers share this machine, as under `run`")
    parser.add_argument("--json", action="store_true", help="print a list with an object for each number of workers")


def _estimate(arguments: argparse.Namespace) -> None:
    import contextlib
    import sys

    import msgspec
    from rich.console import Console

    from gradwire.core.settings.config import gather_settings
    from gradwire.core.settings.declared import Settings
    from gradwire.launch.estimate.predicting import estimate
    from gradwire.monitor.estimate_report import estimate_report

    settings, counts = Settings(**gather_settings("run", given_settings(arguments))), given_counts(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # what a job prints must not spoil the JSON
        estimates = estimate([arguments.job, *arguments.passed_on], settings, counts, arguments.here)
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(estimates)).decode())
    else:
        Console(markup=False, highlight=False).print(*estimate_report(estimates), sep="\n")
