"""Asking the owner what workers with no copy of the job may be sent."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence

import click

from gradwire.core.job.bundle import Bundle
from gradwire.core.text import command_line, format_bytes, printable


def agreed(bundle: Bundle) -> Bundle:
    """With nobody to ask, it is as it was: the code that workers need, and what --ship names."""
    if bundle.obstacle or not _has_terminal():
        return bundle
    _show("A worker that has a token and no copy of the job would be sent:", bundle.files)
    for line in script_lines(bundle.arguments, bundle.describe_data() if bundle.data else ""):
        print(line)
    if not _confirm("Send these?"):
        return dataclasses.replace(bundle, files={}, data=[], obstacle="the run's owner chose to send no files")
    fuller = bundle.if_agreed or bundle
    further = {name: content for name, content in fuller.files.items() if name not in bundle.files}
    if further:
        _show("That code also reads or names these. A worker that looks for one and lacks it stops:", further)
        if _confirm("Send these too?"):
            return dataclasses.replace(fuller, for_owner=bundle.for_owner)
    return bundle


def script_lines(arguments: Sequence[str] | None, data: str) -> list[str]:
    lines = [f"the arguments {command_line(list(arguments))}" if arguments else "", data]
    return [f"  {printable(line)}" for line in lines if line]


def _has_terminal() -> bool:
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        return False
    with contextlib.suppress(AttributeError, OSError):  # a shell suspends a background job that reads
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return True


def _show(heading: str, files: Mapping[str, bytes]) -> None:
    print(heading)
    for name, content in files.items():
        print(f"  {printable(name)} ({format_bytes(len(content))})")


def _confirm(question: str) -> bool:
    try:
        return click.confirm(question, default=False)
    except click.Abort:
        raise KeyboardInterrupt from None
