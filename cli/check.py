"""The command `check`."""

from __future__ import annotations

from typing import Any

import click

from gradwire.cli.flags import given_settings, settings

_SETTINGS = ("args", "mode", "up", "down", "local_steps", "init_from", "device", "threads", "precision", "micro_batch")


@click.command()
@click.argument("job")
@settings("run", only=(*_SETTINGS, "link", "log", "ship", "no_ship", "config"))
def check(job: str, **flags: Any) -> None:
    """Try one batch of a job, and show its figures or its mistake.

    JOB is a job file, or a built-in job: text or fashion.
    """
    from gradwire.core.job.source import open_job
    from gradwire.core.settings.config import gather_settings
    from gradwire.launch.tools.dry_run import dry_run

    chosen = gather_settings("run", given_settings(flags))
    source = open_job(job)
    for topic, finding in dry_run(source, chosen):
        print(f"{topic:<12}{finding}", flush=True)
    print(f"{source.name} is ready to train.")
