"""How long an epoch of a script is. Copies of one script take as many epochs, so that tells how far each has come."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from gradwire.worker.script.watching.hooks import ProcessHook

_FOR = re.compile(r"\bfor\b.+\bin\b")
_COUNTS_STEPS = re.compile(r"\b(range|islice|cycle|next)\(")


class EpochWatch:
    def __init__(self, before: Callable[[DataLoader[Any]], None]) -> None:
        """`before` hears of each loader that the loop's thread is about to go through."""
        self._before = before
        self._thread = threading.current_thread()
        self._passes: list[tuple[weakref.ref[Any], int]] = []

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return _HOOK.telling(self)

    @property
    def batches(self) -> int:
        """Of the DataLoader that a `for` statement is going through now. 0 if there is none."""
        return next((length for iterator, length in reversed(self._passes) if iterator() is not None), 0)

    def note_opening(self, loader: DataLoader[Any]) -> None:
        if threading.current_thread() is self._thread:
            self._before(loader)

    def note(self, loader: DataLoader[Any], iterator: Any) -> None:
        if threading.current_thread() is self._thread and _is_in_for_statement():
            with contextlib.suppress(TypeError, NotImplementedError):  # a stream has no length
                self._passes = [*self._passes[-3:], (weakref.ref(iterator), len(loader))]


def _is_in_for_statement() -> bool:
    """Generators such as tqdm's stand between the statement and the loader."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_flags & inspect.CO_GENERATOR):
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return bool(_FOR.search(line)) and not _COUNTS_STEPS.search(line)


@contextlib.contextmanager
def _hook_in_torch() -> Iterator[None]:
    own = DataLoader.__iter__

    @functools.wraps(own)
    def watched(loader: DataLoader[Any]) -> Any:
        for watch in _HOOK.listeners:
            watch.note_opening(loader)
        iterator = own(loader)
        for watch in _HOOK.listeners:
            watch.note(loader, iterator)
        return iterator

    DataLoader.__iter__ = watched  # type: ignore[method-assign]
    try:
        yield
    finally:
        if DataLoader.__iter__ is watched:
            DataLoader.__iter__ = own  # type: ignore[method-assign]


_HOOK = ProcessHook[EpochWatch](_hook_in_torch)
