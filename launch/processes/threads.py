"""Torch's CPU threads, set for a while."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class _CpuThreads:
    """Calls from several threads overlap in any order, so each puts back the count from before the first."""

    def __init__(self) -> None:
        self._lock, self._holders, self._original = threading.Lock(), 0, 1

    @contextlib.contextmanager
    def __call__(self, count: int | None) -> Iterator[None]:
        with self._lock:
            self._original = self._original if self._holders else torch.get_num_threads()
            self._holders += 1
        try:
            if count:
                torch.set_num_threads(count)
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if count or not self._holders:
                    torch.set_num_threads(self._original)


cpu_threads = _CpuThreads()
