"""Which files and modules the job's code loads while it builds its model."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_RECORDING: ContextVar[Reads | None] = ContextVar("reads", default=None)


@dataclass
class Reads:
    files: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _listen()
        before, token = set(sys.modules), _RECORDING.set(self)
        try:
            yield
        finally:
            _RECORDING.reset(token)
            self.modules |= sys.modules.keys() - before

    def modules_in(self, folder: Path) -> Iterator[str]:
        """Those that importlib loads by a computed name are found only this way."""
        for name in self.modules:
            spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
            if spec and spec.origin and Path(spec.origin).is_relative_to(folder):
                yield name


@functools.cache
def _listen() -> None:
    """Python cannot remove such a hook, so there is one, which is idle between recordings."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not (reads := _RECORDING.get()):
            return
        path, _, flags = arguments
        if isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
            reads.files.add(str(Path(path).absolute()))

    sys.addaudithook(hear)
