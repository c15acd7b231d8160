"""The command `check`."""

from __future__ import annotations

from typing import Any

import click

from gradwire.cli.flags import given_settings, settings
from gradwire.core.errors import UsageError
from gradwire.core.project.script_kind import advice_for, is_script, joins_a_run

_SETTINGS = ("args", "mode", "up", "down", "local_steps", "init_from", "device", "threads", "precision", "micro_batch")


@click.command()
@click.argument("job", metavar="JOB_OR_SCRIPT")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS]")
@settings("run", only=(*_SETTINGS, "link", "log", "ship", "no_ship", "config"))
def check(job: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Try one batch of a job, or a few steps of a script on two copies, and name what would go wrong.

    A job is a job file, or a built-in job: text or fashion. A script's own arguments come after --.
    """
    from gradwire.core.job.source import BUILT_IN, find_job, open_job
    from gradwire.core.settings.config import gather_settings
    from gradwire.launch.tools.dry_run import dry_run
    from gradwire.launch.tools.script_trial import try_script

    chosen, path = gather_settings("run", given_settings(flags)), find_job(job)
    is_tried = job not in BUILT_IN and is_script(path) and joins_a_run(path)
    if arguments and not is_tried:
        raise UsageError(f"{job} is no script that joins a run, and a job takes --arg KEY=VALUE and nothing after --")
    if not is_tried and job not in BUILT_IN and is_script(path):
        raise UsageError(f"{job} neither defines `job` nor joins a run, so it was not run. {advice_for(path)}")
    for topic, finding in try_script([job, *arguments], chosen) if is_tried else dry_run(open_job(job), chosen):
        print(f"{topic:<12}{finding}", flush=True)
    print(f"{path.stem} is ready to train.")
