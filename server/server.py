"""The server: it joins the coordinator to the link, the loaders, the clock and the disk."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from gradwire.core import clock, events
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.files import remove, write_json
from gradwire.core.job.user_code import describe_exception
from gradwire.core.records import EventDict, Memory, Snapshot
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages, network
from gradwire.protocol.endpoint import Closed, Opened, Received
from gradwire.server.background import Continuation
from gradwire.server.callbacks import Callback, Callbacks
from gradwire.server.control.actions import Deliver, Drop, Send
from gradwire.server.control.bookmarks import moved_to
from gradwire.server.control.coordinator import TICK_SECONDS, Coordinator
from gradwire.server.control.phase import NEW_LAYOUT, Phase
from gradwire.server.data.loading import Delivery, Loader, Unreadable
from gradwire.server.farewell import say_farewell
from gradwire.server.lobby import Lobby
from gradwire.server.model.requests import Answer, RoundClosed
from gradwire.server.owner import Owner
from gradwire.server.peers import Peers
from gradwire.server.preparation import Preparation
from gradwire.server.stage import Stage
from gradwire.server.stats.aggregator import Stats
from gradwire.server.storage import keys
from gradwire.server.storage.metrics_file import MetricsFile
from gradwire.server.storage.summary import make_summary

log = logging.getLogger(__name__)

_DEADLINE_MARGIN_SECONDS = 3.0
_EVENTS_PER_TURN = 512


@dataclass(frozen=True)
class _StopRequest:
    skips_flush: bool = False


class Server:
    """Making one binds the port and claims the run folder; `run` or `close` gives both back."""

    def __init__(self, prepared: Preparation, address: Address) -> None:
        self._prepared, self._settings = prepared, prepared.settings
        settings = prepared.settings
        self._stats = Stats(prepared.source.name, settings.window, patience=settings.early_stop, best=settings.best)
        self._stage: Stage | None = None
        self.has_started = False
        self.stayed_to_the_end: set[str] = set()  # workers, by name
        self._stop_reason: str | None = None
        self._process = psutil.Process()
        self._saving_seconds = 0.0
        self._untold: list[EventDict] = []
        self.is_serving, self.was_stopped = True, False
        self._most_workers: Callable[[], int] | None = None
        self.keys = keys.keys_for_run(self._settings, address, prepared.folder.path)
        with contextlib.ExitStack() as stack:
            self._link = network.current.get().listen(address, self._settings.timeout, self.keys)
            stack.callback(self._link.close)
            self._resources = stack
            if prepared.has_model:
                self._open_first_stage()
            self._claim_folder()
            self._owner = Owner(prepared, self._link, self.keys, self.stop)
            self._resources = stack.pop_all()
        self.address = self._link.address
        self.bundle = prepared.bundle if self.keys else None  # never in the clear
        self._peers = Peers(prepared, self._link, self._owner, self.bundle, self._record)
        self.snapshot = self._take_snapshot("starting")

    @property
    def model_path(self) -> Path | None:
        """Where the last weights are, once they are saved."""
        return self._prepared.safekeeping.model_path

    @property
    def identity(self) -> tuple[str, dict[str, Any]]:
        """The run's id, and the settings that it remembers."""
        return self._prepared.run_id, self._prepared.remembered

    @property
    def _coordinator(self) -> Coordinator:
        return self._present.coordinator

    @property
    def _present(self) -> Stage:
        assert self._stage
        return self._stage

    @property
    def has_model(self) -> bool:
        return self._prepared.has_model

    def follow_blocks(self, earlier_blocks: int, most_workers: Callable[[], int] | None) -> None:
        """It serves a later block of launched scripts, and waits for no more of them than there are."""
        self._prepared.earlier_blocks, self._most_workers = earlier_blocks, most_workers

    def stop(self) -> None:
        """Finish with a checkpoint and the summary. Safe from any thread and from a signal handler."""
        self.was_stopped = True
        self._link.post(_StopRequest())
        if not self.is_serving:
            self._prepared.safekeeping.gives_up.set()

    def skip_flush(self) -> bool:
        """Stop without the workers' remainders. False if it is past that. Safe wherever `stop` is."""
        self._link.post(_StopRequest(skips_flush=True))
        return self.is_serving

    def fail(self, error: GradwireError) -> None:
        self._link.post(error)

    def close(self) -> None:
        self._resources.close()

    def run(self, callbacks: Sequence[Callback] = (), is_awaited: Callable[[], bool] = lambda: True) -> dict[str, Any]:
        """The summary. A failed run writes its summary too, and then raises.

        A server with no job gives up once nobody is connected and no script `is_awaited`.
        """
        prepared = self._prepared
        with contextlib.closing(self):
            self._link.start()
            if not prepared.has_model and not self._wait_for_model(is_awaited):
                self.is_serving = False
                return {"status": "stopped", "folder": str(prepared.folder.path)}
            with contextlib.closing(MetricsFile(prepared.folder.path / "metrics.jsonl")) as metrics:
                return self._run(Callbacks([metrics, *prepared.job.callbacks, *callbacks]))

    def _run(self, everyone: Callbacks) -> dict[str, Any]:
        prepared = self._prepared
        with contextlib.closing(everyone):
            failure = _attempt(self._serve, everyone)
            self.is_serving = False
            _attempt(self._say_farewell, failure)
            self.close()
            self._untold += self._stats.take_findings()
            saving_failure = _attempt(self._present.background.finish, failure is not None)
            prepared.global_model.weights.release()
            if failure and saving_failure:
                log.error("%s", saving_failure)
            failure, coordinator = failure or saving_failure, self._coordinator
            self._take_late_events()
            self._stats.assess(coordinator.progress.elapsed)
            self._untold += self._stats.take_findings()
            self.snapshot = self._take_snapshot("failed" if failure else coordinator.lifecycle.status)
            cause = str(failure) if failure else None
            hashes = {"job": prepared.source.digest or None, "resumed_checkpoint": prepared.resumed_from}
            summary = make_summary(self.snapshot, prepared.folder, hashes, coordinator.ledger.skipped, cause)
            self._record(events.Ended(summary["status"], cause))
            everyone.tell(self._untold)
            writing_failure = _attempt(write_json, prepared.folder.path / "summary.json", summary)
            if failure := failure or writing_failure:
                raise failure
            return summary

    # Starting

    def _claim_folder(self) -> None:
        self._prepared.folder.create()
        if self.keys:
            keys.store_with_run(self.keys, self._prepared.folder.path)
        if self._prepared.has_model:
            self._begin_attempt()

    def _begin_attempt(self) -> None:
        folder, manifest = self._prepared.folder, self._prepared.manifest
        manifest.attempts += 1
        folder.manifest = manifest
        try:
            self._prepared.safekeeping.begin()
            folder.save_manifest()
            remove(folder.path / "summary.json")  # it told of the last attempt
        except OSError as error:
            raise GradwireError(f"cannot write in the run folder {folder.path}: {error}") from None

    def _wait_for_model(self, is_awaited: Callable[[], bool]) -> bool:
        """False if the server is stopped first."""
        lobby = Lobby(self._prepared, self._link)
        while not self._prepared.has_model:
            self._owner.serve(None)
            for event in self._take_events(TICK_SECONDS):
                match event:
                    case Received():
                        lobby.hear(event.peer, event.message, event.body)
                    case Closed():
                        lobby.leave(event.peer)
                    case Exception():
                        raise event
                    case _StopRequest():
                        return False
                if self._prepared.has_model:
                    break
            if (deadline := self._settings.deadline) and datetime.fromisoformat(deadline).timestamp() < time.time():
                return False
            if not (self._peers.open or self._prepared.has_model or is_awaited()):
                return False
        self._open_first_stage()
        self._begin_attempt()
        for peer in lobby.knocked:
            self._link.send(peer, self._present.offer)
        return True

    def _open_first_stage(self) -> None:
        prepared = self._prepared
        state, prepared.state = prepared.state, None
        if state:
            self._stats.load_state_dict(state["stats"])
            torch.set_rng_state(state["rng"])
        self._open_stage(state and state["coordinator"])
        self._resources.callback(lambda: self._present.close())
        self._loader = Loader(prepared.source, self._settings, prepared.train, self._link)
        self._resources.callback(self._loader.close)

    def _open_stage(self, state: dict[str, Any] | None, returning: int | None = None) -> None:
        layout = self._prepared.layout
        self._stage = Stage(self._prepared, state, self._stats.state_dict, self._link.post, returning)
        matrices = {entry.name: entry.size for entry in layout.trained if sum(n > 1 for n in entry.shape) > 1}
        self._stats.set_model(layout.size, matrices, self._stage.shards)

    # Serving

    def _serve(self, callbacks: Callbacks) -> None:
        prepared, coordinator = self._prepared, self._coordinator
        place = (prepared.manifest.attempts, coordinator.rounds.applied, coordinator.ledger.samples)
        self._record(events.Started(1, *place, prepared.source.name, prepared.layout.size, self._present.shards))
        self._present.background.validate_now()
        self._saving_seconds = self._present.background.closing_seconds
        self._serve_stage(callbacks)
        while self._present.changed or self._present.recovered:
            self._recover(*self._present.recovered) if self._present.recovered else self._lay_out_anew()
            if self._coordinator.lifecycle.phase is not Phase.ENDED:
                self._serve_stage(callbacks)

    def _serve_stage(self, callbacks: Callbacks) -> None:
        stage, coordinator, ticked_at = self._present, self._coordinator, 0.0
        self._reserve_time()
        while True:
            stage.feed()
            for event in self._take_events(coordinator.next_deadline - clock.now()):
                self._handle(event)
                if stage.recovered:
                    return
            now = clock.now()
            coordinator.advance(now)
            self._act()
            self.has_started |= coordinator.lifecycle.has_started
            if coordinator.lifecycle.phase is Phase.ENDED:
                return
            stage.background.start_due()
            if now - ticked_at >= TICK_SECONDS:
                ticked_at = now
                self._tick()
                callbacks.tell(self._untold)
                self._untold = []

    def _lay_out_anew(self) -> None:
        """Frozen weights have thawed or moved. Unless the run has ended, its workers join it again."""
        earlier, lifecycle = self._present, self._coordinator.lifecycle
        earlier.close()
        earlier.background.close()
        log.info(
            "%d frozen tensor(s) changed, such as %s; they now count as trained",
            len(earlier.changed),
            min(earlier.changed),
        )
        self._prepared.promote(earlier.changed)
        workers = earlier.coordinator.workers.all
        self._open_stage(earlier.coordinator.state_dict(), returning=len(workers))
        if lifecycle.status != NEW_LAYOUT:
            self._coordinator.lifecycle = lifecycle
            return
        if self._prepared.source.is_for_scripts:  # a script's view restores only a server that has its layout
            self._present.background.ask_for_checkpoint(lambda _: None)
        self._have_all_join_anew(earlier, messages.NEW_LAYOUT)

    def _recover(self, name: str, view: messages.LostView, body: memoryview) -> None:
        """A script holds rounds that came after the checkpoint, so the run goes on from its view."""
        earlier, bookmark = self._present, view.bookmark
        earlier.close()
        earlier.background.close()
        self._drain()
        state = earlier.coordinator.state_dict()
        try:
            self._prepared.global_model.take_view(body)
        except PeerError as error:
            raise GradwireError(f"{name} has later weights than the checkpoint, but {error}") from None
        log.info("%s brought back the work up to round %d, which the checkpoint lacked", name, view.version)
        self._open_stage(moved_to(state, view.version, bookmark), returning=bookmark.loops)
        self._record(events.Recovered(name, view.version, bookmark.done, bookmark.samples))
        self._present.background.ask_for_checkpoint(lambda _: None)
        self._have_all_join_anew(earlier, "the server has taken a script's later weights")

    def _drain(self) -> None:
        """No answer for a stage that was abandoned may reach the next."""
        self._link.post(last := object())
        kept = []
        while (event := self._link.next_event(TICK_SECONDS)) is not last:
            match event:
                case Opened():
                    self._peers.open.add(event.peer)
                case Closed():
                    self._peers.note_closed(event.peer)
                case _StopRequest() | Exception():
                    kept.append(event)
        for event in kept:
            self._link.post(event)

    def _have_all_join_anew(self, earlier: Stage, reason: str) -> None:
        for worker in earlier.coordinator.workers.all:
            self._record(events.WorkerChanged(worker.name, "left", "it joins again"))
        for peer in self._peers.open:  # the others hold the old offer
            self._link.drop(peer, reason)

    def _take_events(self, timeout: float) -> Iterator[object]:
        """It deals with what means the same in every phase, and yields the rest."""
        for turn in range(_EVENTS_PER_TURN):
            match event := self._link.next_event(0 if turn else min(timeout, TICK_SECONDS)):
                case None:
                    return
                case Received() if self._peers.hear_in_any_phase(event, self._stage, self.snapshot):
                    pass
                case events.Event():
                    self._record(event)
                case Opened():
                    self._peers.open.add(event.peer)
                case Closed():
                    self._peers.note_closed(event.peer)
                    yield event
                case _ if isinstance(event, Answer):  # also after a failure, so that the ledger matches the weights
                    self._on_answer(event)
                case _:
                    yield event

    def _on_answer(self, answer: Answer) -> None:
        if isinstance(answer, RoundClosed):
            self._present.changed = dict.fromkeys(answer.changed) | self._present.changed
            if answer.knobs:
                self._peers.tell_workers(messages.Extra(answer.knobs))
        self._coordinator.answered(answer, clock.now())

    def _handle(self, event: object) -> None:
        coordinator = self._coordinator
        match event:
            case Received():
                self._peers.hear(event, self._present)
            case Closed():
                coordinator.leave(event.peer, event.reason)
            case Continuation() if event.coordinator is coordinator:
                event.run()
            case Unreadable():
                coordinator.note_unreadable(event.peer, event.lease, event.reason)
            case _StopRequest():
                coordinator.skip_flush("Ctrl-C skipped the flush") if event.skips_flush else coordinator.stop()
            case Exception():
                raise event

    def _act(self) -> None:
        deliveries: list[Delivery] = []
        for action in self._coordinator.outbox.take():
            match action:
                case Send():
                    self._link.send(action.peer, action.message, action.body)
                case Deliver():
                    deliveries.append((action.peer, action.lease, action.ticket))
                case Drop():
                    self._link.drop(action.peer, action.reason)
                case events.Event():
                    self._record(action)
                case _:
                    self._present.model_thread.request(action)
        self._loader.deliver(deliveries)

    def _record(self, event: events.Event) -> None:
        seconds = round(self._coordinator.progress.elapsed, 4)
        self._stats.record(event, seconds)
        if event.is_logged:
            self._untold.append(event.as_dict(seconds))

    def _tick(self) -> None:
        coordinator, closing_seconds = self._coordinator, self._present.background.closing_seconds
        self._owner.serve(self._present)
        coordinator.most_workers = self._most_workers() if self._most_workers else math.inf
        self._peers.time_links()
        if self._settings.deadline:
            spare = datetime.fromisoformat(self._settings.deadline).timestamp() - time.time() - closing_seconds
            if spare <= _DEADLINE_MARGIN_SECONDS + 1.5 * coordinator.flush_seconds:
                coordinator.stop()
            if spare <= 0 and coordinator.seconds_ending > _DEADLINE_MARGIN_SECONDS:
                coordinator.skip_flush("the deadline left no time for the flush")
        self._reserve_time()
        self._untold += self._stats.take_findings()
        if not self._stop_reason and (reason := self._stats.stop_reason()):
            self._stop_reason = reason
            coordinator.stop()
        self.snapshot = self._take_snapshot(
            "paused" if self._owner.has_paused else "running" if self.has_started else "starting"
        )

    def _reserve_time(self) -> None:
        """--max-time includes the flush and the last files."""
        if limit := self._settings.max_time:
            reserve = self._saving_seconds + self._coordinator.flush_seconds
            self._coordinator.progress.seconds = limit - min(reserve, limit / 4)

    def _take_snapshot(self, status: str) -> Snapshot:
        if self._stage is None:
            return self._stats.snapshot(status=status, waiting_for="a script that calls gradwire.join")
        coordinator = self._coordinator
        progress = 1.0 if status == "completed" else coordinator.progress.at(coordinator.ledger.amount_done)
        is_under_way = status == "running" and progress > 0
        return self._stats.snapshot(
            status=status,
            waiting_for=coordinator.waiting_for(),
            transfers=self._peers.transfers(self._stage) if self.is_serving else [],
            progress=progress,
            seconds_left=coordinator.progress.seconds_left(progress) if is_under_way else None,
            stop_reason=None if status == "completed" else self._stop_reason,
            memory=Memory(float(self._process.memory_info().rss)),
            train_seconds=coordinator.train_seconds,
        )

    # Ending

    def _say_farewell(self, failure: GradwireError | None) -> None:
        self.stayed_to_the_end = {worker.name for worker in self._coordinator.workers.all}
        status = "failed" if failure else self._coordinator.lifecycle.status
        end = messages.End(status, str(failure or "")[: limits.MAX_TEXT_LENGTH], incarnation=secrets.token_hex(8))
        say_farewell(self._prepared, self._link, self._peers, end, self._take_events)
        self._present.model_thread.close()
        self._take_late_events()

    def _take_late_events(self) -> None:
        while (event := self._link.next_event(0)) is not None:
            if isinstance(event, Answer):
                self._on_answer(event)
            elif isinstance(event, events.Event):
                self._record(event)
        for action in self._coordinator.outbox.take():
            if isinstance(action, events.Event):
                self._record(action)


def _attempt(task: Callable[..., object], *arguments: Any) -> GradwireError | None:
    try:
        task(*arguments)
    except GradwireError as error:
        return error
    except Exception as error:
        log.debug("unexpected error", exc_info=True)
        failure = GradwireError(describe_exception(error))
        failure.__cause__ = error
        return failure
    return None
