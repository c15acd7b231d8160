"""A script's end of a run. It acts only when the loop calls it, and writes to the mirror, never to the model."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core import clock
from gradwire.core.errors import PeerError, RunFailedError, UsageError
from gradwire.core.model.layout import Entry, Layout, read_tensors
from gradwire.core.model.tensors import raw_bytes
from gradwire.core.settings.declared import Settings
from gradwire.core.text import printable
from gradwire.protocol import limits, messages, obstacles
from gradwire.protocol.endpoint import Received
from gradwire.worker.client import Client
from gradwire.worker.loop.edits import Proposal
from gradwire.worker.loop.mirror import Mirror
from gradwire.worker.loop.optimizers import Optimizers
from gradwire.worker.loop.session import LoopSession, Progress
from gradwire.worker.loop.sleep import SleepWatch
from gradwire.worker.sync.replica import Replica
from gradwire.worker.training import layout_as_offered

log = logging.getLogger(__name__)

_NEWS_AFTER_SLEEP_SECONDS = 60.0  # a server that is found gone by then went while this process slept
_REFUSED_SECONDS, _UNREACHABLE_SECONDS = 10.0, 300.0  # to wait for it then; the network may still be waking up
_NEXT_BLOCK = (
    "each `join` block is a run of its own, and the server of the last one has ended. "
    "Start `gradwire serve` again, with --stay to serve every block"
)
_ENDED = "its weights are in the run folder"

_finished_with: set[str] = set()  # servers, which may still be saying farewell when this process opens its next block
_blocks: Counter[str] = Counter()  # that this process has finished, by the server's address


class LoopClient(Client):
    def __init__(
        self, model: nn.Module, optimizers: Optimizers, is_adaptive: bool, settings: Settings, index: int | None
    ) -> None:
        self._layout = layout = Layout(model)
        super().__init__(settings, layout.tensors(layout.trained[:1])[0].device)
        self._model, self._optimizers, self._is_adaptive = model, optimizers, is_adaptive
        self.index = index
        self.offer: messages.Offer | None = None
        self.replica: Replica | None = None
        self.mirror: Mirror | None = None
        self.progress = Progress()
        self.final_weights: tuple[list[Entry], list[Tensor]] | None = None
        self.has_ended = False
        self._sleep, self._earlier_blocks = SleepWatch(), _blocks[settings.server]
        self._lost_at: float | None = None

    @property
    def session(self) -> LoopSession | None:
        return self._session if isinstance(self._session, LoopSession) else None

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """From the run's start. However the block is left, the steps that it took go to the server."""
        with self._connected(), self._sleep.watching():
            try:
                while not (self.has_ended or (self.session and self.session.may_step)):
                    self._turn(may_wait=True)  # and no further, so that loops which start together start alike
                yield
            finally:
                with contextlib.suppress(Exception):  # the loop's own error is the one to see
                    self._say_goodbye(with_push=not self.has_ended)

    def keep_up(self, is_enough: Callable[[LoopSession], bool] = lambda _: True) -> LoopSession | None:
        """Push what is due and take in updates, then wait until the loop may go on. None once the run has ended."""
        while not self.has_ended:
            if self._turn(may_wait=False) or self.has_ended:
                continue
            if (session := self.session) and session.may_step and is_enough(session):
                return session
            self._turn(may_wait=True)
        return None

    def finish(self, edit: Proposal | None) -> None:
        """Flush, and wait for the other loops and the final weights."""
        while not self.has_ended:
            if self.session:
                self.session.finish(edit)
            self._turn(may_wait=True)

    def _on_message(self, received: Received) -> None:
        match received.message:
            case messages.Upload():
                layout, name = self._layout, type(self._model).__name__[: limits.MAX_NAME_LENGTH]
                tensors = layout.tensors(entry for entry in layout.entries if entry.kind != "tied")
                log.info("sending the server its first weights")
                first = messages.FirstModel(name, layout.entries, self._is_adaptive)
                self._link.send(received.peer, first, [raw_bytes(tensor) for tensor in tensors])
            case messages.WantView() if self.replica and self.replica.bookmark and self.replica.version is not None:
                log.info("sending the server the weights that it has lost")
                tensors = [self.replica.view.flat.cpu(), *self.replica.buffers.view]
                view = messages.LostView(self.replica.version, self.replica.bookmark)
                self._link.send(received.peer, view, [bytes(raw_bytes(tensor)) for tensor in tensors])
            case messages.End(incarnation=server) if self.offer is None and server in _finished_with:
                self._link.drop(received.peer, "the last block's server is still there")
            case _:
                super()._on_message(received)

    def _on_offer(self, peer: int, offer: messages.Offer) -> None:
        if not offer.is_for_scripts:
            raise UsageError("that server runs a job: join it with `gradwire work`, or start it with no job")
        if offer.earlier_blocks > self._earlier_blocks:
            raise RunFailedError(f"the run of this block has ended, and the other copies are further on; {_ENDED}")
        if self.offer and offer.run_id != self.offer.run_id:
            raise RunFailedError(
                "the server has come back with another run; unless this one has ended, start it with --resume"
            )
        if not offer.layout:
            self._link.send(peer, messages.Propose(self._layout.pull_bytes(with_frozen=True)))
            return
        if self.replica is None or self.offer is None or offer.layout != self.offer.layout:
            self.mirror = Mirror(layout_as_offered(self._model, offer, self.offer is not None), self._optimizers)
            self.replica, self.progress.unsent = Replica(self.mirror, defers_buffers=True), None
        self.offer, progress, bookmark = offer, self.progress, self.replica.bookmark
        counts = (progress.steps, progress.unsettled, bookmark.done if bookmark else 0)
        script = messages.ScriptState(self.index, *counts, unknown_among(self._optimizers.known)[:200])
        self._apply_to_join(peer, self.replica, has_data=True, script=script)

    def _open_session(self, peer: int, welcome: messages.Welcome) -> LoopSession | None:
        self.index, self._lost_at = welcome.index, None
        if self.replica is None:
            return None
        return LoopSession(self.replica, self._link, peer, welcome, self._codec, self.progress)

    def _lose_session(self, reason: str) -> None:
        if self.session:
            self._lost_at = time.time()
            if reason != messages.NEW_LAYOUT:  # which follows a flush
                self.session.salvage()
        super()._lose_session(reason)

    def _tell_of_waiting(self) -> None:
        slept = self._lost_at is not None and self._sleep.woke_at > self._lost_at - _NEWS_AFTER_SLEEP_SECONDS
        is_refused = self._link.obstacle in (obstacles.REFUSED, obstacles.HANGS_UP)
        patience = _REFUSED_SECONDS if is_refused else _UNREACHABLE_SECONDS
        if slept and self._peer is None and clock.now() - self._alone_since > patience:
            raise RunFailedError(
                f"the server at {self._address} went away while this script was asleep, so the run has probably "
                f"ended; {_ENDED}"
            )
        if self._earlier_blocks and is_refused and not self.offer:
            self._link.obstacle = _NEXT_BLOCK
        super()._tell_of_waiting()

    def _on_end(self, end: messages.End, body: memoryview) -> None:
        self.has_ended = True
        if end.status == "failed":
            raise RunFailedError(f"the run failed on the server: {printable(end.reason, keep_lines=True)}")
        if not end.tensors or self.replica is None:
            raise RunFailedError(f"the run ended while this script was not in it; {_ENDED}")
        by_name = {entry.name: entry for entry in self._layout.entries}
        if not by_name.keys() >= set(end.tensors):
            raise PeerError("the final weights name a tensor that the model does not have")
        entries = [by_name[name] for name in end.tensors]
        self.final_weights = entries, read_tensors(entries, body)
        _finished_with.add(end.incarnation)
        _blocks[self._settings.server] += 1
