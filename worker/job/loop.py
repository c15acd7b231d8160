"""The worker of a job: the built-in loop, which computes leased batches until the run ends."""

from __future__ import annotations

from collections.abc import Callable

from gradwire.core.errors import UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.records import Figures
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import pick_device
from gradwire.core.tensors.transfer import on_gpu
from gradwire.protocol.messages import Burst, Changed, Failed, Lease, Offer, Report
from gradwire.worker.client import Client
from gradwire.worker.hooks import LoopHooks
from gradwire.worker.job.built_job import BuiltJob, EngineMaker, torch_engine
from gradwire.worker.job.inspector import Inspector
from gradwire.worker.job.steps import Done, Outcome, Steps
from gradwire.worker.session import Session, Trained

OnBatch = Callable[[Lease, float], object]  # and its loss


class Worker(LoopHooks):
    _built: BuiltJob  # once there is a replica

    def __init__(
        self,
        source: JobSource,
        settings: Settings,
        on_batch: OnBatch | None = None,
        make_engine: EngineMaker = torch_engine,
    ) -> None:
        self._source, self._settings, self._on_batch, self._make_engine = source, settings, on_batch, make_engine
        self._device, self.has_data = pick_device(settings.device), settings.local_data
        self.client = Client(self, settings, self._device)

    def run(self) -> None:
        with on_gpu(self._device), self.client.connected():
            while session := self.client.keep_up(self.has_work):
                with self.client.distrusting():
                    self.train(session)
            self.client.leave()

    def stop(self) -> None:
        """Push what there is, the remainder too, and leave. Safe from any thread and from a signal handler."""
        self.client.stop()

    def has_work(self, session: Session) -> bool:
        return (session.may_step and session.has_lease) or self._steps.has_queued

    def train(self, session: Session) -> None:
        """On one batch. With none to start, it reads the figures of the batch that is on the GPU."""
        if self._inspector.is_full:
            session.report()
        if not (session.may_step and session.has_lease and session.orders):
            self._tell(session, self._steps.read_queued())
            return
        lease, body = session.take_lease()
        outcomes = self._steps.take(lease, body, session.orders, session.has_unpushed)
        if not any(isinstance(outcome, Failed) and outcome.number == lease.number for outcome in outcomes):
            session.count_step(lease)
        self._tell(session, outcomes)
        try:
            session.watch_frozen()
        except UsageError as error:
            self._tell(session, [Failed(lease.generation, lease.number, str(error), spoiled=True, is_mistake=True)])

    def _tell(self, session: Session, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            match outcome:
                case Done():
                    self._tell_of_batch(session, outcome)
                case Changed():
                    session.note_thawed(outcome.names)
                    return
                case Failed():
                    session.note_failed(outcome)
                    if outcome.spoiled:
                        self._built.repair_optimizer()
                        return

    def _tell_of_batch(self, session: Session, done: Done) -> None:
        lease, result, totals = done.lease, done.result, session.meter.totals
        totals["optimizer_seconds"] += done.optimizer_seconds
        totals["forward_seconds"] += result.forward_seconds
        totals["backward_seconds"] += max(0.0, result.backward_seconds)
        figures = (result.loss, result.weight, result.metrics)
        session.note_trained(Trained(lease, lease.samples, done.seconds, *figures, is_cached=done.kept))
        if self._on_batch:
            self._on_batch(lease, result.loss)

    # The hooks

    def prepare(self, offer: Offer) -> int:
        if self.replica is None or not self._built.follow(offer):
            self._forget_job()
            self._built = BuiltJob(self._source, offer, self._settings, self._device, self._make_engine)
        self.replica, self._inspector = self._built.replica, Inspector(self._built)
        self.other_precision = self._built.own.other_precision
        self._steps = Steps(self._built, self._inspector)
        return 0

    def _forget_job(self) -> None:
        """Two models may not fit the memory."""
        if self.replica:
            self.replica = None
            del self._built, self._inspector, self._steps

    def settle(self) -> None:
        if session := self.client.session:
            self._tell(session, self._steps.read_queued())

    def make_report(self, figures: Figures, bursts: list[Burst]) -> Report:
        return self._inspector.report(figures, bursts)

    def on_work_dropped(self) -> None:
        self._steps.forget()

    def on_restarted(self) -> None:
        self._built.renew_unused_optimizer()

    def on_not_finite(self) -> None:
        self._built.repair_optimizer()
