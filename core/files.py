"""Reading text as users save it, and writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

PARTIAL_SUFFIX = ".partial"
_PAUSES_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0)  # a virus scanner or `status` is done by then


class InUseError(PermissionError):
    """A file cannot be replaced, moved or removed."""


def patiently(change: Callable[[], T], path: Path) -> T:
    """Windows, and its shares on any system, refuse to replace, move or remove a file while a program has it open."""
    pauses = list(_PAUSES_SECONDS)
    while True:
        try:
            return change()
        except PermissionError as error:
            if not pauses:
                raise InUseError(error.errno, "open in another program, or protected", str(path)) from error
        time.sleep(pauses.pop(0))


def remove(path: Path) -> None:
    patiently(lambda: path.unlink(missing_ok=True), path)


def remove_if_free(path: Path) -> None:
    """For a file that only takes up room."""
    with contextlib.suppress(PermissionError):
        path.unlink(missing_ok=True)


def read_text(path: Path, limit: int = -1) -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with any line endings. Raises OSError or UnicodeError."""
    with path.expanduser().open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
        return text.read(limit)


@contextlib.contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yields a path to write. It takes the place of `path` only once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        remove(partial)
        partial.touch(0o600 if is_private else 0o666)
        mode = partial.stat().st_mode  # by the umask; some writers replace the file with one of their own
        yield partial
        if partial.stat().st_mode != mode:
            partial.chmod(mode)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        patiently(lambda: partial.replace(path), path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Strict JSON: msgspec writes NaN and infinity as null."""
    with replacing(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def write_private(path: Path, text: str) -> None:
    with replacing(path, is_private=True) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # another thread may be replacing it
            total += path.stat().st_size if path.is_file() else 0
    return total
