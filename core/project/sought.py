"""The files that a worker's code reads, names or searches for, as far as the owner's machine can foresee."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.core.project.folder import with_home
from gradwire.core.project.modules import is_installed
from gradwire.core.project.reach import Reached

_GLOBS = {"glob", "iglob", "rglob"}
_LISTINGS = {"listdir", "scandir", "iterdir", "walk"}
_MAX_NAME_LENGTH = 200
_MAX_MATCHES = 100  # more are data


@dataclass
class Sought:
    files: set[Path] = field(default_factory=set)
    searches: set[Path] = field(default_factory=set)  # patterns


def find_sought(folder: Path, code: Mapping[Path, Reached], opened: Iterable[str]) -> Sought:
    """`opened` is what the job was seen to read as it built its model. The loss has not run, so its code is read."""
    sought, near = Sought(), (folder, folder.parent, Path.cwd())
    candidates = [path for path in map(Path, opened) if any(_is_plainly_in(path, place) for place in near)]
    for module, reached in code.items():
        texts = [with_home(text) for text in reached.texts if _may_be_a_path(text)]
        starts = {module.parent, folder, Path.cwd()}
        folders = starts | {start / text for start in starts for text in texts if _is_folder(start / text)}
        folders = {place for place in map(_normal, folders) if place in starts or place.is_relative_to(folder)}
        candidates += [place / text for place in {*folders, folder.parent} for text in texts]
        candidates += [place / text.lstrip("/") for place in folders for text in texts]  # the end of an f-string
        patterns = [text.lstrip("/") for text in texts if "*" in text or "?" in text] if reached.words & _GLOBS else []
        for pattern in patterns:
            for place in folders:
                sought.searches |= {place / pattern, *([place / "**" / pattern] if "rglob" in reached.words else [])}
                candidates += _few_matches(place, pattern)
        if reached.words & _LISTINGS:
            sought.searches |= {place / "*" for place in folders}
    for path in map(_normal, candidates):
        with contextlib.suppress(OSError):
            if path.is_file() and path.suffix != ".pyc" and not is_installed(path) and os.access(path, os.R_OK):
                sought.files.add(path)
    return sought


def _is_plainly_in(path: Path, folder: Path) -> bool:
    """Libraries keep their caches in dot-folders, and fill them on each machine by themselves."""
    return path.is_relative_to(folder) and not any(
        part.startswith(".") and part != ".." for part in path.relative_to(folder).parts[:-1]
    )


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path's raises for a text that is too long or a folder that is locked


def _few_matches(folder: Path, pattern: str) -> list[Path]:
    found = [] if "**" in pattern else glob.glob(pattern, root_dir=folder)  # noqa: PTH207 - it may be no valid pattern
    return [folder / name for name in found] if len(found) <= _MAX_MATCHES else []


def _may_be_a_path(text: str) -> bool:
    return 0 < len(text) <= _MAX_NAME_LENGTH and text.isprintable()


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
