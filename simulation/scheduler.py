"""Virtual time. Each process is a thread, but only one runs at once, and time passes only while all of them wait."""

from __future__ import annotations

import contextvars
import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Generic, ParamSpec, TypeVar

from gradwire.core import clock

T = TypeVar("T")
P = ParamSpec("P")

_LEAST_WAIT_SECONDS = 1e-6  # so that a deadline which rounding has left just ahead does pass
_own: contextvars.ContextVar[Process[Any]] = contextvars.ContextVar("process")


class Killed(BaseException):
    """Ends a process wherever it waits."""


class _AtOnce(Executor):
    def submit(self, task: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        done: Future[T] = Future()
        try:
            done.set_result(task(*arguments, **keywords))
        except Exception as error:
            done.set_exception(error)
        return done


class Process(Generic[T]):
    def __init__(self, scheduler: Scheduler, name: str, task: Callable[[], T]) -> None:
        self.name, self.is_killed = name, False
        self.outcome: Future[T] = Future()
        self._scheduler, self._task = scheduler, task
        self._turn = threading.Semaphore(0)
        self._waits = 0  # so far; an alarm that was set for an earlier one is void
        self._is_listening = False
        threading.Thread(target=self._live, name=f"gradwire-simulated-{name}", daemon=True).start()
        self._set_alarm(0.0)

    def wait(self, seconds: float, is_listening: bool = False) -> None:
        """If it `is_listening`, a `nudge` ends the wait."""
        if not self.is_killed:
            self._is_listening = is_listening
            self._set_alarm(max(seconds, _LEAST_WAIT_SECONDS))
            self._scheduler.give_way(self._turn)
            self._waits, self._is_listening = self._waits + 1, False
        if self.is_killed:
            raise Killed

    def nudge(self) -> None:
        if self._is_listening:
            self._is_listening = False
            self._set_alarm(0.0)

    def kill(self) -> None:
        self.is_killed = True
        self._set_alarm(0.0)

    def _set_alarm(self, seconds: float) -> None:
        waits = self._waits
        self._scheduler.after(seconds, lambda: self._turn if waits == self._waits and not self.outcome.done() else None)

    def _live(self) -> None:
        self._turn.acquire()
        self._waits += 1
        clock.current.set(self._scheduler)
        _own.set(self)
        try:
            if self.is_killed:
                raise Killed
            self.outcome.set_result(self._task())
        except BaseException as error:
            self.outcome.set_exception(error)
        self._scheduler.give_way(None)


class Scheduler(clock.Clock):
    def __init__(self) -> None:
        self._now = 1.0  # the coordinator takes 0 for "never"
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._callers_turn = threading.Semaphore(0)
        self._is_enough: Callable[[], bool] = bool
        self._limit = math.inf
        self._failure: BaseException | None = None

    def now(self) -> float:
        return self._now

    def executor(self, threads: int, name: str) -> Executor:
        return _AtOnce()

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        """Events of the same moment happen in the order of these calls. One may return whose turn it is."""
        heapq.heappush(self._events, (self._now + seconds, next(self._order), event))

    def run_until(self, is_enough: Callable[[], bool], seconds: float = math.inf) -> None:
        """For a thread that is no process. It returns when that holds, after so long, or when nothing is left to do."""
        self._is_enough, self._limit = is_enough, self._now + seconds
        previous = clock.current.set(self)
        try:
            self.give_way(self._callers_turn)
        finally:
            self._limit = -math.inf  # after Ctrl-C, the processes stop at their next wait
            clock.current.reset(previous)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def give_way(self, own: threading.Semaphore | None) -> None:
        """Lets events happen up to the next turn, and returns once it is the caller's `own` again."""
        try:
            turn = self._next_turn()
        except Exception as error:
            turn, self._failure = self._callers_turn, error
        if turn is not own:
            turn.release()
            if own:
                own.acquire()

    def _next_turn(self) -> threading.Semaphore:
        while self._events and self._events[0][0] <= self._limit and not self._is_enough():
            self._now, _, event = heapq.heappop(self._events)
            if isinstance(turn := event(), threading.Semaphore):
                return turn
        return self._callers_turn


def own_process() -> Process[Any]:
    return _own.get()


def sleep(seconds: float) -> None:
    """The calling process is busy for so long."""
    own_process().wait(seconds)
