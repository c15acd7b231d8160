"""The commands `serve`, `work`, `run`, `launch` and `token`."""

from __future__ import annotations

import argparse
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from gradwire.cli.flags import add_command, add_job, add_settings, given_settings, pass_on_rest
from gradwire.core.settings.declared import DECLARED
from gradwire.launch.processes import interrupts

_PURPOSES = {
    "run": "start a server and workers on this machine",
    "serve": "start a server",
    "work": "start one worker",
}
_WITHOUT_JOB = {"serve": "it waits for scripts that call gradwire.join", "work": "it fetches the server's"}
_NOT_FOR_SCRIPTS = """args round_batches val_every val_batches best export_best loaders skip_batches ship no_ship
    precision micro_batch cache local_data on address worker_cpus worker_gpus"""


def register(commands: Any) -> None:
    for name, purpose in _PURPOSES.items():
        parser = add_command(commands, name, purpose, _train)
        add_job(parser, _WITHOUT_JOB.get(name, ""))
        add_settings(parser, name)
    purpose = "start a server and copies of a script that calls gradwire.join, on this machine"
    parser = add_command(commands, "launch", purpose, _launch)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; its own arguments come last, after --")
    pass_on_rest(parser)
    add_settings(parser, "run", only={*DECLARED, "config"} - set(_NOT_FOR_SCRIPTS.split()))
    commands.add_parser("token", help="make a token ahead of time").set_defaults(execute=_print_token)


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


def _train(arguments: argparse.Namespace) -> None:
    with _loading_torch():
        from gradwire.launch import entry

    if arguments.command == "work":
        entry.work(arguments.job, given_settings(arguments))
    else:
        entry.serve(arguments.command, arguments.job, given_settings(arguments))


def _launch(arguments: argparse.Namespace) -> None:
    with _loading_torch():
        from gradwire.launch import entry

    entry.launch([arguments.script, *arguments.passed_on], given_settings(arguments))


def _print_token(_: argparse.Namespace) -> None:
    from gradwire.server.storage.keys import make_token

    print(make_token())
