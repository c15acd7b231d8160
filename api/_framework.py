"""What the callbacks for training frameworks share."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from gradwire._checkpoints import own_checkpoint
from gradwire._join import checked_size, chosen_settings, given_index, joined
from gradwire.core.errors import UsageError
from gradwire.core.records import without_split
from gradwire.core.tensors.tree import first_length
from gradwire.worker.script.group.ranks import Ranks, has_ranks
from gradwire.worker.script.group.starting import AnyLoop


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
        self._loop: AnyLoop | None = None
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

    def _enter(self, model: nn.Module, optimizers: Any, schedulers: Any, length: float) -> None:
        steps = int(length) if 1 <= length <= 2**32 else None
        run = self._block.enter_context(
            joined(
                model, optimizers, schedulers, self._batch_size or 1, steps, self._settings, True, self._resumed_index
            )
        )
        self._loop, self._index = run._loop, run.index
        if self._loop:
            self._loop.reseed()  # set-up is over

    def _samples_in(self, batch: Any) -> int:
        """0 stands for the given `batch_size`."""
        return 0 if self._batch_size else first_length(batch)

    @contextlib.contextmanager
    def _resuming(self, folder: Path, find: Callable[[Path], str | None]) -> Iterator[str | None]:
        """This copy's own checkpoint, where the script names the first copy's."""
        ranks = Ranks() if has_ranks() else None  # which would else take those of different copies
        is_asked = not ranks or ranks.is_leader
        with own_checkpoint(folder, find, given_index()) if is_asked else contextlib.nullcontext() as found:
            path, self._resumed_index = ranks.from_leader(found, tuple[str | None, int | None]) if ranks else found  # type: ignore[misc]
            yield path

    def _report_validation(self, figures: Mapping[str, Any]) -> None:
        """A framework's names say that they are of validation, and ours need not."""
        named = {without_split(name): value for name, value in figures.items() if _is_number(value)}
        loss = "loss" if "loss" in named else next((name for name in named if "loss" in name), None)
        if self._loop and loss:
            self._loop.report_validation(named[loss], {name: named[name] for name in named if name != "loss"})
        elif self._loop and named:
            _warn_once("validation logs no loss, so the run does not hear of it")
        if self._loop:
            self._loop.meet()

    def _train_undivided(self, reason: str) -> None:
        _warn_once(f"this copy trains on all of its data, since {reason}")

    def _await_final_weights(self) -> None:
        """The server then waits for their validation."""
        if self._loop:
            self._loop.finish(will_validate=True)

    def _finish(self, is_early: bool = False) -> None:
        """Wait for the other loops and the final weights. If it `is_early`, they stop too."""
        if self._loop:
            self._loop.finish(is_early)
            self._loop = None
            self._block.close()
            self._has_finished = True

    def _leave(self, error: BaseException) -> None:
        """At once, as an error leaves a block."""
        self._loop = None
        with self._changes:
            self._block.__exit__(type(error), error, error.__traceback__)


def last_multiples(after: int, until: int, intervals: Iterable[Any]) -> list[int]:
    """Of each interval that is given, the last in that stretch."""
    return sorted({last for each in intervals if each and (last := until - until % math.ceil(each)) > after})


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("gradwire").warning("%s", text)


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
