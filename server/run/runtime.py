"""The parts of a server that are built for one layout of the model, and the threads that work for them.

Thawed weights, or a view that a worker brings back, end a runtime. The run then goes on with the next.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradwire.algorithms.measurements import ModelFacts
from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core import clock
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.model.layout import read_tensors
from gradwire.core.tensors.devices import usable_cores
from gradwire.core.tensors.transfer import on_gpu
from gradwire.protocol import messages, network
from gradwire.server.control.bookmarks import moved_to
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.control.members.membership import Identity
from gradwire.server.control.state.actions import ShareData
from gradwire.server.control.work.leasing import Caching
from gradwire.server.data.feeder import Feeder
from gradwire.server.data.progress import Progress
from gradwire.server.guard.guard import Guard
from gradwire.server.job.recomputing import Recomputer
from gradwire.server.model.global_model import DIVERGED
from gradwire.server.model.update_log import UpdateLog
from gradwire.server.run.arithmetic import ModelThread
from gradwire.server.run.reported import ReportedValidations
from gradwire.server.run.saving import Saver
from gradwire.server.run.setup import RunSetup
from gradwire.server.run.upkeep import Continuation
from gradwire.server.run.validating import Validations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaterView:
    """A worker holds rounds that came after the server's checkpoint."""

    worker: str
    header: messages.LostView
    body: memoryview


class Runtime:
    def __init__(
        self,
        setup: RunSetup,
        state: dict[str, Any] | None,
        stats_state: Callable[[], Any],
        post: Callable[[object], None],
        returning: int | None = None,
    ) -> None:
        """`state` is an earlier coordinator's. No thread starts before it has work."""
        self._setup, self._stats_state, self._post, job = setup, stats_state, post, setup.job
        self.coordinator = coordinator = _make_coordinator(setup, state, returning)
        self.changed: dict[str, Tensor | None] = {}  # frozen weights, and their new values
        self.later_view: LaterView | None = None
        self._feeder: Feeder | None = None
        self._is_feeding = False
        self._open_data(coordinator.ledger.restart_point)
        self._feeding = clock.executor(1, "feeder")
        can_compute = job and job.has_whole_model
        guard = Guard(setup.model, Recomputer(job, setup.model, setup.settings.seed) if job and can_compute else None)
        self.model_thread = thread = ModelThread(setup.model, guard, post)
        self.saver = Saver(setup, coordinator, thread, stats_state, post)
        validator = job.validator if job else None
        self.validations = Validations(setup, validator, coordinator, thread, post) if validator else None
        self.reported = ReportedValidations(setup, coordinator, post)

    @property
    def shards(self) -> int:
        return self._feeder.shards if self._feeder else 1

    @property
    def closing_seconds(self) -> float:
        """About how long the last validation and the last files take."""
        return self.saver.seconds + (1.5 * self.validations.seconds if self.validations else 0.0)

    def feed(self) -> None:
        if self._feeder and self.coordinator.wants_batches and not self._is_feeding:
            self._is_feeding = True
            self._feeding.submit(self._take_batches, self._feeder)

    def start_upkeep(self) -> None:
        self.saver.start_if_due()
        if self.validations:
            self.validations.start_if_due()

    def share_data(self, action: ShareData) -> None:
        self._setup.manifest.share(action.data)
        self._open_data(action.start)
        with contextlib.suppress(OSError):  # a full disk does not stop the training
            self._setup.folder.save_manifest()

    # What ends it

    def note_changed(self, names: Iterable[str]) -> None:
        """Frozen weights that the server's own step has thawed or moved."""
        self.changed = dict.fromkeys(names) | self.changed

    def hear_of_change(self, message: messages.Changed, body: memoryview) -> None:
        """The first worker's values stand. Raises PeerError."""
        layout = self._setup.model.layout
        entries = [entry for entry in layout.untrained if entry.name in set(message.names)]
        if not entries or not all(entry.is_float for entry in entries):
            raise PeerError("it names no frozen weights that could be trained")
        values = read_tensors(entries, body) if len(body) or not all(entry.is_held for entry in entries) else []
        if not all(value.float().isfinite().all() for value in values):
            raise PeerError("its frozen weights are no longer finite")
        told = dict(zip((entry.name for entry in entries), values, strict=False))
        for name in (entry.name for entry in entries if self.changed.get(entry.name) is None):
            self.changed[name] = told.get(name)

    def take_later_view(self, view: LaterView) -> None:
        self.later_view = view
        self.coordinator.lifecycle.abandon()

    def close(self) -> None:
        with contextlib.closing(self.model_thread):
            self._feeding.shutdown()
        self._close_upkeep()

    def with_changed_trained(self) -> Runtime:
        """After `close`. If the run has ended meanwhile, so has the next runtime."""
        log.info(
            "%d frozen tensor(s) changed, such as %s; they now count as trained", len(self.changed), min(self.changed)
        )
        self._setup.promote(self.changed)
        following = self._following(self.coordinator.state_dict(), len(self.coordinator.workers.all))
        following.coordinator.lifecycle.follow(self.coordinator.lifecycle)
        return following

    def with_later_view(self, view: LaterView) -> Runtime:
        """After `close`."""
        version, bookmark = view.header.version, view.header.bookmark
        try:
            self._setup.model.take_view(view.body)
        except PeerError as error:
            raise GradwireError(f"{view.worker} has later weights than the checkpoint, but {error}") from None
        log.info("%s brought back the work up to round %d, which the checkpoint lacked", view.worker, version)
        return self._following(moved_to(self.coordinator.state_dict(), version, bookmark), bookmark.loops)

    def finish(self, has_failed: bool) -> None:
        """Save the last weights. Unless the run has failed, also validate and export them."""
        self._close_upkeep()
        model = self._setup.model
        if not model.is_finite():  # the last rounds are not published, so no codec has looked
            model.return_to_view()  # a CentralServer's model is the user's own
            if not has_failed:
                raise GradwireError(DIVERGED)
        elif has_failed and self.coordinator.rounds.applied:
            self.saver.save_last()
        elif not has_failed:
            values = self.saver.save_last()
            if self.validations:
                self.validations.run_last(values)
            self._export()

    def _export(self) -> None:
        setup, layout = self._setup, self._setup.model.layout
        if setup.job is None:
            return
        with on_gpu(setup.job.device):
            if setup.settings.export_best and (best := setup.store.read_best()):
                entries = [entry for entry in (*layout.trained, *layout.buffers) if entry.name in best]
                layout.assign(entries, [best[entry.name] for entry in entries])
                setup.model.extra_state.write(best)
            setup.job.export(setup.folder.path)

    def _close_upkeep(self) -> None:
        if self.validations:
            self.validations.close()
        self.reported.close()
        self.saver.close()

    def _following(self, state: dict[str, Any], returning: int) -> Runtime:
        following = Runtime(self._setup, state, self._stats_state, self._post, returning)
        if not self._setup.job:  # a worker's view restores only a server that has its layout
            following.saver.ask()
        return following

    def _open_data(self, start: tuple[int, int]) -> None:
        setup, shape = self._setup, self._setup.data_shape
        self._feeder = Feeder(shape, setup.settings.seed, setup.epochs, start, setup.settings.steps) if shape else None

    def _take_batches(self, feeder: Feeder) -> None:
        def supply() -> None:
            self._is_feeding = False
            if feeder is self._feeder:
                self.coordinator.supply(batches, exhausted)

        try:
            batches, exhausted = feeder.take()
            self._post(Continuation(self.coordinator, supply))
        except Exception as error:
            self._post(error)


def _make_coordinator(setup: RunSetup, state: dict[str, Any] | None, returning: int | None) -> Coordinator:
    job, settings, model, layout, stepper = (
        setup.job,
        setup.settings,
        setup.model,
        setup.model.layout,
        setup.model.stepper,
    )
    version = state["rounds"] if state else 0
    digests = (layout.fingerprint, model.frozen_digest, model.buffers_digest())
    steps_locally, unscaled = (bool(stepper.hooks), unknown_among(stepper.optimizers)) if stepper else (True, "")
    machine = (network.current.get().host_name(), usable_cores())
    return Coordinator(
        settings,
        ModelFacts(layout.shapes, setup.is_adaptive, layout.pull_bytes(), steps_locally, unscaled),
        UpdateLog(version, model.view_checksum, layout.pull_bytes(), len(model.fragments.parts)),
        Progress(setup.epochs, settings.max_time, job.rate_factor if job else lambda *_: 1.0, settings.steps),
        Identity(secrets.token_hex(4), *digests, version, *machine, job is not None, setup.manifest.shared),
        Caching(job.shape.length or 0, shards_stay=job.shape.sampler is None) if job and job.may_cache else None,
        state,
        returning,
    )
