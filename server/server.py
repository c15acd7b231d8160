"""The serving thread. It joins the coordinator to the link, the clock and the disk."""

from __future__ import annotations

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from gradwire.core import clock, events
from gradwire.core.errors import GradwireError
from gradwire.core.files import write_json
from gradwire.core.job.user_code import describe_exception
from gradwire.core.records import EventDict, Memory, Snapshot
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages, network
from gradwire.protocol.endpoint import Closed, Opened, Received
from gradwire.server.control.coordinator import TICK_SECONDS, Coordinator
from gradwire.server.control.state.actions import Deliver, Drop, Send, ShareData
from gradwire.server.control.state.phase import Phase
from gradwire.server.job.loading import Delivery, Loader, Unreadable
from gradwire.server.model.requests import Answer, RoundClosed
from gradwire.server.network.ending import StopRequest, announce_end
from gradwire.server.network.first_model import FirstModelUpload
from gradwire.server.network.owner import Owner
from gradwire.server.network.peers import Peers
from gradwire.server.run.runtime import Runtime
from gradwire.server.run.setup import RunSetup
from gradwire.server.run.upkeep import Continuation
from gradwire.server.stats.aggregator import Stats
from gradwire.server.stats.callbacks import Callback, Callbacks
from gradwire.server.storage import keys
from gradwire.server.storage.metrics_file import MetricsFile
from gradwire.server.storage.summary import make_summary

log = logging.getLogger(__name__)

_EVENTS_PER_TURN = 512


class Server:
    """Making one binds the port and claims the run folder; `run` or `close` gives both back."""

    _runtime: Runtime  # once the run has a model

    def __init__(self, setup: RunSetup, address: Address) -> None:
        self._setup, self._settings = setup, setup.settings
        self._stats = Stats(
            setup.name, setup.settings.window, patience=setup.settings.early_stop, best=setup.settings.best
        )
        self.is_serving, self.has_started, self.was_stopped = True, False, False
        self.stayed_to_the_end: set[str] = set()  # workers, by name
        self._stop_reason: str | None = None
        self._process, self._saving_seconds = psutil.Process(), 0.0
        self._untold: list[EventDict] = []
        self._most_workers: Callable[[], float] = lambda: math.inf
        self._loader: Loader | None = None
        self.keys = keys.keys_for_run(self._settings, address, setup.folder.path)
        with contextlib.ExitStack() as self._resources:
            self._link = network.current.get().listen(address, self._settings.timeout, self.keys)
            self._resources.callback(self._link.close)
            if setup.has_model:
                self._open_first_runtime()
            setup.folder.create()
            if self.keys:
                keys.store_with_run(self.keys, setup.folder.path)
            if setup.has_model:
                setup.begin_attempt()
            self._owner = Owner(setup, self._link, self.keys, self.stop)
            self._resources = self._resources.pop_all()
        self.address = self._link.address
        self.bundle = setup.bundle if self.keys else None  # never in the clear
        self._peers = Peers(setup, self._link, self._owner, self.bundle, self._record)
        self.snapshot = self._take_snapshot("starting")

    @property
    def model_path(self) -> Path | None:
        """Where the last weights are, once they are saved."""
        return self._setup.store.model_path

    @property
    def identity(self) -> tuple[str, dict[str, Any]]:
        """The run's id, and the settings that it remembers."""
        return self._setup.run_id, self._setup.remembered

    @property
    def has_model(self) -> bool:
        return self._setup.has_model

    @property
    def _coordinator(self) -> Coordinator:
        return self._runtime.coordinator

    def follow_blocks(self, earlier_blocks: int) -> None:
        """It serves a later block of its scripts, so a copy that is still in an earlier one is refused."""
        self._setup.follow_blocks(earlier_blocks)

    def wait_for_at_most(self, workers: Callable[[], int]) -> None:
        self._most_workers = workers

    def stop(self) -> None:
        """Finish with a checkpoint and the summary. Safe from any thread and from a signal handler."""
        self.was_stopped = True
        self._link.post(StopRequest())
        if not self.is_serving:
            self._setup.store.gives_up.set()

    def skip_flush(self) -> bool:
        """Stop without the workers' remainders. False if it is past that. Safe wherever `stop` is."""
        self._link.post(StopRequest(skips_flush=True))
        return self.is_serving

    def fail(self, error: GradwireError) -> None:
        self._link.post(error)

    def close(self) -> None:
        self._resources.close()

    def run(self, callbacks: Sequence[Callback] = (), is_awaited: Callable[[], bool] = lambda: True) -> dict[str, Any]:
        """The summary. A failed run writes its summary too, and then raises.

        A server with no model gives up once nobody is connected and no worker `is_awaited`.
        """
        setup = self._setup
        with contextlib.closing(self):
            self._link.start()
            if not setup.has_model and not self._wait_for_model(is_awaited):
                self.is_serving = False
                return {"status": "stopped", "folder": str(setup.folder.path)}
            own = setup.job.definition.callbacks if setup.job else ()
            with (
                contextlib.closing(MetricsFile(setup.folder.path / "metrics.jsonl")) as metrics,
                contextlib.closing(Callbacks([metrics, *own, *callbacks])) as everyone,
            ):
                return self._end(_attempt(self._serve, everyone), everyone)

    # Starting

    def _wait_for_model(self, is_awaited: Callable[[], bool]) -> bool:
        """False if the server is stopped first."""
        upload = FirstModelUpload(self._setup, self._link)
        while not self.has_model:
            self._owner.serve(None)
            for event in self._take_events(TICK_SECONDS):
                match event:
                    case Received():
                        upload.hear(event.peer, event.message, event.body)
                    case Closed():
                        upload.leave(event.peer)
                    case Exception():
                        raise event
                    case StopRequest():
                        return False
                if self.has_model:
                    break
            if self._seconds_to_deadline() < 0 or not (self._peers.open or self.has_model or is_awaited()):
                return False
        self._open_first_runtime()
        self._setup.begin_attempt()
        upload.offer_anew()
        return True

    def _open_first_runtime(self) -> None:
        setup = self._setup
        if state := setup.take_checkpoint():
            self._stats.load_state_dict(state["stats"])
            torch.set_rng_state(state["rng"])
        self._switch_to(Runtime(setup, state and state["coordinator"], self._stats.state_dict, self._link.post))
        self._resources.callback(lambda: self._runtime.close())
        if setup.job:
            self._loader = Loader(setup.job.source, self._settings, setup.job.train, self._link)
            self._resources.callback(self._loader.close)

    def _switch_to(self, runtime: Runtime) -> None:
        self._runtime, layout = runtime, self._setup.model.layout
        matrices = {entry.name: entry.size for entry in layout.trained if sum(n > 1 for n in entry.shape) > 1}
        self._link.limit_inbox(limits.inbox_bytes(layout.size))
        self._stats.set_model(layout.size, matrices, runtime.shards)

    # Serving

    def _serve(self, callbacks: Callbacks) -> None:
        setup, coordinator = self._setup, self._coordinator
        place = (setup.manifest.attempts, coordinator.rounds.applied, coordinator.ledger.samples)
        self._record(events.Started(1, *place, setup.name, setup.model.layout.size, self._runtime.shards))
        if self._runtime.validations:
            self._runtime.validations.run_first()
        self._saving_seconds = self._runtime.closing_seconds
        while self._coordinator.lifecycle.phase is not Phase.ENDED:
            self._serve_runtime(callbacks)
            if self._runtime.changed or self._runtime.later_view:
                self._open_next_runtime()

    def _serve_runtime(self, callbacks: Callbacks) -> None:
        runtime, coordinator, ticked_at = self._runtime, self._coordinator, 0.0
        coordinator.reserve_time(self._saving_seconds)
        while True:
            runtime.feed()
            for event in self._take_events(coordinator.next_deadline - clock.now()):
                self._handle(event)
                if runtime.later_view:
                    return
            now = clock.now()
            coordinator.advance(now)
            self._act()
            self.has_started |= coordinator.lifecycle.has_started
            if coordinator.lifecycle.phase is Phase.ENDED:
                return
            runtime.start_upkeep()
            if now - ticked_at >= TICK_SECONDS:
                ticked_at = now
                self._tick()
                callbacks.tell(self._untold)
                self._untold = []

    def _open_next_runtime(self) -> None:
        """Unless the run has ended, its workers join it again."""
        earlier, reason = self._runtime, messages.NEW_LAYOUT
        earlier.close()
        if view := earlier.later_view:
            self._drain()
            self._switch_to(earlier.with_later_view(view))
            bookmark, reason = view.header.bookmark, "the server has taken a worker's later weights"
            self._record(events.Recovered(view.worker, view.header.version, bookmark.done, bookmark.samples))
        else:
            self._switch_to(earlier.with_changed_trained())
        if self._coordinator.lifecycle.phase is not Phase.ENDED:
            for worker in earlier.coordinator.workers.all:
                self._record(events.WorkerChanged(worker.name, "left", "it joins again"))
            self._peers.drop_all(reason)  # those not yet admitted hold the old offer

    def _drain(self) -> None:
        """No answer for a runtime that was abandoned may reach the next."""
        self._link.post(last := object())
        kept = []
        while (event := self._link.next_event(TICK_SECONDS)) is not last:
            if isinstance(event, Opened | Closed):
                self._peers.note(event)
            elif isinstance(event, StopRequest | Exception):
                kept.append(event)
        for event in kept:
            self._link.post(event)

    def _take_events(self, timeout: float) -> Iterator[object]:
        """It deals with what means the same in every phase, and yields the rest."""
        for turn in range(_EVENTS_PER_TURN):
            match event := self._link.next_event(0 if turn else min(timeout, TICK_SECONDS)):
                case None:
                    return
                case Received(message=messages.Ask()):
                    self._peers.tell_status(event.peer, self.snapshot)
                case Received(message=messages.WantCode() | messages.WantData() as request):
                    self._peers.send_files(event.peer, request)
                case Received(message=messages.Report() as report) if event.peer in self._peers.admitted:
                    self._peers.hear_report(self._runtime, event.peer, report, self.snapshot)
                case events.Event():
                    self._record(event)
                case Opened() | Closed():
                    self._peers.note(event)
                    yield event
                case _ if isinstance(event, Answer):  # also after a failure, so that the ledger matches the weights
                    self._on_answer(event)
                case _:
                    yield event

    def _on_answer(self, answer: Answer) -> None:
        if isinstance(answer, RoundClosed):
            self._runtime.note_changed(answer.changed)
            if answer.attributes:
                self._peers.tell_workers(messages.Extra(answer.attributes))
        self._coordinator.answered(answer, clock.now())

    def _handle(self, event: object) -> None:
        coordinator = self._coordinator
        match event:
            case Received():
                self._peers.hear(event, self._runtime)
            case Closed():
                coordinator.leave(event.peer, event.reason)
            case Continuation() if event.coordinator is coordinator:
                event.run()
            case Unreadable():
                coordinator.note_unreadable(event.peer, event.lease, event.reason)
            case StopRequest():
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
                    deliveries.append((action.peer, action.lease, action.batch))
                case ShareData():
                    self._runtime.share_data(action)
                case Drop():
                    self._link.drop(action.peer, action.reason)
                case events.Event():
                    self._record(action)
                case _:
                    self._runtime.model_thread.request(action)
        if self._loader:
            self._loader.deliver(deliveries)

    def _record(self, event: events.Event) -> None:
        seconds = round(self._coordinator.progress.elapsed, 4)
        self._stats.record(event, seconds)
        if event.is_logged:
            self._untold.append(event.as_dict(seconds))

    def _tick(self) -> None:
        coordinator = self._coordinator
        self._owner.serve(self._runtime)
        coordinator.expect_at_most(self._most_workers())
        self._peers.time_links()
        coordinator.end_within(self._seconds_to_deadline() - self._runtime.closing_seconds)
        coordinator.reserve_time(self._saving_seconds)
        self._untold += self._stats.take_findings()
        if not self._stop_reason and (reason := self._stats.stop_reason()):
            self._stop_reason = reason
            coordinator.stop()
        self.snapshot = self._take_snapshot(
            "paused" if self._owner.has_paused else "running" if self.has_started else "starting"
        )

    def _seconds_to_deadline(self) -> float:
        deadline = self._settings.deadline
        return datetime.fromisoformat(deadline).timestamp() - time.time() if deadline else math.inf

    def _take_snapshot(self, status: str) -> Snapshot:
        if not self.has_model:
            return self._stats.snapshot(status=status, waiting_for="a script that calls gradwire.join")
        coordinator = self._coordinator
        progress = 1.0 if status == "completed" else coordinator.share_done
        is_under_way = status == "running" and progress > 0
        return self._stats.snapshot(
            status=status,
            waiting_for=coordinator.waiting_for(),
            transfers=self._peers.transfers(self._runtime) if self.is_serving else [],
            progress=progress,
            seconds_left=coordinator.progress.seconds_left(progress) if is_under_way else None,
            stop_reason=None if status == "completed" else self._stop_reason,
            memory=Memory(float(self._process.memory_info().rss)),
            train_seconds=coordinator.train_seconds,
        )

    # Ending

    def _end(self, failure: GradwireError | None, callbacks: Callbacks) -> dict[str, Any]:
        setup, coordinator, self.is_serving = self._setup, self._coordinator, False
        _attempt(self._announce_end, failure)
        self.close()
        self._untold += self._stats.take_findings()
        saving_failure = _attempt(self._runtime.finish, failure is not None)
        setup.model.weights.release()
        if failure and saving_failure:
            log.error("%s", saving_failure)
        failure = failure or saving_failure
        self._take_late_events()
        self._stats.assess(coordinator.progress.elapsed)
        self._untold += self._stats.take_findings()
        self.snapshot = self._take_snapshot("failed" if failure else coordinator.lifecycle.status)
        cause = str(failure) if failure else None
        hashes = {"job": (setup.job and setup.job.source.digest) or None, "resumed_checkpoint": setup.resumed_from}
        summary = make_summary(self.snapshot, setup.folder, hashes, coordinator.ledger.skipped, cause)
        self._record(events.Ended(summary["status"], cause))
        callbacks.tell(self._untold)
        writing_failure = _attempt(write_json, setup.folder.path / "summary.json", summary)
        if failure := failure or writing_failure:
            raise failure
        return summary

    def _announce_end(self, failure: GradwireError | None) -> None:
        self.stayed_to_the_end = {worker.name for worker in self._coordinator.workers.all}
        status = "failed" if failure else self._coordinator.lifecycle.status
        end = messages.End(status, str(failure or "")[: limits.MAX_TEXT_LENGTH], incarnation=secrets.token_hex(8))
        announce_end(self._setup, self._link, self._peers, self._runtime, end, self._take_events)
        self._runtime.model_thread.close()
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
