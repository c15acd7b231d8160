"""Changes to other people's objects that last as long as a block."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of this one object. It stays if someone else has wrapped it meanwhile."""
    held = vars(owner)
    own = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        if held.get(name) is value:
            del held[name]
            held.update(own)


class ProcessHook(Generic[T]):
    """A hook of the whole process. It is in place while it has listeners, which may be loops on several threads."""

    def __init__(self, install: Callable[[], AbstractContextManager[object]]) -> None:
        self.listeners: tuple[T, ...] = ()
        self._install, self._installed, self._lock = install, contextlib.ExitStack(), threading.Lock()

    @contextlib.contextmanager
    def telling(self, listener: T) -> Iterator[None]:
        with self._lock:
            if not self.listeners:
                self._installed.enter_context(self._install())
            self.listeners += (listener,)
        try:
            yield
        finally:
            with self._lock:
                self.listeners = tuple(each for each in self.listeners if each is not listener)
                if not self.listeners:
                    self._installed.close()
