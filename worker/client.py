"""A worker's end of a run: being admitted, keeping a session going and leaving. It acts only when its loop calls it."""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Callable

import torch

from gradwire.compression import lossless
from gradwire.compression.registry import parse_codec
from gradwire.core import clock
from gradwire.core.errors import RunFailedError, UsageError
from gradwire.core.records import Transfer
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.raw import raw_bytes
from gradwire.core.tensors.spool import Chunk, kept_for_upload, parts_of, spool_for
from gradwire.core.text import printable
from gradwire.protocol import limits, messages, network
from gradwire.protocol.endpoint import Closed, Received
from gradwire.worker.connection import IDLE_SECONDS, Connection
from gradwire.worker.hooks import LoopHooks
from gradwire.worker.session import OwnSteps, Proposal, Session
from gradwire.worker.sync.replica import Replica

log = logging.getLogger(__name__)

_GOODBYE_SECONDS = 10.0


class Client(Connection):
    def __init__(self, hooks: LoopHooks, settings: Settings, device: torch.device, index: int | None = None) -> None:
        super().__init__(settings)
        self._host = network.current.get().host_name()
        self.name = settings.name or self._host[: limits.MAX_NAME_LENGTH] or "worker"
        if len(self.name) > limits.MAX_NAME_LENGTH:
            raise UsageError(f"--name may have at most {limits.MAX_NAME_LENGTH} characters")
        self._hooks, self._device, self._id = hooks, device, secrets.token_hex(8)
        self._codec = parse_codec(settings.up) if settings.up else None
        self.index, self.own_steps = index, OwnSteps()
        self.session: Session | None = None
        self.has_ended = self._is_stopping = self._will_validate = False
        self._leaving: Session | None = None

    # What a loop calls, inside `connected`

    def keep_up(self, is_enough: Callable[[Session], bool]) -> Session | None:
        """Push what is due and take in updates, then wait until the session suits the loop.

        None once the run has ended, or `stop` was called.
        """
        while not (self.has_ended or self._is_stopping):
            with self.distrusting():
                if self._turn():
                    continue
                if self.session and is_enough(self.session):
                    return self.session
                self._wait()
        return None

    def wait_until(self, is_there: Callable[[Session], bool]) -> None:
        """Unlike `keep_up`, it deals with no message beyond the one that makes this true."""
        while not (self.has_ended or (self.session and is_there(self.session))):
            with self.distrusting():
                if not self._turn():
                    self._wait()

    def report_validation(self, report: messages.Validated, weights: Callable[[], list[Chunk]]) -> None:
        """It waits for the server's answer. After the run's end, only a loop that has said so is heard."""
        session = self.session if self.has_ended else self.keep_up(lambda session: session.may_step)
        if session is None:
            return
        session.note_validated(report)
        if self._wait_in(session, lambda: session.judged is not None) and session.judged == messages.Judged(True):
            session.send_best(weights())
            self._wait_in(session, lambda: not (self.has_ended and session.unkept))

    def finish(self, edit: Proposal | None, how: messages.Finished) -> None:
        """Flush, and wait for the other loops and the run's end."""
        self._will_validate = (how.will_validate and not self.has_ended) or self._will_validate
        while not self.has_ended:
            with self.distrusting():
                if self.session:
                    self.session.finish(edit, how)
                if not self._turn():
                    self._wait()

    def leave(self, with_push: bool = True) -> None:
        """Unless the run has ended, it first pushes what there is, the remainder too."""
        self._say_goodbye(with_push and not self.has_ended)

    # Safe from any thread, and from a signal handler

    def stop(self) -> None:
        self._is_stopping = True

    @property
    def is_leaving(self) -> bool:
        """Its last pushes are on their way."""
        return self._leaving is not None

    def transfers(self) -> list[Transfer]:
        """A pull or a last upload that is under way."""
        session = self._leaving or self.session
        return session.transfers() if session else []

    # Events

    def _wait_in(self, session: Session, is_there: Callable[[], bool]) -> bool:
        """False if that session is lost first."""
        while self.session is session and not is_there():
            with self.distrusting():
                if not self._turn():
                    self._wait()
        return self.session is session

    def _turn(self) -> bool:
        """Deal with one event, or else push once. Whether there was either to do."""
        if (event := self._link.next_event(0)) is None:
            return bool(self.session and self.session.work())
        self._handle(event)
        return True

    def _wait(self) -> None:
        if (session := self.session) is None or not session.batches or session.has_finished:
            super()._wait()
            return
        with contextlib.ExitStack() as timers:
            timers.enter_context(session.meter.timing("waiting_seconds"))
            if session.lacks_batches:
                timers.enter_context(session.meter.timing("data_waiting_seconds"))
            event = self._link.next_event(IDLE_SECONDS)
        self._handle(event)

    def _on_message(self, received: Received) -> None:
        peer, message, replica = received.peer, received.message, self._hooks.replica
        match message:
            case messages.Offer() if self.session is None:
                self._on_offer(peer, message)
            case messages.Upload():
                self._send_first_model(peer)
            case messages.Queued():
                self._hooks.origin()  # while it has to wait anyway
            case messages.WantView() if replica and replica.bookmark and replica.version is not None:
                log.info("sending the server the weights that it has lost")
                layout = replica.layout
                view = kept_for_upload(map(raw_bytes, replica.view_pieces()), 4 * layout.size)
                body = [*view, *layout.bytes_of(layout.buffers, replica.buffers.view)]
                self._link.send(peer, messages.LostView(replica.version, replica.bookmark), body)
            case messages.Welcome() if replica:
                log.info("joined the server at %s as %s, on %s", self._address, printable(message.name), self._device)
                self.index = message.index
                self.session = Session(self._hooks, self._link, peer, message, self._codec, self.own_steps)
                self._link.prepare = self.session.prepare
            case messages.FinalPart():
                self._hooks.on_final_part(received.body)
            case messages.End() if self._hooks.is_earlier_run(message):
                self._link.drop(peer, "the last run's server is still there")
            case messages.End():
                self._on_end(message)
            case _ if self.session:
                self.session.hear(message, received.body, received.prepared)

    def _on_offer(self, peer: int, offer: messages.Offer) -> None:
        self._link.prepare = None  # it holds the last run's model
        if proposed_bytes := self._hooks.prepare(offer):
            self._link.send(peer, messages.Propose(proposed_bytes))
        elif replica := self._hooks.replica:
            largest = max(replica.layout.pull_bytes(with_frozen=True), limits.MAX_BATCH_BYTES)
            self._link.raise_limit(peer, limits.payload_limit(largest))
            self._link.limit_inbox(limits.inbox_bytes(3 * replica.layout.size))  # a sixteenth of a large model
            self._link.send(peer, self._request_to_join(replica))

    def _send_first_model(self, peer: int) -> None:
        log.info("sending the server its first weights")
        first, tensors = self._hooks.first_model()
        spool = spool_for(sum(entry.nbytes for entry in first.layout if entry.is_held))
        self._link.send(peer, first)
        for part in parts_of(tensors):
            self._link.send(peer, messages.Part(len(part)), [spool.put(lossless.pack(part, thorough=True))])
        self._link.send(peer, messages.FirstOrigin(self._hooks.origin()))

    def _request_to_join(self, replica: Replica) -> messages.Join:
        own, done = self.own_steps, replica.bookmark.done if replica.bookmark else 0
        return messages.Join(
            worker_id=self._id,
            name=self.name,
            layout_fingerprint=replica.layout.fingerprint,
            frozen_digest=replica.frozen_digest,
            version=replica.version,
            checksum=replica.shard.checksum(),
            has_data=self._hooks.has_data,
            buffers_digest=replica.buffers_digest() if replica.version is None else "",
            codec=self._codec.spec if self._codec else None,
            host=self._host,
            cpu_threads=torch.get_num_threads() if self._device.type == "cpu" else 0,
            loop=messages.LoopState(self.index, own.count, own.unsettled, done, self._hooks.unscaled[:200]),
            other_precision=self._hooks.other_precision[:200],
        )

    def _on_end(self, end: messages.End) -> None:
        if self.session:
            log.info("the run has %s; this worker computed %d batches", printable(end.status), self.session.batches)
        if not (self._will_validate and end.status == "completed"):
            self._say_goodbye(with_push=False)
        if self._settings.stay:
            self._begin_waiting()
            return
        self.has_ended = True
        if end.status == "failed":
            raise RunFailedError(f"the run failed on the server: {printable(end.reason, keep_lines=True)}")
        self._hooks.on_end(end)

    def _on_closed(self, reason: str) -> None:
        if self.session and not self.has_ended:
            level = logging.INFO if reason == messages.NEW_LAYOUT else logging.WARNING
            log.log(level, "lost the server at %s: %s", self._address, reason)
            self._begin_waiting()
        super()._on_closed(reason)

    def _on_lost(self, reason: str) -> None:
        if self.session:
            self._hooks.on_server_lost()
            if self._hooks.keeps_unsent_steps and reason != messages.NEW_LAYOUT:  # which follows a flush
                self.session.salvage()
        self.session = self._link.prepare = None
        super()._on_lost(reason)

    def _obstacle(self, waited: float) -> str:
        return self._hooks.explain_wait(self._link.obstacle, waited)

    # Leaving

    def _say_goodbye(self, with_push: bool) -> None:
        session, peer = self.session, self._peer
        if session is None or peer is None:
            return
        self._leaving = session
        try:
            if with_push:
                session.flush()
            session.report()
            self.session = None
            self._link.send(peer, messages.Goodbye())
            self._wait_to_be_dropped(peer, session)
        finally:
            self.session = self._leaving = None

    def _wait_to_be_dropped(self, peer: int, session: Session) -> None:
        """The server does that once it has read all that came before the goodbye."""
        patience = max(_GOODBYE_SECONDS, self._settings.timeout if session.flushed_bytes else 0.0)
        progress, moved_at = session.transfers(), clock.now()
        while self._peer == peer and clock.now() - moved_at < patience:
            if isinstance(event := self._link.next_event(IDLE_SECONDS), Closed):
                self._handle(event)
            if (latest := session.transfers()) != progress:
                progress, moved_at = latest, clock.now()
