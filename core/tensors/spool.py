"""Bytes that wait on disk, for models of which one more copy in memory would matter."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import platformdirs

from gradwire.core.tensors.raw import Buffer

LARGE_WEIGHTS = 1 << 25  # from here on, memory is saved at the cost of some time
PART_BYTES = 2**22  # of a model that travels whole, in one message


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
        self._folder, self._lock, self.size = folder, threading.Lock(), 0
        self._file: IO[bytes] | None = None

    def put(self, data: Buffer) -> Chunk:
        with self._lock, contextlib.suppress(OSError):
            if self._folder and self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder(), buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._file and self._file.seek(self.size) == self.size and self._file.write(data) == len(data):
                self.size += len(data)
                return Spooled(self, self.size - len(data), len(data))
        return bytes(data)

    def read(self, start: int, size: int) -> bytes:
        assert self._file
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def scratch_folder() -> Path:
    """For a process with no run folder. The system's temporary folder is often in memory."""
    return platformdirs.user_cache_path("gradwire", appauthor=False, ensure_exists=True)


def spool_for(size: int) -> Spool:
    """For so many bytes of weights."""
    return Spool(scratch_folder if is_large(size // 4) else None)


def kept_for_upload(tensors: Iterable[Buffer], size: int) -> list[Chunk]:
    """Copies, in parts. Each of the tensors is let go before the next is read."""
    spool = spool_for(size)
    return [spool.put(part) for part in parts_of(tensors)]


def parts_of(tensors: Iterable[Buffer]) -> Iterator[memoryview]:
    """Each lies within one tensor."""
    for tensor in (memoryview(each) for each in tensors):
        for start in range(0, len(tensor), PART_BYTES):
            yield tensor[start : start + PART_BYTES]


def bytes_in(chunk: Chunk) -> Buffer:
    return chunk.spool.read(chunk.start, chunk.size) if isinstance(chunk, Spooled) else chunk


def pieces_in(chunk: Chunk, size: int) -> Iterator[Buffer]:
    """One on disk is read by so many bytes, since it may be on its way to many peers at once."""
    if not isinstance(chunk, Spooled):
        return iter([chunk])
    return (chunk.spool.read(chunk.start + at, min(size, chunk.size - at)) for at in range(0, chunk.size, size))
