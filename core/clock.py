"""The time, and threads for slow work. A simulation gives its own threads another clock."""

from __future__ import annotations

import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar


class Clock:
    def now(self) -> float:
        return time.perf_counter()  # on Windows, `monotonic` may move in steps of 16 ms

    def executor(self, threads: int, name: str) -> Executor:
        return ThreadPoolExecutor(threads, f"gradwire-{name}")


_REAL = Clock()
current: ContextVar[Clock] = ContextVar("clock", default=_REAL)


def now() -> float:
    """Seconds since some fixed moment."""
    return current.get().now()


def executor(threads: int, name: str) -> Executor:
    return current.get().executor(threads, name)
