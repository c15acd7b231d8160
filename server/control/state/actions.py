"""What the coordinator asks of the world."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.core.events import Event
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol.messages import Dataset, Lease, Message
from gradwire.server.data.ledger import BatchRef
from gradwire.server.model.requests import Request


@dataclass(frozen=True)
class Send:
    peer: int
    message: Message
    body: Sequence[Chunk] = ()


@dataclass(frozen=True)
class Deliver:
    """Load the batch's samples, then send them with the lease."""

    peer: int
    lease: Lease
    batch: BatchRef


@dataclass(frozen=True)
class Drop:
    peer: int
    reason: str


@dataclass(frozen=True)
class ShareData:
    """Supply the steps of this data from `start` on, an epoch and its first number. With None, supply no more."""

    data: Dataset | None
    start: tuple[int, int]


Action = ShareData | Send | Deliver | Drop | Event | Request


class Outbox:
    def __init__(self) -> None:
        self._actions: list[Action] = []

    def add(self, action: Action) -> None:
        self._actions.append(action)

    def send(self, peer: int, message: Message, body: Sequence[Chunk] = ()) -> None:
        self.add(Send(peer, message, body))

    def take(self) -> list[Action]:
        taken, self._actions = self._actions, []
        return taken
