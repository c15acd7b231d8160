"""The commands `launch`, `run`, `serve`, `work` and `token`."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import click

from gradwire.cli.flags import given_settings, settings
from gradwire.core.settings.declared import DECLARED
from gradwire.launch.processes import interrupts

_NOT_FOR_SCRIPTS = """args round_batches val_every val_batches export_best loaders skip_batches
    precision micro_batch cache local_data on address worker_cpus worker_gpus"""


@click.command()
@click.argument("script")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS]")
@settings("run", only={*DECLARED, "config"} - set(_NOT_FOR_SCRIPTS.split()))
def launch(script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Start a server and copies of a script on this machine.

    SCRIPT is a Python file that calls gradwire.join or uses one of the callbacks. Its own arguments come after --.
    """
    with _loading_torch():
        from gradwire.launch import entry

    entry.launch([script, *arguments], given_settings(flags))


@click.command()
@click.argument("job")
@settings("run", only={*DECLARED, "config"} - {"data"})
def run(job: str, **flags: Any) -> None:
    """Start a server and workers for a job on this machine.

    JOB is a job file, or a built-in job: text or fashion.
    """
    with _loading_torch():
        from gradwire.launch import entry

    entry.serve("run", job, given_settings(flags))


@click.command()
@click.argument("job", required=False)
@settings("serve")
def serve(job: str | None, **flags: Any) -> None:
    """Start a server.

    JOB is a job file, or a built-in job: text or fashion. With none, it waits for scripts that call gradwire.join.
    """
    with _loading_torch():
        from gradwire.launch import entry

    entry.serve("serve", job, given_settings(flags))


@click.command()
@click.argument("job", required=False)
@settings("work")
def work(job: str | None, **flags: Any) -> None:
    """Start one worker.

    JOB is a job file, or a built-in job: text or fashion. With none, it fetches the server's job or script.
    """
    with _loading_torch():
        from gradwire.launch import entry

    entry.work(job, given_settings(flags))


@click.command()
def token() -> None:
    """Make a token ahead of time."""
    from gradwire.server.storage.keys import make_token

    print(make_token())


@contextlib.contextmanager
def _loading_torch() -> Iterator[None]:
    """Its objects last as long as the process, and looking for garbage among them takes a fifth of the start."""
    if not interrupts.owns_process:
        yield
        return
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
