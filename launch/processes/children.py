"""Child processes: gradwire's own commands, and users' scripts."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from gradwire.core.settings.config import TOKEN_VARIABLE
from gradwire.core.settings.declared import as_flags
from gradwire.launch.processes.interrupts import CHILD_VARIABLE
from gradwire.launch.processes.restarts import Exit

TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"  # unlike RANK, which Slurm scripts and Kubernetes set too
_NOT_INHERITED = (TOKEN_VARIABLE, TORCHRUN_VARIABLE)
_FOR_A_PIPE = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}

OnLine = Callable[[int, str], None]  # a log level and a line of output


class Child:
    def __init__(
        self, words: list[str], variables: Mapping[str, str], capture: bool, stdin: int, folder: Path | None = None
    ) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        output = subprocess.PIPE if capture else None
        self._process = subprocess.Popen(
            words,
            cwd=folder,
            stdin=stdin,
            stdout=output,
            stderr=output,
            env={**inherited, **variables, **(_FOR_A_PIPE if capture else {})},
            # Out of the terminal's reach, so that on Ctrl-C the parent decides in what order things stop.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def follow(self, on_line: OnLine) -> Exit:
        """Pass on its output, if that is captured, until it ends. Standard error counts as a warning."""

        def relay(pipe: IO[bytes], level: int) -> None:
            with pipe:
                for raw in pipe:
                    on_line(level, raw.decode(errors="replace").rstrip())

        pipes = ((self._process.stdout, logging.INFO), (self._process.stderr, logging.WARNING))
        relays = [threading.Thread(target=relay, args=(pipe, level), daemon=True) for pipe, level in pipes if pipe]
        for thread in relays:
            thread.start()
        code = self._process.wait()
        self.ask_to_stop()
        for thread in relays:
            thread.join(1.0)  # a process that the job started may keep the pipe open
        return Exit.with_code(code)

    def ask_to_stop(self) -> None:
        """A script has no input, and hears of the end from its server."""
        if self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.close()

    def end_within(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()


def start_child(command: str, job: str, chosen: Mapping[str, Any], capture: bool = False) -> Child:
    """The token goes in the environment, which other users cannot read. The child ends when its input closes."""
    variables = {CHILD_VARIABLE: "1", **({TOKEN_VARIABLE: chosen["token"]} if chosen.get("token") else {})}
    flags = as_flags({name: value for name, value in chosen.items() if name != "token"})
    ignoring_cwd = ["-P"] if sys.version_info >= (3, 11) else []
    words = [sys.executable, *ignoring_cwd, "-m", "gradwire", command, *filter(None, [job]), *flags]
    return Child(words, variables, capture, subprocess.PIPE)
