"""Handing events to callbacks and files, each on a thread of its own so that none can harm the run."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

from gradwire.core.job.user_code import describe_exception
from gradwire.core.records import EventDict

log = logging.getLogger(__name__)

Callback = Callable[[EventDict], object]
_MAX_BACKLOG = 50_000
_CLOSING_SECONDS = 10.0


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._threads = [_CallbackThread(callback) for callback in callbacks]

    def tell(self, events: list[EventDict]) -> None:
        for thread in self._threads if events else ():
            thread.offer(events)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.finish(deadline)


class _CallbackThread:
    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._name = getattr(callback, "__name__", type(callback).__name__)
        self._queue: queue.SimpleQueue[list[EventDict] | None] = queue.SimpleQueue()
        self._offered = self._handled = 0
        self._complaints: set[str] = set()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="gradwire-callback", daemon=True)
        self._thread.start()

    def offer(self, events: list[EventDict]) -> None:
        if self._offered - self._handled > _MAX_BACKLOG:
            self._complain("is too slow, so it misses events")
            return
        self._offered += len(events)
        self._queue.put(events)

    def finish(self, deadline: float) -> None:
        self._queue.put(None)
        self._thread.join(max(0.1, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._abandoned = True
            self._complain(f"is too slow, so it missed the last {self._offered - self._handled} events")

    def _run(self) -> None:
        while (events := self._queue.get()) is not None:
            for event in events:
                if self._abandoned:
                    return
                try:
                    self._callback(dict(event))
                except (Exception, SystemExit) as error:
                    self._complain(f"failed: {describe_exception(error)}", kind=type(error).__name__)
                self._handled += 1

    def _complain(self, problem: str, kind: str = "slow") -> None:
        if kind not in self._complaints:
            self._complaints.add(kind)
            log.warning("the callback %s %s", self._name, problem)
