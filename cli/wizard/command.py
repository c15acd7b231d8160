"""The command `wizard`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from gradwire.core.errors import GradwireError
from gradwire.core.settings.declared import as_flags
from gradwire.core.text import command_line, printable

if TYPE_CHECKING:
    from rich.console import Console

    from gradwire.cli.wizard.questions import Interview

_ASSUMED_LINK = "20mbit,30ms"
_AGAIN = {"no": "leave", "same": "with the same settings", "change": "with new answers"}


@click.command()
def wizard() -> None:
    """Answer a few questions, then run."""
    from rich.console import Console

    from gradwire.cli.wizard.questions import Interview

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    interview = Interview(console)
    console.print("Enter takes the answer in brackets. Ctrl-C leaves.")
    failure = None  # of the latest run, which decides the exit code
    try:
        while True:
            command, job, chosen = _set_up(console, interview)
            if _may_be_timed(job[0], is_script=command == "launch"):
                _show_estimate(console, job, chosen)
            if not click.confirm("Start now?", default=True):
                break
            failure = _run(console, command, job, chosen)
            while (again := interview.choose("Run again?", _AGAIN)) == "same":
                failure = _run(console, command, job, chosen)
            if again == "no":
                break
    except (click.Abort, KeyboardInterrupt):
        console.print("\nLeft the wizard.")
    if failure:
        raise failure


def _set_up(console: Console, interview: Interview) -> tuple[str, list[str], dict[str, Any]]:
    from gradwire.cli.wizard.questions import ask_for_run
    from gradwire.core.settings.config import format_config

    command, job, chosen = ask_for_run(interview)
    start, own = ["gradwire", command, job[0]], ["--", *job[1:]] if job[1:] else []
    console.print(f"\nThe same without questions:\n  {command_line([*start, *as_flags(chosen), *own])}")
    if command == "serve":
        port = chosen["bind"].rpartition(":")[2]
        join = command_line(["gradwire", "work", job[0], "--server", f"HOST:{port}", "--token", "TOKEN"])
        console.print(f"And on each other machine, with what the server prints:\n  {join}")
    if path := interview.save("Save these settings? A file name, or no", "gradwire.toml", format_config(chosen)):
        console.print(f"Saved. Use them with:\n  {command_line([*start, '--config', str(path), *own])}")
    return command, job, chosen


def _may_be_timed(name: str, is_script: bool) -> bool:
    """A script may write files as it goes, so Enter does not run one."""
    from gradwire.core.job.source import BUILT_IN

    return name in BUILT_IN or click.confirm(f"Run a few steps of {name}, to estimate its time?", default=not is_script)


def _show_estimate(console: Console, job: list[str], chosen: dict[str, Any]) -> None:
    from gradwire.core.settings.declared import Settings, read_settings
    from gradwire.launch.estimate.predicting import estimate
    from gradwire.monitor.estimate_report import estimate_report

    is_here, workers = "bind" not in chosen, chosen.get("workers") or chosen["min_workers"]
    place = "on this machine" if is_here else f"on machines like this one, sharing a link of {_ASSUMED_LINK}"
    console.print(f"\nTiming a few steps, for workers {place}...")
    try:
        settings = Settings(**read_settings("run", {**chosen, "link": None if is_here else _ASSUMED_LINK}))
        console.print(*estimate_report(estimate(job, settings, sorted({1, workers}), is_here)), sep="\n")
    except GradwireError as error:
        console.print(f"No estimate: {printable(str(error), keep_lines=True)}", style="yellow")


def _run(console: Console, command: str, job: list[str], chosen: dict[str, Any]) -> GradwireError | None:
    from gradwire.launch import entry

    try:
        entry.launch(job, chosen) if command == "launch" else entry.serve(command, job[0], chosen)
    except GradwireError as error:
        console.print(f"The run failed: {printable(str(error), keep_lines=True)}", style="red")
        return error
    return None
