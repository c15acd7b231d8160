"""The files around a job, on its owner's machine, and which of them --ship and --no-ship mean."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.core.errors import UsageError

_MAX_ENTRIES = 20_000  # a tree of images would take minutes
_MAX_FOLDER_ENTRIES = 2000
NOT_THE_JOBS = ("__pycache__", ".git", ".venv")
RUN_OR_ENVIRONMENT_MARKS = {"run.json", "pyvenv.cfg", "conda-meta"}


@dataclass
class Tree:
    files: list[Path] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)  # folders that may hold anything
    apart: list[Path] = field(default_factory=list)  # run folders and environments

    @classmethod
    def of(cls, top: Path) -> Tree:
        """The nearest first, in case there are too many."""
        tree, waiting, room = cls(), deque([top]), _MAX_ENTRIES
        while waiting:
            folder, entries, most = waiting.popleft(), [], min(max(room, 0), _MAX_FOLDER_ENTRIES)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = [(entry.name, entry.is_dir()) for entry in itertools.islice(listing, most + 1)]
            room -= len(entries)
            if len(entries) > most:
                tree.unread.append(folder)
            elif folder != top and any(name in RUN_OR_ENVIRONMENT_MARKS for name, _ in entries):
                tree.apart.append(folder)
            else:
                for name, is_folder in sorted(entry for entry in entries if entry[0] not in NOT_THE_JOBS):
                    (waiting if is_folder else tree.files).append(folder / name)
        return tree


class Choice:
    """A path may start from the job's folder or from where it was typed."""

    def __init__(self, folder: Path, ship: Sequence[str], no_ship: Sequence[str], modules: Mapping[str, Path]) -> None:
        """`modules` are by the names under which they are sent, and may lie elsewhere."""
        self._folder = folder
        self.shipped: dict[str, Path] = {}
        self.named: set[str] = set()  # each on its own, with no wildcard or folder
        for pattern in ship:
            found = [modules[pattern]] if pattern in modules else list(self._matches(pattern))
            files = {
                next((name for name, path in modules.items() if path == file), None) or relative(file, folder): file
                for place in found
                for file in (place.rglob("*") if place.is_dir() else [place])
                if file.is_file() and "__pycache__" not in file.parts
                if file.is_relative_to(folder) or file in modules.values()
            }
            if not files:
                raise UsageError(f"--ship {pattern}: no such file inside the job's folder, {folder}")
            self.shipped |= files
            self.named |= {name for name, file in files.items() if file.name == Path(_plain(pattern)).name}
        self._patterns = [_plain(pattern) for pattern in no_ship]
        self._barred = {path.resolve() for pattern in no_ship for path in self._matches(pattern)}
        for given, pattern in zip(no_ship, self._patterns, strict=True):  # a slip here would give the file away
            if not (glob.has_magic(pattern) or any(self._matches(given)) or self._is_a_name(pattern, modules)):
                raise UsageError(f"--no-ship {given}: no such file, here or in the job's folder, {folder}")

    def bars(self, name: str, path: Path) -> bool:
        real = path.resolve()
        return not self._barred.isdisjoint([real, *real.parents]) or any(_fits(name, each) for each in self._patterns)

    def _matches(self, pattern: str) -> Iterator[Path]:
        plain = _plain(pattern)
        for base in (self._folder, Path.cwd()):
            found = glob.iglob(plain, root_dir=base, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern
            names = [plain] if (base / plain).exists() else found
            # The job's folder is known by its real path, and a file that is a link keeps its own name.
            for path in (Path(os.path.normpath(base / name)) for name in names):
                yield path if path.is_relative_to(self._folder) else path.parent.resolve() / path.name

    def _is_a_name(self, pattern: str, modules: Mapping[str, Path]) -> bool:
        names = (*modules, *(relative(file, self._folder) for file in Tree.of(self._folder).files))
        return any(_fits(name, pattern) for name in names)


def relative(path: Path | str, folder: Path | str) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on another drive
        return Path(path).as_posix()


def with_home(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 - Path's raises where "~name" is no user


def _plain(pattern: str) -> str:
    return Path(with_home(pattern.replace("\\", "/"))).as_posix()


def _fits(name: str, pattern: str) -> bool:
    """At any depth, and with all that is under it."""
    return fnmatch.fnmatch(f"/{name}/", f"*/{pattern}/*")
