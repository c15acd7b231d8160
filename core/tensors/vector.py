"""A long fp32 vector that is used span by span, so that it can lie on disk as well as on its device."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from gradwire.core.errors import GradwireError
from gradwire.core.tensors.checksum import BLOCK
from gradwire.core.tensors.raw import raw_bytes


class Vector:
    """It has no values until they are written."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._values = torch.empty(size, dtype=torch.float32, device=device)

    def read(self, span: slice) -> Tensor:
        """The result must not be changed, and lasts until the next call."""
        return self._values[span]

    def write(self, span: slice, values: Tensor) -> None:
        self._values[span] = values

    @contextlib.contextmanager
    def changing(self, span: slice) -> Iterator[Tensor]:
        yield self._values[span]


class VectorOnDisk(Vector):
    """The system keeps the file in its cache for as long as no program needs that memory."""

    def __init__(self, file: IO[bytes], folder: Path, device: torch.device) -> None:
        self._file, self._folder, self._device, self._lock = file, folder, device, threading.Lock()
        self._room = torch.empty(0, dtype=torch.float32, device="cpu")  # fresh ones would leave holes in the heap
        weakref.finalize(self, file.close)

    def read(self, span: slice) -> Tensor:
        if len(self._room) < (size := span.stop - span.start):
            self._room = self._room.new_empty(size + BLOCK)  # fragments differ by a block at most
        values = self._room[:size]
        with self._at(span):
            if len(values) and self._file.readinto(raw_bytes(values)) != values.nbytes:  # type: ignore[attr-defined]
                raise OSError("the file is shorter than what was written")
        return values.to(self._device)

    def write(self, span: slice, values: Tensor) -> None:
        with self._at(span):
            self._file.write(raw_bytes(values))
            self._file.flush()

    @contextlib.contextmanager
    def changing(self, span: slice) -> Iterator[Tensor]:
        yield (values := self.read(span))
        self.write(span, values)

    @contextlib.contextmanager
    def _at(self, span: slice) -> Iterator[None]:
        with self._lock:
            try:
                self._file.seek(4 * span.start)
                yield
            except OSError as error:
                raise GradwireError(f"cannot keep a copy of the weights in {self._folder}: {error}") from None


def new_vector(size: int, device: torch.device, folder: Callable[[], Path] | None) -> Vector:
    """On the device if there is no folder, or too little room in it."""
    with contextlib.suppress(OSError):
        if folder and shutil.disk_usage(path := folder()).free > 2 * 4 * size:
            return VectorOnDisk(tempfile.TemporaryFile(dir=path), path, device)
    return Vector(size, device)
