"""The owner's data in the user's cache folder: each file once, under the hash of its content."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.project.data_files import file_digest
from gradwire.core.records import Transfer
from gradwire.core.settings.declared import Settings
from gradwire.core.text import format_bytes, printable
from gradwire.monitor.terminal import Terminal
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Received
from gradwire.protocol.messages import DataEntry
from gradwire.worker.connection import Connection

_CHECKED_AT = 10**9  # the time of last change that a checked file is given, so that any write to it shows
_MOST_REQUESTS = 256


def fetch_data(entries: Sequence[DataEntry], cache: Path, folder: Path, settings: Settings) -> None:
    """Afterwards the files are in `folder`, under their names."""
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(cache / ".lock"):  # other workers of this machine share it
            missing = list({each.digest: each for each in entries if not _is_cached(cache / each.digest)}.values())
            if missing:
                download = _Download(settings, missing, cache)
                with Terminal(settings.log) as terminal, terminal.following_transfers(download.transfers):
                    download.run()
            for entry in entries:
                _place(cache / entry.digest, folder, entry.name)
    except OSError as error:
        raise GradwireError(f"cannot store the run's data in {cache}: {error}") from None


def _is_cached(path: Path) -> bool:
    """A script may have written to its data."""
    if path.exists() and round(path.stat().st_mtime) != _CHECKED_AT:
        _mark_checked(path) if file_digest(path) == path.name else path.unlink()
    return path.exists()


def _mark_checked(path: Path) -> None:
    os.utime(path, (_CHECKED_AT, _CHECKED_AT))


def _place(cached: Path, folder: Path, name: str) -> None:
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder):
        raise GradwireError(f"{path} leads out of the cache folder; remove {folder}")
    if not (path.exists() and path.samefile(cached)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.hardlink_to(cached)


class _Download(Connection):
    """What has arrived stays in a `.part` file, so a broken connection or a new process goes on from there."""

    def __init__(self, settings: Settings, wanted: Sequence[DataEntry], cache: Path) -> None:
        super().__init__(settings)
        self._left, self._cache = deque(wanted), cache
        self._total, self._done = sum(each.size for each in wanted), sum(map(self._arrived, wanted))
        self._requests: Iterator[tuple[DataEntry, int]] = iter(())
        self._asked: deque[tuple[DataEntry, int]] = deque()
        self._asked_bytes = 0
        if (free := shutil.disk_usage(cache).free) < self._total - self._done:
            needed = format_bytes(self._total - self._done)
            raise UsageError(f"the run's data takes {needed}, and the disk of {cache} has {format_bytes(free)} free")

    def transfers(self) -> list[Transfer]:
        return [Transfer("fetching the data", self._done, self._total)]

    def run(self) -> None:
        self._keep_whole_files()
        with self.connected() if self._left else contextlib.nullcontext():
            while self._left:
                with self.distrusting():
                    self._wait()

    def _on_message(self, received: Received) -> None:
        match message := received.message:
            case messages.Offer() if not self._asked:
                self._link.raise_limit(received.peer, limits.payload_limit(limits.DATA_PIECE_BYTES))
                step = limits.DATA_PIECE_BYTES
                self._requests = (
                    (each, at) for each in list(self._left) for at in range(self._arrived(each), each.size, step)
                )
                self._ask(received.peer)
            case messages.DataPiece():
                self._take(message, received.body)
                self._ask(received.peer)
            case messages.End():
                raise GradwireError(f"the run has {printable(message.status)} before its data was here")

    def _on_lost(self, reason: str) -> None:
        self._asked, self._asked_bytes = deque(), 0
        self._begin_waiting()
        super()._on_lost(reason)

    def _ask(self, peer: int) -> None:
        while self._asked_bytes < limits.DATA_WINDOW_BYTES and len(self._asked) < _MOST_REQUESTS:
            if (request := next(self._requests, None)) is None:
                return
            self._asked.append(request)
            self._asked_bytes += _size_of(*request)
            self._link.send(peer, messages.WantData(request[0].digest, request[1]))

    def _take(self, piece: messages.DataPiece, body: memoryview) -> None:
        entry, offset = self._asked.popleft() if self._asked else (None, 0)
        if entry is None or (piece.digest, piece.offset, len(body)) != (entry.digest, offset, _size_of(entry, offset)):
            raise PeerError("it sends a piece of data that was not asked for")
        with self._part(entry).open("ab") as file:
            file.write(body)
        self._asked_bytes, self._done = self._asked_bytes - len(body), self._done + len(body)
        self._keep_whole_files()

    def _keep_whole_files(self) -> None:
        while self._left and self._arrived(self._left[0]) >= self._left[0].size:
            entry = self._left.popleft()
            (part := self._part(entry)).touch()
            if file_digest(part) != entry.digest:
                part.unlink()
                raise GradwireError(
                    f"{printable(entry.name)} has changed on its owner's machine since the run began, or was damaged "
                    "on this one. Run this again to fetch it anew"
                )
            _mark_checked(part)
            part.replace(self._cache / entry.digest)

    def _part(self, entry: DataEntry) -> Path:
        return self._cache / f"{entry.digest}.part"

    def _arrived(self, entry: DataEntry) -> int:
        return part.stat().st_size if (part := self._part(entry)).exists() else 0


def _size_of(entry: DataEntry, offset: int) -> int:
    return min(limits.DATA_PIECE_BYTES, entry.size - offset)
