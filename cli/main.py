"""The `gradwire` command."""

from __future__ import annotations

import io
import sys
import traceback
from collections.abc import Sequence

from gradwire.core.errors import GradwireError
from gradwire.launch.processes import interrupts


def main(argv: Sequence[str] | None = None) -> int:
    try:
        if argv is None:
            interrupts.own_process()
        return _execute(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        print("\ngradwire: interrupted", file=sys.stderr)
        return interrupts.INTERRUPTED_EXIT_CODE


def _execute(words: Sequence[str]) -> int:
    # Imported here, where Ctrl-C is already taken care of.
    import click

    from gradwire.cli.commands import gradwire
    from gradwire.core.text import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    chosen: dict[str, str] = {}  # the command fills in its flags
    try:
        return gradwire.main(words, "gradwire", standalone_mode=False, obj=chosen) or 0
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except GradwireError as error:
        if chosen.get("log") == "verbose" and error.__cause__:
            traceback.print_exception(error.__cause__)
        print(f"gradwire: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return error.exit_code
