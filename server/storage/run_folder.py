"""The run folder: where it is, who holds it, what it remembers and whether there is room in it."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import Any

import filelock
import msgspec

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.files import PARTIAL_SUFFIX, folder_bytes, remove_if_free, write_json
from gradwire.core.text import format_bytes
from gradwire.server.storage.manifest import RUN_FORMAT, Manifest

SUMMARY_FORMAT = 1
LOCK_FILE = ".lock"
_RUNS = Path("runs")
_RUN_FILES = ("run.json", "summary.json", "model.pt", "best.pt", "adapter", "metrics.jsonl", "checkpoints")
_SPARE_BYTES = 2**20  # for the summary and the last metrics


def choose_folder(out: str | None, job_name: str, resume: bool, parent: Path = _RUNS) -> Path:
    if out:
        return Path(out).expanduser()
    pattern = re.compile(re.escape(job_name) + r"-(\d+)")
    taken = [int(match[1]) for path in parent.glob("*") if (match := pattern.fullmatch(path.name))]
    return parent / f"{job_name}-{max(taken) + (not resume) if taken else 1}"


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode((folder / "summary.json").read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError):
        return None


def read_manifest(folder: Path) -> Manifest:
    """Raises OSError or msgspec.DecodeError, and UsageError for a later format."""
    path = folder / "run.json"
    content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    if content.get("format") not in range(1, RUN_FORMAT + 1):
        raise UsageError(f"{path} has format {content.get('format')}, and this gradwire reads {RUN_FORMAT}")
    return msgspec.convert(content, Manifest)


def is_served(folder: Path) -> bool:
    try:
        with _lock_of(folder):
            return False
    except filelock.Timeout:
        return True


class RunFolder:
    def __init__(self, out: str | None, job_name: str, resume: bool, parent: Path = _RUNS) -> None:
        """Makes nothing yet, so that a mistake in the job leaves no empty folder behind."""
        self.path = choose_folder(out, job_name, resume, parent)
        self.manifest: Manifest | None = None
        self._numbered_as = None if out or resume else job_name
        self._lock: filelock.BaseFileLock | None = None
        if self.path.is_file():
            raise UsageError(f"--out {self.path} is a file, not a folder")
        if self._holds_a_run():
            self._acquire()
            try:
                self.manifest = self._read_manifest(resume)
            except GradwireError:
                self.close()
                raise

    def create(self) -> None:
        try:
            while self._numbered_as and not _make_new(self.path):  # another run took this number meanwhile
                self.path = choose_folder(None, self._numbered_as, resume=False, parent=self.path.parent)
            self.path.mkdir(parents=True, exist_ok=True)
            if self._lock is None:
                self._acquire()
                if self._holds_a_run():
                    raise GradwireError(f"another server has just used {self.path}")
            for pattern in (f"*{PARTIAL_SUFFIX}", f"checkpoints/*{PARTIAL_SUFFIX}", "checkpoints/.tmp*"):
                for leftover in self.path.glob(pattern):
                    remove_if_free(leftover)
        except OSError as error:
            raise UsageError(f"cannot use the run folder {self.path}: {error}") from None

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def begin_attempt(self, manifest: Manifest) -> None:
        manifest.count_attempt()
        self.manifest = manifest
        self.save_manifest()

    def save_manifest(self) -> None:
        write_json(self.path / "run.json", self.manifest)

    def check_room(self, more_bytes: int, cap: int | None, what: str) -> None:
        existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if more_bytes + _SPARE_BYTES > free:
            raise GradwireError(f"{what} needs {format_bytes(more_bytes)}, and the disk has {format_bytes(free)} free")
        if cap is not None and (total := folder_bytes(self.path) + more_bytes) > cap:
            raise GradwireError(
                f"{what} takes the folder to {format_bytes(total)}, past --max-disk {format_bytes(cap)}"
            )

    def _holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in _RUN_FILES)

    def _acquire(self) -> None:
        lock = _lock_of(self.path)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise GradwireError(f"another server is using the run folder {self.path}") from None
        except OSError as error:
            raise UsageError(f"cannot use the run folder {self.path}: {error}") from None
        self._lock = lock

    def _read_manifest(self, resume: bool) -> Manifest:
        if not resume:
            raise UsageError(f"{self.path} already holds a run: go on with --resume, or name another --out")
        try:
            return read_manifest(self.path)
        except (OSError, msgspec.DecodeError) as error:
            path = self.path / "run.json"
            raise UsageError(f"cannot resume from {path}: {error}; --init-from can still use its weights") from None


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / LOCK_FILE, timeout=0, thread_local=False, mode=folder.stat().st_mode & 0o666)


def _make_new(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True
