"""Bringing each worker's view up to date, by replay or by a pull, at the speed of its own link."""

from __future__ import annotations

from gradwire.core.tensors import Buffer
from gradwire.protocol.messages import Arrived, Pull, Update
from gradwire.server.actions import Outbox
from gradwire.server.crew import Crew
from gradwire.server.master import Master
from gradwire.server.member import Member
from gradwire.server.update_log import UpdateLog

_MAX_COPIES = 2  # of the view, held for pulls under way
_MIN_WINDOW_BYTES = 2**16


class Downlink:
    def __init__(self, master: Master, log: UpdateLog, crew: Crew, outbox: Outbox) -> None:
        self._master, self._log, self._crew, self._outbox = master, log, crew, outbox
        self._pull_bytes = max(master.layout.pull_bytes(), _MIN_WINDOW_BYTES)
        self._copies: dict[int, tuple[int, list[Buffer]]] = {}  # version -> (checksum, bytes)

    def can_replay_from(self, version: int | None, checksum: int) -> bool:
        return version is not None and self._log.knows(version, checksum)

    def is_current(self, member: Member) -> bool:
        return member.cursor == self._log.version and member.pulling is None

    def needs_pull(self, member: Member) -> bool:
        return member.pulling is None and not self._is_worth_replaying(member.cursor)

    def replay(self, member: Member, now: float) -> None:
        while member.cursor is not None and member.pulling is None and member.cursor != self._log.version:
            if sum(size for _, size, _ in member.in_transit) > self._pull_bytes:
                return
            entry = self._log.after(member.cursor)
            published, included = entry.publication, entry.included.get(member.peer, 0)
            update = Update(
                entry.base, entry.version, published.checksum, len(published.payload), published.buffers, included
            )
            self._outbox.send(member.peer, update, (published.payload, published.buffer_bytes))
            member.cursor = entry.version
            member.in_transit.append((entry.version, entry.size, now))

    def start_pull(self, member: Member) -> None:
        """Joiners share a copy of the view. When no more copies may be made, a later call starts the pull."""
        self.release_copies()
        version = max(filter(self._is_worth_replaying, self._copies), default=self._log.version)
        if version not in self._copies:
            if len(self._copies) >= _MAX_COPIES:
                return
            self._copies[version] = (self._log.checksum, self._master.copy_for_pull())
        checksum, body = self._copies[version]
        frozen = self._master.frozen_for_pull() if member.lacks_frozen else []
        self._outbox.send(member.peer, Pull(version, checksum, member.lacks_frozen), body + frozen)
        member.cursor = member.pulling = version
        member.lacks_frozen = False
        member.in_transit.clear()

    def arrived(self, member: Member, receipt: Arrived, now: float) -> None:
        if receipt.is_pull:
            member.pulling = None
            self.release_copies()
        while member.in_transit and member.in_transit[0][0] <= receipt.version:
            _, size, sent_at = member.in_transit.popleft()
            member.link.time_delivery(size, now - max(sent_at, member.arrived_at - member.link.round_trip))
        member.arrived_at = now

    def release_copies(self) -> None:
        if self._copies:
            wanted = {member.pulling for member in self._crew.members.values()}
            self._copies = {version: copy for version, copy in self._copies.items() if version in wanted}

    def _is_worth_replaying(self, version: int | None) -> bool:
        cost = None if version is None else self._log.replay_bytes(version)
        # A pull also costs the worker its pending work, so two updates are replayed however large they are.
        return cost is not None and cost <= max(self._pull_bytes, 2.2 * self._log.latest_size)
