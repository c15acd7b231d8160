"""The data that an owner names with --data, each file known by its content."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradwire.core.errors import UsageError
from gradwire.core.project.credentials import has_secret_name
from gradwire.core.project.folder import relative, with_home

MAX_DATA_FILES = 50_000
_READ_BYTES = 2**20


@dataclass(frozen=True)
class DataFile:
    name: str  # where the script finds it on another machine
    path: Path
    size: int
    digest: str


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def data_places(typed: Sequence[str], folder: Path) -> dict[str, Path]:
    """By the names that they get beside the script. Its code may reach them from its own folder or from this one."""
    places: dict[str, Path] = {}
    for text in typed:
        found = [Path(os.path.normpath(base / with_home(text))) for base in (Path.cwd(), folder)]
        if (path := next(filter(Path.exists, found), None)) is None:
            raise UsageError(f"--data {text}: no such file or folder, here or in the script's folder, {folder}")
        if folder.is_relative_to(path):
            raise UsageError(f"--data {text} holds the script itself: name the data's own files or folder")
        for name in [relative(path, base) for base in (folder, Path.cwd()) if path.is_relative_to(base)] or [path.name]:
            if places.setdefault(name, path) != path:
                raise UsageError(f"--data {text} and {places[name]} would both be {name} on another machine")
    return places


def data_files(places: dict[str, Path], may_send: Callable[[str, Path], bool]) -> list[DataFile]:
    """Of a folder, all but dot-files and what is named like a secret."""
    found: dict[str, Path] = {}
    for name, place in places.items():
        found |= {name: place} if place.is_file() else dict(_files_in(name, place))
    found = {name: path for name, path in found.items() if may_send(name, path)}
    if len(found) > MAX_DATA_FILES:
        raise UsageError(
            f"--data names {len(found)} files, and at most {MAX_DATA_FILES} are sent: pack them into fewer"
        )
    try:
        digests = {path: file_digest(path) for path in set(found.values())}
        return [DataFile(name, path, path.stat().st_size, digests[path]) for name, path in sorted(found.items())]
    except OSError as error:
        raise UsageError(f"--data: cannot read {error.filename}: {error.strerror}") from None


def _files_in(name: str, place: Path) -> Iterator[tuple[str, Path]]:
    for path in place.rglob("*"):
        inside, target = relative(path, place), path.resolve().name  # a link is judged by what it leads to as well
        is_hidden = any(part.startswith(".") for part in (*inside.split("/"), target))
        if path.is_file() and not is_hidden and not has_secret_name(inside) and not has_secret_name(target):
            yield f"{name}/{inside}", path
