"""The worker processes that `run` starts on this machine."""

from __future__ import annotations

import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

import psutil
import torch

from gradwire.core.errors import GradwireError, UsageError
from gradwire.launch.children import MISTAKE_EXIT_CODE, ask_to_stop, describe_exit, start_child

log = logging.getLogger(__name__)

_EXIT_SECONDS = 8.0


class LocalPool:
    """`on_lost` hears of each worker that has ended for good, and why."""

    def __init__(
        self, job: str, workers: list[dict[str, Any]], restarts: int, on_lost: Callable[[GradwireError], None]
    ) -> None:
        self._job, self._restarts, self._on_lost = job, restarts, on_lost
        self._lock = threading.Lock()
        self._is_closing = False
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        threads = max(1, _usable_cores() // len(workers))
        self._keepers = [
            threading.Thread(target=self._keep, args=({"threads": threads} | chosen | _device(chosen, index),))
            for index, chosen in enumerate(workers)
        ]
        for keeper in self._keepers:
            keeper.daemon = True
            keeper.start()

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
        for child in self._children.values():
            ask_to_stop(child)
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in self._children.values():
            try:
                child.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
        for keeper in self._keepers:
            keeper.join()

    def _keep(self, chosen: dict[str, Any]) -> None:
        name = chosen["name"]
        for restarts_left in range(self._restarts, -1, -1):
            with self._lock:
                if self._is_closing:
                    return
                child = self._children[name] = start_child("work", self._job, chosen, capture=True)
            code, last_words = self._relay_until_exit(name, child)
            if self._is_closing:
                return
            if code in (0, MISTAKE_EXIT_CODE) or not restarts_left:
                error_type = UsageError if code == MISTAKE_EXIT_CODE else GradwireError
                self._on_lost(error_type(f"{name} {describe_exit(code)}{': ' * bool(last_words)}{last_words}"))
                return
            log.warning("%s %s; starting it again", name, describe_exit(code))

    def _relay_until_exit(self, name: str, child: subprocess.Popen[bytes]) -> tuple[int, str]:
        last_error_line = ""

        def relay(pipe: IO[bytes], level: int) -> None:
            nonlocal last_error_line
            with pipe:
                for raw in pipe:
                    line = raw.decode(errors="replace").rstrip()
                    last_error_line = line if level == logging.WARNING and line else last_error_line
                    log.log(level, "%s: %s", name, line)

        pipes = ((child.stdout, logging.INFO), (child.stderr, logging.WARNING))
        relays = [threading.Thread(target=relay, args=pipe, daemon=True) for pipe in pipes]
        for thread in relays:
            thread.start()
        code = child.wait()
        ask_to_stop(child)
        for thread in relays:
            thread.join(1.0)  # a process that the job started may keep the pipe open
        return code, last_error_line.removeprefix("gradwire: ")


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _device(chosen: Mapping[str, Any], index: int) -> dict[str, str]:
    if chosen.get("device", "auto") in ("auto", "cuda") and torch.cuda.is_available():
        return {"device": f"cuda:{index % torch.cuda.device_count()}"}
    return {}
