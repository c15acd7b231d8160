"""Where each copy of a script keeps its framework's checkpoints, and which of them it resumes from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

_PREFIX = "copy-"


def own_folder(folder: Any, index: int) -> str:
    return f"{folder}/{_PREFIX}{index}" if index else str(folder)  # it may be a URL


@contextlib.contextmanager
def own_checkpoint(
    folder: Path, find: Callable[[Path], str | None], index: int | None
) -> Iterator[tuple[str | None, int | None]]:
    """What `find` gives in this copy's folder, if anything, and the copy's index.

    A copy that was started with no index takes the first checkpoint that no other copy on this disk has taken.
    """
    numbered = (path.name.removeprefix(_PREFIX) for path in folder.glob(f"{_PREFIX}*"))
    indices = [0, *sorted(int(number) for number in numbered if number.isdecimal())]
    places = {each: Path(own_folder(folder, each)) for each in indices}
    found = {each: path for each, place in places.items() if place.is_dir() and (path := find(place))}
    if index is not None or not found.keys() - {0}:
        yield found.get(index or 0), index
        return
    with contextlib.ExitStack() as claim:
        for each in found:
            with contextlib.suppress(filelock.Timeout):
                claim.enter_context(filelock.FileLock(places[each] / ".gradwire.lock", timeout=0))
                index = each
                break
        yield None if index is None else found[index], index or None  # many may have been given the first copy's


def namesake_of(path: Path) -> Callable[[Path], str | None]:
    return lambda folder: str(folder / path.name) if (folder / path.name).exists() else None
