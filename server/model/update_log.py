"""The recent updates of the view, each encoded once for all workers."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from gradwire.protocol.messages import Bookmark
from gradwire.server.model.requests import Publication

_MAX_BYTES = 2**26
_MIN_BYTES = 2**17
_MAX_ENTRIES = 1024
_MAX_NEEDED_PULLS = 3  # what is kept for a worker that is behind, in pulls
_MAX_NEEDED_ENTRIES = 2**16


@dataclass(frozen=True)
class LoggedUpdate:
    base: int
    base_checksum: int
    version: int
    publication: Publication
    included: dict[int, int]  # peer -> the id of its last push that this update includes
    bookmark: Bookmark | None
    bytes_before: int  # of all earlier entries, so that the cost of a replay is one subtraction

    @property
    def size(self) -> int:
        return len(self.publication.payload) + len(self.publication.buffer_bytes)


class UpdateLog:
    """A version is the number of the round after which it was published."""

    def __init__(self, version: int, checksum: int, pull_bytes: int, fragments: int) -> None:
        self.version = version
        self.checksum = checksum
        self._latest_sizes: deque[int] = deque(maxlen=fragments)
        self._needed_budget = _MAX_NEEDED_PULLS * pull_bytes + _MIN_BYTES
        self._budget = min(_MAX_BYTES, self._needed_budget)  # for updates that no worker is waiting for
        self._by_base: dict[int, LoggedUpdate] = {}
        self._edits: deque[tuple[int, int]] = deque(maxlen=_MAX_NEEDED_PULLS)  # the latest, as (base, bytes)
        self._bytes = 0

    @property
    def round_bytes(self) -> int:
        """Of the latest update of each fragment."""
        return sum(self._latest_sizes)

    def append(
        self,
        version: int,
        publication: Publication,
        included: dict[int, int],
        oldest_needed: int,
        bookmark: Bookmark | None = None,
    ) -> None:
        entry = LoggedUpdate(self.version, self.checksum, version, publication, included, bookmark, self._bytes)
        self._by_base[entry.base] = entry
        self.version, self.checksum = version, publication.checksum
        if publication.edit_step is not None:
            self._edits.append((entry.base, entry.size))
        else:
            if publication.fragment is None:
                self._latest_sizes.clear()
            self._latest_sizes.append(entry.size)
        self._bytes += entry.size
        while len(self._by_base) > 1:
            oldest = next(iter(self._by_base.values()))
            is_needed = oldest.base >= oldest_needed
            budget, entries = (self._needed_budget, _MAX_NEEDED_ENTRIES) if is_needed else (self._budget, _MAX_ENTRIES)
            if self._bytes - oldest.bytes_before <= budget and len(self._by_base) <= entries:
                break
            del self._by_base[oldest.base]

    def after(self, version: int) -> LoggedUpdate:
        return self._by_base[version]

    def replay_bytes(self, version: int) -> int | None:
        """What it takes to come from `version` to the latest; None if the log no longer reaches back."""
        if version == self.version:
            return 0
        return self._bytes - self._by_base[version].bytes_before if version in self._by_base else None

    def edit_bytes(self, version: int) -> int:
        """The part of `replay_bytes` that is edits. A load is as large as a pull, and must not cause one."""
        return sum(size for base, size in self._edits if base >= version)

    def knows(self, version: int, checksum: int) -> bool:
        if version == self.version:
            return checksum == self.checksum
        return version in self._by_base and self._by_base[version].base_checksum == checksum
