"""Work that is done in order: on a thread of its own, or at once where a thread would cost more than it saves."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gradwire.core import clock

T = TypeVar("T")


class TaskQueue:
    def __init__(self, name: str, has_thread: bool) -> None:
        self.has_thread = has_thread
        self._thread = clock.executor(1, name) if has_thread else None

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        """Without a thread, this raises what the task raises."""
        if self._thread:
            return self._thread.submit(task, *arguments)
        done: Future[T] = Future()
        done.set_result(task(*arguments))
        return done

    def wait(self) -> None:
        self.submit(lambda: None).result()
