"""Keeping the workers of `run` going, wherever they are placed."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from gradwire.launch.processes.children import OnLine
from gradwire.launch.processes.restarts import Exit, with_restarts

log = logging.getLogger(__name__)

_EXIT_SECONDS = 8.0
_WAKE_SECONDS = 0.25


class StartedWorker(Protocol):
    def follow(self, on_line: OnLine) -> Exit:
        """Pass on its output until it ends."""

    def ask_to_stop(self) -> None: ...

    def end_within(self, seconds: float) -> None:
        """Wait so long for it to end, then use force."""


class Pool:
    """`on_lost` hears of each worker that has ended for good, and why."""

    def __init__(
        self,
        start: Callable[[Mapping[str, Any]], StartedWorker],
        workers: Iterable[Mapping[str, Any]],
        restarts: int,
        on_lost: Callable[[str, Exit], None],
        only_if_killed: bool = False,
    ) -> None:
        self._start, self._restarts, self._on_lost = start, restarts, on_lost
        self._only_if_killed, self._lock = only_if_killed, threading.Lock()
        self._is_closing = False
        self._started: dict[str, StartedWorker] = {}
        self._threads = [threading.Thread(target=self._keep, args=(chosen,), daemon=True) for chosen in workers]
        for thread in self._threads:
            thread.start()

    def wait(self) -> None:
        """Until all have ended by themselves. None is started again."""
        self._restarts = 0
        for thread in self._threads:
            while thread.is_alive():
                thread.join(_WAKE_SECONDS)  # on Windows, Ctrl-C does not interrupt a wait

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
        for worker in self._started.values():
            worker.ask_to_stop()
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._started.values():
            worker.end_within(max(0.0, deadline - time.monotonic()))
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)  # a node that has vanished sends no word of its worker's end

    def _keep(self, chosen: Mapping[str, Any]) -> None:
        name = chosen["name"]
        try:
            ended = with_restarts(
                name,
                lambda _: self._run(chosen),
                self._restarts,
                lambda: self._is_closing or not self._restarts,
                self._only_if_killed,
            )
        except Exception as error:  # or the server would wait for this worker for ever
            ended = Exit(None, f"could not be started: {error}")
        if not self._is_closing:
            self._on_lost(name, ended)

    def _run(self, chosen: Mapping[str, Any]) -> Exit:
        name, last_words = chosen["name"], ""

        def on_line(level: int, line: str) -> None:
            nonlocal last_words
            last_words = line if level == logging.WARNING and line else last_words
            log.log(level, "%s: %s", name, line)

        with self._lock:
            if self._is_closing:
                return Exit.with_code(0)
            worker = self._started[name] = self._start(chosen)
        return replace(worker.follow(on_line), last_words=last_words.removeprefix("gradwire: "))
