"""What of a job's folder goes to a Ray cluster."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.job.source import BUILT_IN, JobSource
from gradwire.core.project.credentials import has_secret_name, holds_secret
from gradwire.core.project.folder import NOT_THE_JOBS, RUN_OR_ENVIRONMENT_MARKS, Choice, Tree, relative
from gradwire.core.project.withheld import Withheld
from gradwire.core.settings.declared import Settings

_MAY_HOLD_SECRETS = ("", ".py", ".ipynb", ".sh", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt")
_MAX_SCANNED_BYTES = 10**6  # larger ones are data


def runtime_environment(source: JobSource, settings: Settings, secret_files: Iterable[str]) -> dict[str, Any]:
    if source.path is None or source.argument in BUILT_IN:
        return {}
    folder = source.path.parent
    apart, files = _contents(folder)
    private = list(_private(source.path, files, settings))
    if source.path in private:
        raise UsageError(
            f"Ray's nodes need {source.path.name}, which --no-ship names or which seems to hold a secret; "
            f"--ship {source.path.name} sends it with that"
        )
    kept_here = [*apart, *private, *(Path(name).expanduser().resolve() for name in secret_files)]
    patterns = [_pattern(path.relative_to(folder)) for path in kept_here if path.is_relative_to(folder)]
    return {"working_dir": str(folder), "excludes": [*NOT_THE_JOBS, *patterns]}


def shipped_argument(source: JobSource) -> str:
    """How a worker names the job. It starts in its copy of the folder."""
    return source.argument if source.path is None or source.argument in BUILT_IN else f"./{source.path.name}"


def withheld_from_ray(source: JobSource, settings: Settings) -> bytes | None:
    """For the workers' lookout. A file that Ray has sent is found, and then the lookout has nothing to say."""
    if source.path is None or source.argument in BUILT_IN:
        return None
    folder, withheld = source.path.parent, Withheld()
    withheld.add_names(relative(path, folder) for path in Tree.of(folder).files)  # Ray leaves out what .gitignore names
    private = set(_private(source.path, _contents(folder)[1], settings))
    private.discard(Path(settings.token or "").expanduser().resolve())  # gradwire's, and no file of the job
    withheld.add_files([relative(path, folder) for path in private])
    return withheld.encode()


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Run folders and environments, known by their contents since they may have any name, and the other files."""
    apart, others = [], []
    for parent, folders, files in os.walk(folder):
        if Path(parent) != folder and any(mark in files or mark in folders for mark in RUN_OR_ENVIRONMENT_MARKS):
            apart.append(Path(parent))
            folders.clear()
        else:
            others += [Path(parent, name) for name in files]
        folders[:] = [name for name in folders if name not in NOT_THE_JOBS]
    return apart, others


def _private(job: Path, files: Iterable[Path], settings: Settings) -> Iterator[Path]:
    choice = Choice(job.parent, settings.ship or (), settings.no_ship or (), {})
    for path in files:
        name = relative(path, job.parent)
        is_unnamed_secret = name not in choice.named and (
            (path != job and has_secret_name(name)) or _holds_secret(path)
        )
        if is_unnamed_secret or (settings.no_ship and choice.bars(name, path)):
            yield path


def _holds_secret(path: Path) -> bool:
    with contextlib.suppress(OSError):
        is_text = path.suffix in _MAY_HOLD_SECRETS and path.is_file() and path.stat().st_size <= _MAX_SCANNED_BYTES
        return is_text and holds_secret(path.name, path.read_bytes())
    return False


def _pattern(relative: Path) -> str:
    """In the syntax of .gitignore, matching this path alone."""
    return "/" + re.sub(r"([\\*?\[\] ])", r"\\\1", relative.as_posix())
