"""The bytes that the link counted and the figures that workers report, as network events."""

from __future__ import annotations

import msgspec

from gradwire.core.records import Event, Figures
from gradwire.protocol.messages import Lane
from gradwire.protocol.stream import Traffic
from gradwire.server.member import Member


class Meter:
    """For one connection."""

    def __init__(self, member: Member, traffic: Traffic) -> None:
        self.member = member
        self._traffic = traffic
        self._counted: dict[str, int] = {}
        self._pushes_counted = 0

    def update_link(self) -> None:
        link = self.member.link
        link.up_rate, link.round_trip = self._traffic.receive_rate, self._traffic.round_trip or 0.0

    def event(self, figures: Figures) -> Event:
        """Amounts since the last event. Bytes are the server's own count, frame headers included."""
        member, sent, received = self.member, self._traffic.sent, self._traffic.received
        member.link.down_rate = figures.receive_rate or member.link.down_rate
        if pushes := member.last_push - self._pushes_counted:
            member.codec_seconds = (figures.encode_seconds + figures.decode_seconds) / pushes
            self._pushes_counted = member.last_push
        totals = {
            "model_bytes_up": received[Lane.MODEL],
            "model_bytes_down": sent[Lane.MODEL],
            "pull_bytes": sent[Lane.PULL],
            "data_bytes": sent[Lane.DATA],
            "control_bytes": sent[Lane.CONTROL] + received[Lane.CONTROL],
        }
        amounts = {name: total - self._counted.get(name, 0) for name, total in totals.items()}
        self._counted = totals
        reported = msgspec.structs.asdict(figures)
        return {"event": "network", "worker": member.name, **amounts, **reported}
