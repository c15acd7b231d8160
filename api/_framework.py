"""What the callbacks for training frameworks share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from gradwire._checkpoints import own_checkpoint
from gradwire._join import checked_size, chosen_settings, given_index, joined
from gradwire.core.errors import UsageError
from gradwire.worker.script.loop import Loop


class FrameworkCallback:
    """A `join` block that a framework's hooks enter and leave.

    The framework's own base class is mixed in when a callback is made, so naming the class imports nothing.
    """

    _LIBRARIES: ClassVar[Mapping[str, str]]  # each module that may be the user's, and its base class
    _EXTRA: ClassVar[str]

    def __new__(cls, *_: Any, **__: Any) -> Any:
        names = [name for name in cls._LIBRARIES if sys.modules.get(name)] or _first_installed(cls._LIBRARIES)
        if not names:
            raise UsageError(
                f"{cls.__name__} needs {next(iter(cls._LIBRARIES)).partition('.')[0]}: "
                f"in gradwire's folder, run pip install '.[{cls._EXTRA}]'"
            )
        bases = [getattr(sys.modules[name], cls._LIBRARIES[name]) for name in names]
        own: type = cls
        return object.__new__(_mixed(own, *(base for base in bases if not issubclass(cls, base))))

    def __init__(self, *, batch_size: int | None = None, **settings: Any) -> None:
        chosen_settings(type(self).__name__, settings)
        self._batch_size, self._settings = None if batch_size is None else checked_size(batch_size), settings
        self._loop: Loop | None = None
        self._block = contextlib.ExitStack()
        self._changes = contextlib.ExitStack()  # to the framework's objects; they last until it has stopped
        self._index = 0
        self._resumed_index: int | None = None
        self._has_finished = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles its callbacks to start processes, and pickle cannot name the mixed class."""
        own = type(self).__bases__[0]
        idle = {"_loop": None, "_block": contextlib.ExitStack(), "_changes": contextlib.ExitStack()}
        return own.__new__, (own,), vars(self) | idle

    @property
    def _has_server(self) -> bool:
        return "server" in chosen_settings(type(self).__name__, self._settings)

    def _refuse_second_run(self, verb: str) -> None:
        if self._has_finished:
            raise UsageError(
                f"the run ended with the first {verb}(), so a second has none to join: train in one call, remove "
                f"the {type(self).__name__} to go on alone, or make a new one for a new run"
            )

    def _enter(self, model: nn.Module, optimizers: Any, steps_left: float) -> None:
        steps = int(steps_left) if 1 <= steps_left <= 2**32 else None
        run = self._block.enter_context(
            joined(model, optimizers, self._batch_size or 1, steps, self._settings, True, self._resumed_index)
        )
        self._loop, self._index = run._loop, run.index
        if self._loop:
            self._loop.reseed()  # set-up is over

    def _samples_in(self, batch: Any) -> int:
        """0 stands for the given `batch_size`."""
        return 0 if self._batch_size else _first_length(batch)

    @contextlib.contextmanager
    def _resuming(self, folder: Path, find: Callable[[Path], str | None]) -> Iterator[str | None]:
        """This copy's own checkpoint, where the script names the first copy's."""
        with own_checkpoint(folder, find, given_index()) as (path, self._resumed_index):
            yield path

    def _finish(self) -> None:
        """Wait for the other loops and the final weights."""
        if self._loop:
            self._loop = None
            self._block.close()
            self._has_finished = True

    def _leave(self, error: BaseException) -> None:
        """At once, as an error leaves a block."""
        self._loop = None
        with self._changes:
            self._block.__exit__(type(error), error, error.__traceback__)


@functools.cache
def _mixed(own: type, *bases: type) -> type:
    return type(own.__name__, (own, *bases), {"__module__": own.__module__, "__doc__": own.__doc__})


def _first_installed(names: Iterable[str]) -> list[str]:
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != name.partition(".")[0]:
                raise
        else:
            return [name]
    return []


def _first_length(batch: Any) -> int:
    """That of the first array, or list of texts, in a batch of any structure. 0 if it has none."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, list | tuple) and batch and all(isinstance(part, str) for part in batch):
        return len(batch)
    batch = vars(batch) if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__") else batch
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_first_length, parts)), 0)
