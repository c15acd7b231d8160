"""Scripts that call `gradwire.join`: what `launch` tells them, and how it starts them."""

from __future__ import annotations

import contextlib
import logging
import os
import runpy
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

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
    variables = script_variables({"give_up_after": _ORPHAN_SECONDS, **chosen})
    return Child([sys.executable, *command], variables, capture=True, stdin=subprocess.DEVNULL)


def script_variables(told: Mapping[str, Any]) -> dict[str, str]:
    variables = {_variable(name): str(told[name]) for name in (*KEYWORDS, "index") if told.get(name) is not None}
    return variables | hardware_variables(str(told.get("device", "")), told["threads"])


def run_as_main(words: Sequence[str]) -> None:
    """In this process, as `python` would run these words."""
    sys.argv, sys.path[0] = list(words), str(Path(words[0]).resolve().parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise


def keep_saved_files() -> None:
    """For a trial of a script: `torch.save` then replaces no file, since that may hold a trained model."""
    save = torch.save

    def save_unless_there(content: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        if not (isinstance(f, str | os.PathLike) and Path(f).exists()):
            save(content, f, *arguments, **keywords)

    torch.save = save_unless_there  # type: ignore[assignment]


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
