"""The worker of a job: it computes leased batches until the run ends."""

from __future__ import annotations

import logging

from gradwire.core.errors import RunFailedError
from gradwire.core.job.source import JobSource
from gradwire.core.model.devices import pick_device
from gradwire.core.model.transfer import on_gpu
from gradwire.core.settings.declared import Settings
from gradwire.core.text import printable
from gradwire.protocol import messages
from gradwire.worker.client import Client
from gradwire.worker.job_session import JobSession, OnBatch
from gradwire.worker.training import EngineMaker, Training, torch_engine

log = logging.getLogger(__name__)


class Worker(Client):
    def __init__(
        self,
        source: JobSource,
        settings: Settings,
        on_batch: OnBatch | None = None,
        make_engine: EngineMaker = torch_engine,
    ) -> None:
        super().__init__(settings, pick_device(settings.device))
        self._source, self._on_batch, self._make_engine = source, on_batch, make_engine
        self._training: Training | None = None
        self._is_stopping = False

    def stop(self) -> None:
        """Push what there is, the remainder too, and leave. Safe from any thread and from a signal handler."""
        self._is_stopping = True

    def run(self) -> None:
        with on_gpu(self._device), self._connected():
            while not self._is_stopping:
                self._turn(may_wait=True)
            self._say_goodbye()

    def _on_offer(self, peer: int, offer: messages.Offer) -> None:
        earlier = self._training
        if earlier and earlier.offer.promoted != offer.promoted and _is_same_job(earlier.offer, offer):
            earlier.lay_out(offer)
        elif earlier is None or earlier.offer != offer:
            earlier = self._training = self._link.prepare = None  # frees the last run's model first
            self._training = Training(self._source, offer, self._settings, self._device, self._make_engine)
        assert self._training
        self._apply_to_join(peer, self._training.replica, self._training.samples.has_own_copy)

    def _open_session(self, peer: int, welcome: messages.Welcome) -> JobSession | None:
        training = self._training
        return JobSession(training, self._link, peer, welcome, self._codec, self._on_batch) if training else None

    def _on_end(self, end: messages.End, body: memoryview) -> None:
        if self._session:
            log.info("the run has %s; this worker computed %d batches", printable(end.status), self._session.batches)
        self._say_goodbye(with_push=False)
        if self._settings.stay:
            self._begin_waiting()
        elif end.status == "failed":
            raise RunFailedError(f"the run failed on the server: {printable(end.reason, keep_lines=True)}")
        else:
            self.stop()


def _is_same_job(one: messages.Offer, other: messages.Offer) -> bool:
    return (one.run_id, one.job_digest, one.args) == (other.run_id, other.job_digest, other.args)
