"""Noticing that this process did not run for a while, as when a laptop's lid is shut."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

_TICK_SECONDS = 0.5
_ASLEEP_SECONDS = 2.0


class SleepWatch:
    def __init__(self) -> None:
        self.woke_at = 0.0  # by the wall clock, which unlike the monotonic one runs on during a suspend

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def tick() -> None:
            last = time.time()
            while not is_over.wait(_TICK_SECONDS):
                last, before = time.time(), last
                self.woke_at = last if last - before > _ASLEEP_SECONDS else self.woke_at

        is_over = threading.Event()
        threading.Thread(target=tick, name="gradwire-sleep", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
