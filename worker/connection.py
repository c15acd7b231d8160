"""Finding the server, waiting for it, and dialling again when it is lost."""

from __future__ import annotations

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator

from gradwire.core import clock
from gradwire.core.errors import BarredError, GradwireError, PeerError
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.core.text import format_duration, printable
from gradwire.protocol import messages, network
from gradwire.protocol.endpoint import Closed, Opened, Received
from gradwire.protocol.tokens import Token

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25
_FIRST_NOTICE_SECONDS = 1.0
_NOTICE_SECONDS = 60.0
_MAX_BAD_MESSAGES = 3


class Connection(ABC):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._address = Address.parse(settings.server)
        self._token = Token.read(settings.token) if settings.token else None
        self._peer: int | None = None
        self._alone_since = self._next_notice = 0.0
        self._bad_messages = 0

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        dial = network.current.get().dial
        with contextlib.closing(dial(self._address, self._settings.timeout, self._token)) as self._link:
            self._link.start()
            self._begin_waiting()
            yield

    @contextlib.contextmanager
    def distrusting(self) -> Iterator[None]:
        """If what the server has sent proves unusable inside, the connection is dropped and made anew."""
        try:
            yield
        except PeerError as error:
            self._bad_messages += 1
            if self._bad_messages >= _MAX_BAD_MESSAGES:
                problem = f"the server at {self._address} keeps sending what cannot be used: {error}"
                raise GradwireError(problem) from None
            log.warning("dropping the connection: %s", printable(str(error)))
            if self._peer is not None:
                self._link.drop(self._peer, str(error))
            self._on_lost(str(error))
            self._begin_waiting()

    @abstractmethod
    def _on_message(self, received: Received) -> None: ...

    def _on_lost(self, reason: str) -> None:
        self._peer = None

    def _wait(self) -> None:
        """For one event, or for a moment."""
        if self._peer is None:
            self._tell_of_waiting()
        self._handle(self._link.next_event(IDLE_SECONDS))

    def _handle(self, event: object) -> None:
        match event:
            case Received(message=messages.Refusal() as refusal) if event.peer == self._peer:
                kind = BarredError if refusal.is_final else GradwireError
                raise kind(f"the server refused this worker: {printable(refusal.reason, keep_lines=True)}")
            case Received() if event.peer == self._peer:
                self._on_message(event)
            case Opened():
                self._peer = event.peer
                self._link.send(event.peer, messages.Knock())
            case Closed():
                self._link.obstacle = event.reason
                self._on_closed(event.reason)
            case Exception():
                raise event

    def _on_closed(self, reason: str) -> None:
        self._on_lost(reason)

    def _begin_waiting(self) -> None:
        self._alone_since = clock.now()
        self._next_notice = self._alone_since + _FIRST_NOTICE_SECONDS

    def _tell_of_waiting(self) -> None:
        now, limit = clock.now(), self._settings.give_up_after
        obstacle = self._obstacle(now - self._alone_since)
        if limit and now - self._alone_since > limit:
            raise GradwireError(f"no server at {self._address} for {format_duration(limit)}: {obstacle}")
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            log.info("waiting for a server at %s: %s", self._address, obstacle)

    def _obstacle(self, waited: float) -> str:
        return self._link.obstacle
