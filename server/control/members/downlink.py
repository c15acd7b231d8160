"""Bringing each worker's view up to date, by replay or by a pull, at the speed of its own link."""

from __future__ import annotations

from gradwire.core.events import Notice
from gradwire.core.records import Finding
from gradwire.core.text import format_rate
from gradwire.protocol.limits import PART_BYTES
from gradwire.protocol.messages import Arrived, Bookmark, Contents, Pull, Update, Want
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState
from gradwire.server.model.requests import CopyView, Publication, ViewCopy
from gradwire.server.model.update_log import UpdateLog

_MAX_COPIES = 2  # of the view, held for pulls under way
_MIN_WINDOW_BYTES = 2**16
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 600.0


class Downlink:
    def __init__(self, log: UpdateLog, pull_bytes: int, workers: Workers, outbox: Outbox) -> None:
        self._log, self._workers, self._outbox = log, workers, outbox
        self._pull_bytes = max(pull_bytes, _MIN_WINDOW_BYTES)
        self._copies: dict[int, ViewCopy] = {}  # by version
        self._is_copying = False
        self._broken: int | None = None  # the version of the last pull that broke

    @property
    def round_bytes(self) -> int:
        return self._log.round_bytes

    def place(self, worker: WorkerState, version: int | None, checksum: int) -> None:
        """At the version that it holds. It will pull if the log does not know that one, or if a pull costs less."""
        is_known = version is not None and self._log.knows(version, checksum)
        worker.cursor.version = version if is_known and self._is_worth_replaying(version) else None

    def note_caught_up(self, worker: WorkerState) -> None:
        worker.cursor.is_catching_up = False

    def is_current(self, worker: WorkerState) -> bool:
        return worker.cursor.version == self._log.version and worker.cursor.pulling is None

    def needs_pull(self, worker: WorkerState) -> bool:
        """After a pull it replays for as long as the log reaches: another pull would leave it just as far behind."""
        if worker.cursor.pulling is not None:
            return False
        if worker.cursor.is_catching_up and worker.cursor.version is not None:
            return self._log.replay_bytes(worker.cursor.version) is None
        return not self._is_worth_replaying(worker.cursor.version)

    def publish(
        self, version: int, publication: Publication, included: dict[int, int], bookmark: Bookmark | None
    ) -> None:
        served = (w.cursor for w in self._workers.all if not w.status.is_stalled and not w.status.is_spare)
        needed = (cursor.version for cursor in served if cursor.version is not None)
        self._log.append(version, publication, included, min(needed, default=self._log.version), bookmark)
        if self._broken is not None:
            self.release_copies()
        for peer in included.keys() & self._workers.by_peer.keys():
            self._workers.by_peer[peer].cursor.awaited = version

    def replay(self, worker: WorkerState) -> None:
        while worker.cursor.version is not None and worker.cursor.pulling is None and not self.is_current(worker):
            if sum(size for _, size in worker.cursor.in_transit) > self._pull_bytes:
                return
            entry = self._log.after(worker.cursor.version)
            sent, included = entry.publication, entry.included.get(worker.peer, 0)
            update = Update(
                base=entry.base,
                version=entry.version,
                checksum=sent.checksum,
                payload_bytes=len(sent.payload),
                buffers=sent.buffers,
                included=included,
                fragment=sent.fragment,
                is_echo=sent.is_echo and bool(included),
                edit_step=sent.edit_step,
                bookmark=entry.bookmark,
                kept=sent.kept,
            )
            self._outbox.send(worker.peer, update, (sent.payload, sent.buffer_bytes))
            worker.cursor.version = entry.version
            worker.cursor.in_transit.append((entry.version, entry.size))

    def start_pull(self, worker: WorkerState, now: float) -> None:
        """Joiners share a copy of the view. Until there is one to be had, a later call starts the pull."""
        if worker.cursor.is_catching_up and worker.cursor.version is not None:
            self._note_outrun(worker, now)
        worker.cursor.version = None
        if now < worker.cursor.next_pull_at:
            return
        usable = list(filter(self._is_worth_replaying, self._copies))
        version = self._broken if self._broken in usable else max(usable, default=None)
        if version is not None:
            self._outbox.send(worker.peer, Contents(version), [self._copies[version].digests])
            worker.cursor.version = worker.cursor.pulling = version
            worker.cursor.is_catching_up, worker.cursor.pull_bytes = True, None
            worker.cursor.in_transit.clear()
        elif not self._is_copying and len(self._copies) < _MAX_COPIES:
            self._is_copying = True
            self._outbox.add(CopyView())

    def take_copy(self, copy: ViewCopy) -> None:
        self._is_copying, self._copies[self._log.version] = False, copy

    def send_pull(self, worker: WorkerState, want: Want) -> None:
        if worker.cursor.pulling != want.version or worker.cursor.pull_bytes is not None:
            return
        copy = self._copies[want.version]
        tensors = sorted({index for index in want.tensors if index < len(copy.tensors)})
        left = worker.cursor.pull_bytes = sum(len(copy.tensors[index]) for index in tensors)
        part, size = list[int](), 0
        for index in tensors:
            part, size = [*part, index], size + len(copy.tensors[index])
            if PART_BYTES <= size < left:
                self._send_part(worker, want.version, part, left := left - size)
                part, size = [], 0
        self._send_part(worker, want.version, part, 0)

    def _send_part(self, worker: WorkerState, version: int, tensors: list[int], left: int) -> None:
        copy = self._copies[version]
        self._outbox.send(worker.peer, Pull(version, copy.checksum, tensors, left), [copy.tensors[i] for i in tensors])

    def arrived(self, worker: WorkerState, receipt: Arrived, now: float) -> None:
        if receipt.version >= worker.cursor.awaited > 0:
            worker.cursor.awaited = 0
            worker.timing.note_activity(now)
        if receipt.is_pull:
            self._broken = None if self._broken == worker.cursor.pulling else self._broken
            worker.cursor.pulling = None
            self.release_copies()
        while worker.cursor.in_transit and worker.cursor.in_transit[0][0] <= receipt.version:
            worker.cursor.in_transit.popleft()

    def note_left(self, worker: WorkerState) -> None:
        """The copy of a broken pull is kept, so that the worker needs only the rest if it comes back soon."""
        self._broken = self._broken if worker.cursor.pulling is None else worker.cursor.pulling
        self.release_copies()

    def release_copies(self) -> None:
        if self._copies:
            self._broken = self._broken if self._is_worth_replaying(self._broken) else None
            wanted = {self._broken, *(worker.cursor.pulling for worker in self._workers.all)}
            self._copies = {version: copy for version, copy in self._copies.items() if version in wanted}

    def _note_outrun(self, worker: WorkerState, now: float) -> None:
        """Pulls that cannot succeed take the server's link from the others, so they come ever more rarely."""
        worker.cursor.next_pull_at = now + min(
            _LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * (2**worker.cursor.times_outrun - 1)
        )
        worker.cursor.times_outrun = min(worker.cursor.times_outrun + 1, 10)
        link = f"link ({format_rate(rate)})" if (rate := worker.timing.link.down.value) else "link"
        text = (
            f"{worker.name} cannot catch up: updates come faster than its {link} carries them, so it pulls again. "
            "A sparser --down, more --local-steps or a faster link would let it in."
        )
        self._outbox.add(Notice(Finding("behind", text, worker.name)))

    def _is_worth_replaying(self, version: int | None) -> bool:
        cost = None if version is None else self._log.replay_bytes(version)
        # A pull also costs the worker its pending work, so two rounds are replayed however large they are.
        allowed = max(self._pull_bytes, 2.2 * self._log.round_bytes)
        return cost is not None and version is not None and cost - self._log.edit_bytes(version) <= allowed
