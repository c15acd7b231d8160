"""Bytes that wait on disk, for models of which one more copy in memory would matter."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gradwire.core.tensors.raw import Buffer

LARGE_WEIGHTS = 1 << 25  # from here on, memory is saved at the cost of some time


def is_large(weights: int) -> bool:
    return weights >= LARGE_WEIGHTS


@dataclass(frozen=True)
class Spooled:
    spool: Spool
    start: int
    size: int

    def __len__(self) -> int:
        return self.size


Chunk = Buffer | Spooled


class Spool:
    """A file with no name, which goes when nothing refers to its bytes any more. Safe from any thread."""

    def __init__(self, folder: Callable[[], Path] | None) -> None:
        """With no folder, or no room in it, it keeps copies in memory."""
        self._folder, self._lock, self._end = folder, threading.Lock(), 0
        self._file: IO[bytes] | None = None

    def put(self, data: Buffer) -> Chunk:
        with self._lock, contextlib.suppress(OSError):
            if self._folder and self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder(), buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._file and self._file.seek(self._end) == self._end and self._file.write(data) == len(data):
                self._end += len(data)
                return Spooled(self, self._end - len(data), len(data))
        return bytes(data)

    def read(self, start: int, size: int) -> bytes:
        assert self._file
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def bytes_in(chunk: Chunk) -> Buffer:
    return chunk.spool.read(chunk.start, chunk.size) if isinstance(chunk, Spooled) else chunk
