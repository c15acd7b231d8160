"""Where the command line and the Python functions meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.definition import Job
from gradwire.core.job.lookout import ending_if_not_sent
from gradwire.core.job.source import JobSource, open_job, script_source
from gradwire.core.settings.config import gather_settings
from gradwire.launch import serving, working
from gradwire.launch.friends.fetched_job import work_on_fetched_job
from gradwire.launch.placement import scheduler
from gradwire.launch.processes.interrupts import is_child
from gradwire.launch.processes.supervisor import supervise
from gradwire.launch.torchrun import is_one_of_several_ranks, work_as_rank
from gradwire.server.storage.run_folder import choose_folder, read_summary

JobLike = Job | str | PathLike[str]


def serve(command: str, job: JobLike | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`command` is "serve" or "run"."""
    chosen = gather_settings(command, given)
    source = open_job(job)
    if not _is_supervised(source, chosen):
        with scheduler(source, chosen, given.get("config")):
            return serving.serve(command, source, chosen)
    folder = choose_folder(chosen.get("out"), source.name, chosen.get("resume", False))
    supervise(command, source.argument, chosen | {"out": str(folder)})
    if (summary := read_summary(folder)) is None:
        raise GradwireError(f"the server ended without a summary in {folder}")
    return summary


def launch(script: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """`script` is a path and its arguments."""
    return serving.serve("run", script_source(script), gather_settings("run", given))


def work(job: JobLike | None, given: Mapping[str, Any]) -> None:
    chosen = gather_settings("work", given)
    with ending_if_not_sent():
        work_on_fetched_job(chosen, _work) if job is None else _work(open_job(job), chosen)


def _work(source: JobSource, chosen: Mapping[str, Any]) -> None:
    if is_one_of_several_ranks():
        work_as_rank(source, chosen)
    elif _is_supervised(source, chosen):
        supervise("work", source.argument, chosen)
    else:
        working.work(source, chosen)


def _is_supervised(source: JobSource, chosen: Mapping[str, Any]) -> bool:
    if chosen.get("restarts") and source.path is None and source.has_job:
        raise UsageError("restarts start new processes, so they take a job file or a built-in name, not a Job")
    return bool(chosen.get("restarts")) and not is_child()
