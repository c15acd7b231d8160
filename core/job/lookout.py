"""Stops a worker whose job looks for a file that the owner has and did not send: it would train another model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.project.folder import relative
from gradwire.core.project.withheld import FILE_NAME, Withheld, spellings
from gradwire.core.text import command_line, printable

_IN_A_WORKER = ("model", "loss", "optimizer", "transform", "metrics", "after_step")
# Modules that go through every folder from which Python imports, and so through the job's.
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "importlib_metadata", "pkg_resources")
_NOT_LOOKING = {"resolve", "realpath", "makedirs", "mkdir"}  # these pass over a path, whether or not it is there
_SEARCHING = {"glob", "rglob", "iglob", "_iglob", "select_wildcard", "select_recursive"}  # judged by their pattern
_LOOKOUTS: dict[Path, Lookout] = {}


class NotSent(BaseException):
    """No Exception, so that neither the job's `except` nor a worker's second try at the batch passes over it."""


@contextlib.contextmanager
def ending_if_not_sent() -> Iterator[None]:
    """Around all of a worker's work."""
    try:
        yield
    except NotSent as error:
        raise UsageError(str(error)) from None


class Lookout:
    def __init__(self, folder: Path, withheld: Withheld, is_script: bool) -> None:
        self._folder, self._withheld, self._is_script = folder, withheld, is_script
        self._missed: NotSent | None = None

    @classmethod
    def start(cls, folder: Path, is_script: bool = False) -> Lookout | None:
        """None unless the folder's files were sent from elsewhere."""
        if not (folder / FILE_NAME).is_file():
            return None
        _listen()
        _LOOKOUTS[folder] = cls(folder, Withheld.decode((folder / FILE_NAME).read_bytes()), is_script)
        return _LOOKOUTS[folder]

    @staticmethod
    def stop(folder: Path) -> None:
        _LOOKOUTS.pop(folder, None)

    def check(self) -> None:
        """Again, since a bare `except` or a thread of the job's may have swallowed it."""
        if self._missed:
            raise self._missed

    def guarding(self, job: Job) -> Job:
        """With a check after each of its functions, and so before any gradient is sent."""

        def checked(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function, updated=())
            def call(*arguments: Any, **keywords: Any) -> Any:
                try:
                    result = function(*arguments, **keywords)
                finally:
                    self.check()
                if function is job.model and job.loss is None:
                    with contextlib.suppress(
                        AttributeError, RuntimeError
                    ):  # no model, or TorchScript, which has no hooks
                        result.register_forward_hook(_check_all)
                return result

            return call

        self.check()
        functions: dict[str, Any] = {name: checked(each) for name in _IN_A_WORKER if (each := getattr(job, name))}
        return dataclasses.replace(job, **functions)

    def look_at(self, path: Path) -> None:
        name = next((name for name in spellings(path, self._folder) if self._withheld.may_have(name)), None)
        if name and not _exists(path) and self._is_for_the_job(_NOT_LOOKING):
            self._miss(name)

    def search(self, pattern: Path, unless_in: set[str]) -> None:
        name = self._withheld.missed_by(relative(pattern, self._folder))
        if name and self._is_for_the_job(unless_in):
            self._miss(name)

    def import_(self, module: str, is_found_nowhere: bool) -> None:
        """A file beside the job would have beaten an installed package. A plain folder would not."""
        stem = module.replace(".", "/")
        names = [name for name in (f"{stem}.py", f"{stem}/__init__.py") if not _exists(self._folder / name)]
        name = next(filter(self._withheld.has, names), None)
        if is_found_nowhere:
            name = self._withheld.missed_by(f"{stem}/**/*.py")
        importer = next((frame for frame in _callers() if not _is_standard(frame)), None)
        if name and importer and self._is_the_jobs(importer):
            self._miss(name)

    def _is_for_the_job(self, unless_in: set[str]) -> bool:
        """Not what Python looks at in order to import, nor what a library reads as it loads."""
        for frame in _callers():
            if self._is_the_jobs(frame):
                return True
            if _module_of(frame).startswith(_IMPORTING) or (frame.f_code.co_name in unless_in and _is_standard(frame)):
                return False
        return False

    def _is_the_jobs(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(f"{self._folder}{os.sep}")

    def _miss(self, name: str) -> None:
        is_sendable = not name.startswith(("/", "~", ".")) and "/." not in name
        remedy = (
            f"They send it with {command_line(['--ship', name])}"
            if is_sendable
            else "For --ship to send it, it must lie in the job's folder and be no dot-file"
        )
        whose = "script" if self._is_script else "job's code"
        for_data = (
            "if it is data, they name it with --data"
            if self._is_script
            else "if only the data needs it, they move that code into train()"
        )
        self._missed = self._missed or NotSent(
            printable(
                f"the {whose} looks for {name}, which the run's owner has and did not send, so this worker could "
                f"train another model. {remedy}; {for_data}"
            )
        )
        raise self._missed


def _check_all(*_: object) -> None:
    for lookout in list(_LOOKOUTS.values()):
        lookout.check()


def _look_at(path: Any) -> None:
    for lookout in list(_LOOKOUTS.values()) if isinstance(path, str | bytes | os.PathLike) else ():
        lookout.look_at(Path(os.path.normpath(Path(os.fsdecode(path)).absolute())))


def _search(folder: Any, pattern: Any, unless_in: set[str]) -> None:
    for lookout in list(_LOOKOUTS.values()) if isinstance(folder, str | bytes | os.PathLike) else ():
        lookout.search(Path(os.fsdecode(folder), os.fsdecode(pattern)), unless_in)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _LOOKOUTS:
        return
    match event, arguments:
        case "open", (path, _, flags) if not flags & os.O_CREAT:
            _look_at(path)
        case "os.listdir" | "os.scandir", (folder,):
            _search(folder or ".", "*", _SEARCHING)
        case "glob.glob/2", (pattern, _, folder, _):
            _search(folder or ".", pattern, set())


class _Finder:
    def __init__(self, is_last: bool) -> None:
        self._is_last = is_last

    def find_spec(self, module: str, *_: object) -> None:
        for lookout in list(_LOOKOUTS.values()):
            lookout.import_(module, self._is_last)


@functools.cache
def _listen() -> None:
    """Once, since Python cannot remove an audit hook. It has no event for asking whether a file is there."""
    sys.addaudithook(_hear)
    sys.meta_path[:] = [_Finder(is_last=False), *sys.meta_path, _Finder(is_last=True)]
    for owner, names in ((os, "stat access"), (os.path, "exists lexists isfile isdir"), (Path, "stat")):
        for name in names.split():
            _announce(owner, name, lambda path, *_, **__: _look_at(path))
    _announce(Path, "glob", lambda folder, pattern, **_: _search(folder, pattern, {"rglob"}))
    _announce(Path, "rglob", lambda folder, pattern, **_: _search(folder, f"**/{pattern}", set()))


def _announce(owner: object, name: str, tell: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def announced(*arguments: Any, **keywords: Any) -> Any:
        if _LOOKOUTS and arguments:
            tell(*arguments, **keywords)
        return original(*arguments, **keywords)

    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in abilities:  # shutil asks these by the function
            abilities.add(announced)
    setattr(owner, name, announced)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _is_standard(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] in sys.stdlib_module_names


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _exists(path: Path) -> bool:
    """By a call that is not announced."""
    try:
        os.lstat(path)
    except (OSError, ValueError):
        return False
    return True
