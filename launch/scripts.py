"""Scripts that call `gradwire.join`: what `launch` tells them, and how it starts them."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.awake import staying_awake
from gradwire.launch.processes.children import Child
from gradwire.monitor.terminal import Terminal

INDEX_VARIABLE = "GRADWIRE_INDEX"
KEYWORDS = ("server", "token", "name", "up", "timeout", "give_up_after", "log")
_ORPHAN_SECONDS = 30  # a launched script's server never comes back


def script_settings() -> dict[str, str]:
    """Each keyword of `join` may come from the environment, as GRADWIRE_SERVER and so on."""
    return {name: value for name in KEYWORDS if name != "token" and (value := os.environ.get(_variable(name)))}


@contextlib.contextmanager
def supervised_script(settings: Settings) -> Iterator[None]:
    """It shows gradwire's log, unless the script has set that up by itself."""
    has_own_log = bool(logging.getLogger("gradwire").handlers)
    with contextlib.nullcontext() if has_own_log else Terminal(settings.log), staying_awake():
        yield


def start_script(command: Sequence[str], chosen: Mapping[str, Any]) -> Child:
    told, device = {"give_up_after": _ORPHAN_SECONDS, **chosen}, str(chosen.get("device", ""))
    variables = {_variable(name): str(told[name]) for name in (*KEYWORDS, "index") if told.get(name) is not None}
    variables |= hardware_variables(device, chosen["threads"])
    return Child([sys.executable, *command], variables, capture=True, stdin=subprocess.DEVNULL)


def hardware_variables(device: str, threads: int | None) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    if device.startswith("cuda:"):  # so that the script's plain "cuda" is its own
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[int(device[5:])] if visible[0] else device[5:]
    elif device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = "-1"
    return variables


def _variable(name: str) -> str:
    return f"GRADWIRE_{name.upper()}"
