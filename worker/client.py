"""Finding the server, being admitted, keeping a session going and leaving. Subclasses bring the model."""

from __future__ import annotations

import contextlib
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from gradwire.compression.registry import parse_codec
from gradwire.core import clock
from gradwire.core.errors import BarredError, GradwireError, PeerError, UsageError
from gradwire.core.records import Transfer
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.core.text import format_duration, printable
from gradwire.protocol import limits, messages, network
from gradwire.protocol.endpoint import Closed, Opened, Received
from gradwire.protocol.tokens import Token
from gradwire.worker.session import Session
from gradwire.worker.sync.replica import Replica

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25
_FIRST_NOTICE_SECONDS = 1.0
_NOTICE_SECONDS = 60.0
_GOODBYE_SECONDS = 10.0
_MAX_BAD_MESSAGES = 3


class Client(ABC):
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._host = network.current.get().host_name()
        self.name = settings.name or self._host[: limits.MAX_NAME_LENGTH] or "worker"
        if len(self.name) > limits.MAX_NAME_LENGTH:
            raise UsageError(f"--name may have at most {limits.MAX_NAME_LENGTH} characters")
        self._settings, self._device = settings, device
        self._address = Address.parse(settings.server)
        self._token = Token.read(settings.token) if settings.token else None
        self._codec = parse_codec(settings.up) if settings.up else None
        self._id = secrets.token_hex(8)
        self._session: Session | None = None
        self._leaving: Session | None = None
        self._peer: int | None = None
        self._alone_since = self._next_notice = 0.0
        self._bad_messages = 0

    @property
    def is_leaving(self) -> bool:
        """Its last pushes are on their way."""
        return self._leaving is not None

    def transfers(self) -> list[Transfer]:
        """A pull or a last upload that is under way. Safe from any thread."""
        session = self._leaving or self._session
        return session.transfers() if session else []

    @abstractmethod
    def _on_offer(self, peer: int, offer: messages.Offer) -> None:
        """Make a replica of the offered model, and `_apply_to_join` with it."""

    @abstractmethod
    def _open_session(self, peer: int, welcome: messages.Welcome) -> Session | None: ...

    @abstractmethod
    def _on_end(self, end: messages.End, body: memoryview) -> None: ...

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        dial = network.current.get().dial
        with contextlib.closing(dial(self._address, self._settings.timeout, self._token)) as self._link:
            self._link.start()
            self._begin_waiting()
            yield

    def _turn(self, may_wait: bool) -> bool:
        """Deal with one event, or else work once. Whether there was anything to do without waiting."""
        event = self._link.next_event(0)
        try:
            is_busy = event is not None or bool(self._session and self._session.work())
            self._handle(event if is_busy or not may_wait else self._wait())
        except PeerError as error:
            self._distrust(error)
            return True
        return is_busy

    def _wait(self) -> object | None:
        if self._session is None:
            self._tell_of_waiting()
        with contextlib.ExitStack() as timers:
            if (session := self._session) and session.batches:
                timers.enter_context(session.meter.timing("waiting_seconds"))
                if session.lacks_batches:
                    timers.enter_context(session.meter.timing("data_waiting_seconds"))
            return self._link.next_event(_IDLE_SECONDS)

    def _handle(self, event: object) -> None:
        match event:
            case Received() if event.peer == self._peer:
                self._on_message(event)
            case Opened():
                self._peer = event.peer
                self._link.send(event.peer, messages.Knock())
            case Closed():
                if self._session:
                    level = logging.INFO if event.reason == messages.NEW_LAYOUT else logging.WARNING
                    log.log(level, "lost the server at %s: %s", self._address, event.reason)
                    self._begin_waiting()
                self._link.obstacle = event.reason
                self._lose_session(event.reason)
            case Exception():
                raise event

    def _lose_session(self, reason: str) -> None:
        self._session = self._peer = self._link.prepare = None

    def _on_message(self, received: Received) -> None:
        peer, message = received.peer, received.message
        match message:
            case messages.Offer() if self._session is None:
                self._on_offer(peer, message)
            case messages.Welcome() if session := self._open_session(peer, message):
                log.info("joined the server at %s as %s, on %s", self._address, printable(message.name), self._device)
                self._session, self._link.prepare = session, session.prepare
            case messages.Refusal():
                kind = BarredError if message.is_final else GradwireError
                raise kind(f"the server refused this worker: {printable(message.reason, keep_lines=True)}")
            case messages.End():
                self._on_end(message, received.body)
            case _ if self._session:
                self._session.hear(message, received.body, received.prepared)

    def _apply_to_join(
        self, peer: int, replica: Replica, has_data: bool, script: messages.ScriptState | None = None
    ) -> None:
        largest = limits.payload_limit(max(replica.layout.pull_bytes(with_frozen=True), limits.MAX_BATCH_BYTES))
        self._link.raise_limit(peer, largest)
        model = (replica.layout.fingerprint, replica.frozen_digest, replica.version, replica.view.checksum())
        first_buffers = replica.buffers_digest() if replica.version is None else ""
        own = (has_data, first_buffers, self._codec.spec if self._codec else None)
        machine = (self._host, torch.get_num_threads() if self._device.type == "cpu" else 0)
        self._link.send(peer, messages.Join(self._id, self.name, *model, *own, *machine, script))

    def _say_goodbye(self, with_push: bool = True) -> None:
        session, peer = self._session, self._peer
        self._session = None
        if session is None or peer is None:
            return
        self._leaving = session
        try:
            if with_push:
                session.flush()
            session.report()
            self._link.send(peer, messages.Goodbye())
            self._wait_to_be_dropped(peer, session)
        finally:
            self._leaving = None

    def _wait_to_be_dropped(self, peer: int, session: Session) -> None:
        """The server does that once it has read all that came before the goodbye."""
        patience = max(_GOODBYE_SECONDS, self._settings.timeout if session.flushed_bytes else 0.0)
        progress, moved_at = session.transfers(), clock.now()
        while self._peer == peer and clock.now() - moved_at < patience:
            if isinstance(event := self._link.next_event(_IDLE_SECONDS), Closed):
                self._handle(event)
            if (latest := session.transfers()) != progress:
                progress, moved_at = latest, clock.now()

    def _distrust(self, error: PeerError) -> None:
        self._bad_messages += 1
        if self._bad_messages >= _MAX_BAD_MESSAGES:
            raise GradwireError(f"the server at {self._address} keeps sending what cannot be used: {error}") from None
        log.warning("dropping the connection: %s", printable(str(error)))
        if self._peer is not None:
            self._link.drop(self._peer, str(error))
        self._lose_session(str(error))
        self._begin_waiting()

    def _begin_waiting(self) -> None:
        self._alone_since = clock.now()
        self._next_notice = self._alone_since + _FIRST_NOTICE_SECONDS

    def _tell_of_waiting(self) -> None:
        now, limit = clock.now(), self._settings.give_up_after
        if self._peer is not None:
            return
        if limit and now - self._alone_since > limit:
            raise GradwireError(f"no server at {self._address} for {format_duration(limit)}: {self._link.obstacle}")
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            log.info("waiting for a server at %s: %s", self._address, self._link.obstacle)
