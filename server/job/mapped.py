"""Building a model whose large weights lie in files, so that a server needs no memory for a base that it will drop."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gradwire.core.tensors.heap import give_back_freed_memory
from gradwire.core.tensors.raw import raw_bytes
from gradwire.core.tensors.spool import scratch_folder

_BYTES_IN_MEMORY = 2**25  # the first so many stay where they are, which spares small models all this
_LEAST_BYTES = 2**16  # of a parameter that is worth moving
_FILE_BYTES = 2**28  # each file takes one of the process's few handles
_ALIGNMENT = 2**12


class MappedWeights:
    """The values, and the random numbers that make them, are as ever. A file goes with the last of its tensors."""

    def __init__(self) -> None:
        self._maps: list[weakref.ref[mmap.mmap]] = []
        self._open: tuple[IO[bytes], mmap.mmap] | None = None
        self._last: weakref.ref[Tensor] | None = None
        self._thread, self._seen, self._end = threading.get_ident(), 0, 0

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Each parameter that this thread gives a module inside. With no room on disk, they stay in memory."""
        with register_module_parameter_registration_hook(self._note):
            try:
                yield
                self._move_last()
            finally:
                self._close()
                self.release()

    def release(self) -> None:
        """Give back the pages that have been used since. Other systems take them when they need them."""
        give_back_freed_memory() if self._maps else None
        for mapped in (each() for each in self._maps if hasattr(mmap, "MADV_DONTNEED")):
            if mapped is not None:
                mapped.madvise(mmap.MADV_DONTNEED)

    def _note(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        """The last one has its values by now, as a rule."""
        if threading.get_ident() == self._thread and _is_movable(parameter):
            self._move_last()
            self._seen += parameter.nbytes
            self._last = weakref.ref(parameter) if self._seen > _BYTES_IN_MEMORY else None

    def _move_last(self) -> None:
        parameter, self._last = self._last() if self._last else None, None
        if parameter is None or not _is_movable(parameter):
            return
        self.release()
        earlier = weakref.ref(parameter.untyped_storage())
        with contextlib.suppress(OSError):
            parameter.data = self._mapped(parameter.data)
        if (shared := earlier()) is not None:  # another tensor has the same memory, and a write to it must still count
            parameter.data = parameter.data.new_empty(0).set_(shared).view(parameter.shape)

    def _mapped(self, values: Tensor) -> Tensor:
        """Written before it is mapped into, so that a full disk is an error and no crash."""
        if self._open is None or self._end + values.nbytes > len(self._open[1]):
            self._begin_file(max(_FILE_BYTES, values.nbytes))
        assert self._open
        (file, mapped), start = self._open, self._end
        file.seek(start)
        file.write(raw_bytes(values))
        file.flush()
        self._end += -(-values.nbytes // _ALIGNMENT) * _ALIGNMENT
        return torch.frombuffer(mapped, dtype=values.dtype, count=values.numel(), offset=start).view(values.shape)

    def _begin_file(self, size: int) -> None:
        self._close()
        file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        file.truncate(size)
        self._open, self._end = (file, mmap.mmap(file.fileno(), size)), 0
        self._maps.append(weakref.ref(self._open[1]))

    def _close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            with contextlib.suppress(OSError):
                opened[0].close()


def _is_movable(parameter: Tensor) -> bool:
    """One whose memory is not torch's to resize is mapped already, as what transformers loads is."""
    is_plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.layout == torch.strided
    if not (is_plain and parameter.is_contiguous() and parameter.nbytes >= _LEAST_BYTES):
        return False
    storage = parameter.untyped_storage()
    return storage.resizable() and storage.nbytes() == parameter.nbytes
