"""The `gradwire` command. Each command imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

import io
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradwire.core.errors import GradwireError
from gradwire.launch.processes import interrupts

if TYPE_CHECKING:
    import argparse


def build_parser() -> argparse.ArgumentParser:
    # Imported here, where Ctrl-C is already taken care of.
    import argparse
    import importlib.metadata

    from gradwire.cli import bench, check, control, demo, estimate, report, status, training
    from gradwire.cli.wizard import command as wizard

    description = "Train one PyTorch model on the machines you have, over the network you have."
    parser = argparse.ArgumentParser(prog="gradwire", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradwire {importlib.metadata.version('gradwire')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in (demo, wizard, training, check, estimate, control, status, report, bench):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        if argv is None:
            interrupts.own_process()
        return _execute(build_parser().parse_args(argv))
    except KeyboardInterrupt:
        print("\ngradwire: interrupted", file=sys.stderr)
        return interrupts.INTERRUPTED_EXIT_CODE


def _execute(arguments: argparse.Namespace) -> int:
    from gradwire.core.text import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments.execute(arguments)
    except GradwireError as error:
        if getattr(arguments, "log", None) == "verbose" and error.__cause__:
            traceback.print_exception(error.__cause__)
        print(f"gradwire: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return error.exit_code
    return 0
