"""`work` with no job, where the server has sent a script."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.children import Child
from gradwire.launch.processes.interrupts import CHILD_VARIABLE, stopping_on_signal
from gradwire.launch.processes.restarts import Exit, with_restarts
from gradwire.launch.scripts import script_variables
from gradwire.protocol.messages import Code


def run_fetched_script(code: Code, folder: Path, settings: Settings) -> bool:
    """Whether it came to its end, and was not asked to stop."""
    words = [sys.executable, "-m", "gradwire.launch.friends.sent_script", code.job, *(code.arguments or ())]
    variables = {CHILD_VARIABLE: "1", **script_variables(vars(settings))}
    children: list[Child] = []
    is_stopping = False

    def stop() -> None:
        nonlocal is_stopping
        is_stopping = True
        for child in children:
            child.ask_to_stop()

    def run(_: int) -> Exit:
        children.append(Child(words, variables, capture=False, stdin=subprocess.PIPE, folder=folder))
        stop() if is_stopping else None
        return children[-1].follow(lambda *_: None)

    with stopping_on_signal(stop):
        ended = with_restarts(code.job, run, settings.restarts, lambda: is_stopping)
    if ended.code:
        raise ended.as_error(code.job)
    return not is_stopping
