"""Timing a few steps of a script, in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gradwire.core.errors import UsageError
from gradwire.core.settings.declared import Settings
from gradwire.launch.estimate.timing import Timed
from gradwire.launch.scripts import hardware_variables

_LAST_LINES = 12


def time_script(command: Sequence[str], settings: Settings) -> Timed:
    """It joins no run, whatever the environment names."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")}
    variables |= hardware_variables(settings.device, settings.threads) | {"PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "timed.json"), Path(folder, "output")
        with log.open("wb") as output:  # a pipe would stay open for as long as the script's loaders last
            words = [sys.executable, "-m", "gradwire.launch.estimate.probe", str(result), *command]
            code = subprocess.call(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables)
        if result.exists():
            return msgspec.json.decode(result.read_bytes(), type=Timed)
        ending = "\n".join(log.read_text("utf-8", "replace").splitlines()[-_LAST_LINES:])
    if code:
        raise UsageError(f"{command[0]} failed before its steps were timed:\n{ending}")
    raise UsageError(
        f"{command[0]} defines no `job`, and as a script it took fewer than two steps of a torch optimizer"
    )
