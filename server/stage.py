"""The parts of a server that are built for one layout of the model. Thawed weights or a recovered view end a stage."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwire.algorithms.measurements import ModelFacts
from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.user_code import user_code
from gradwire.core.model.devices import usable_cores
from gradwire.core.model.layout import read_tensors
from gradwire.protocol import messages, network
from gradwire.server.background import BackgroundWork, Continuation
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.control.leasing import Caching
from gradwire.server.control.membership import Identity
from gradwire.server.data.feeder import Feeder
from gradwire.server.data.progress import Progress
from gradwire.server.model.arithmetic import ModelThread
from gradwire.server.model.auditing import Auditor
from gradwire.server.model.guard import Guard
from gradwire.server.model.update_log import UpdateLog
from gradwire.server.preparation import Preparation
from gradwire.server.recomputing import Recomputer


class Stage:
    def __init__(
        self,
        prepared: Preparation,
        state: dict[str, Any] | None,
        stats_state: Callable[[], Any],
        post: Callable[[object], None],
        returning: int | None = None,
    ) -> None:
        """`state` is an earlier coordinator's. No thread starts before it has work."""
        self._prepared, self._post, self.offer = prepared, post, prepared.offer
        self.coordinator = _make_coordinator(prepared, state, returning)
        self.changed: dict[str, Tensor | None] = {}  # frozen weights, and their new values
        self.recovered: tuple[str, messages.LostView, memoryview] | None = None  # and who brought it
        self._feeder: Feeder | None = None
        self._is_feeding = False
        if not prepared.source.is_for_scripts or prepared.manifest.recipe.get("shared"):
            self.open_data()
        self._feeding = clock.executor(1, "feeder")
        self.model_thread = ModelThread(prepared.global_model, post, _make_guard(prepared))
        self.background = BackgroundWork(prepared, self.coordinator, self.model_thread, stats_state, post)

    @property
    def shards(self) -> int:
        return self._feeder.shards if self._feeder else 1

    def open_data(self) -> None:
        prepared, start = self._prepared, self.coordinator.ledger.restart_point
        settings = prepared.settings
        self._feeder = Feeder(prepared.job, prepared.train, settings.seed, prepared.epochs, start, settings.steps)

    def feed(self) -> None:
        if self._feeder and self.coordinator.wants_tickets and not self._is_feeding:
            self._is_feeding = True
            self._feeding.submit(self._take_tickets, self._feeder)

    def note_changed(self, message: messages.Changed, body: memoryview) -> None:
        """The first worker's values stand. Raises PeerError."""
        entries = [entry for entry in self._prepared.layout.frozen if entry.name in set(message.names)]
        tensors = self._prepared.layout.tensors(entries)
        if not entries or not all(tensor.is_floating_point() for tensor in tensors):
            raise PeerError("it names no frozen weights that could be trained")
        values = read_tensors(entries, body) if len(body) else []
        if not all(value.float().isfinite().all() for value in values):
            raise PeerError("its frozen weights are no longer finite")
        told = dict(zip((entry.name for entry in entries), values, strict=False))
        for name in (entry.name for entry in entries if self.changed.get(entry.name) is None):
            self.changed[name] = told.get(name)

    def close(self) -> None:
        with contextlib.closing(self.model_thread):
            self._feeding.shutdown()

    def _take_tickets(self, feeder: Feeder) -> None:
        def supply() -> None:
            self._is_feeding = False
            self.coordinator.supply(tickets, exhausted)

        try:
            tickets, exhausted = feeder.take()
            self._post(Continuation(self.coordinator, supply))
        except Exception as error:
            self._post(error)


def _make_guard(prepared: Preparation) -> Guard:
    """A server for scripts has neither their code nor their data, and so cannot audit."""
    auditor = None if prepared.source.is_for_scripts else Auditor(Recomputer(prepared), prepared.layout.size)
    return Guard(prepared.global_model, auditor)


def _make_coordinator(prepared: Preparation, state: dict[str, Any] | None, returning: int | None) -> Coordinator:
    job, settings, model, layout = prepared.job, prepared.settings, prepared.global_model, prepared.layout

    def schedule(before: float, after: float) -> float:
        with user_code("the job's schedule"):
            return rate_factor(job.schedule, job.warmup, before, after)

    repeats = prepared.epochs is None or prepared.epochs > 1
    may_cache = job.static and repeats and not job.collate and not prepared.train.is_stream
    version = state["rounds"] if state else 0
    digests = (layout.fingerprint, prepared.frozen_digest, model.buffers_digest())
    steps_locally = prepared.source.is_for_scripts or bool(model.stepper.hooks)
    unscaled = unknown_among(model.stepper.optimizers)
    machine = (network.current.get().host_name(), usable_cores())
    return Coordinator(
        settings,
        ModelFacts(layout.shapes, model.stepper.is_adaptive, layout.pull_bytes(), steps_locally, unscaled),
        UpdateLog(version, model.view_checksum, layout.pull_bytes(), len(model.fragments.parts)),
        Progress(prepared.epochs, settings.max_time, schedule, settings.steps),
        Identity(secrets.token_hex(4), *digests, version, *machine, prepared.source.is_for_scripts),
        Caching(prepared.train.length or 0, shards_stay=job.sampler is None) if may_cache else None,
        state,
        returning,
    )
