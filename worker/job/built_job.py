"""What a worker builds for one run, once the server has said which."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gradwire.algorithms.planning import memory
from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.core.errors import JobDiffersError, UsageError
from gradwire.core.job.building import build_model
from gradwire.core.job.datasets import Data, data_difference
from gradwire.core.job.definition import Job
from gradwire.core.job.source import JobSource
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.rates import Adaptation
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.plan import Plan
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import room_in_memory
from gradwire.core.text import printable
from gradwire.protocol.messages import JobOffer, Offer
from gradwire.worker.job.engine import Engine, Result, TorchEngine
from gradwire.worker.job.samples import SampleCache, Samples
from gradwire.worker.offers import OwnModel
from gradwire.worker.sync.replica import Replica
from gradwire.worker.sync.shard import Shard

EngineMaker = Callable[["BuiltJob"], Engine]
_THERE = "on the server"


def torch_engine(built: BuiltJob) -> TorchEngine:
    return TorchEngine(built.job, built.replica.weights, built.device, built.settings)


class BuiltJob:
    def __init__(
        self,
        source: JobSource,
        offer: Offer,
        settings: Settings,
        device: torch.device,
        make_engine: EngineMaker = torch_engine,
    ) -> None:
        offered = job_in(offer)
        self.offer, self.seed, self.settings, self.device = offer, offered.seed, settings, device
        self.job, self.own, layout = build_as_offered(source, offer, settings, device)
        needed = memory.worker_bytes(layout.size, is_script=False) + 2 * layout.pull_bytes()  # and the gradients
        memory.check_fit("this worker", layout.size, needed, room_in_memory(device))
        self.model, self.replica = layout.model, Replica(Shard(Weights(layout, device)))
        self.stepper = Stepper(self.job, self.model, self.replica.weights)
        self.scaler = Scaler()
        self._stepper_saw: int | None = None  # the checksum of the weights on which the optimizer was built
        own_copy = _verified_copy(self.job, offered) if settings.local_data else None
        self.samples = Samples(SampleCache(settings.cache, offered.data.length or 0), own_copy, offered.seed)
        self._make_engine = make_engine
        self.engine = self._make_engine(self)

    def absorb(self, result: Result, plan: Plan, adaptation: Adaptation, position: int = 0) -> None:
        """Add a batch's gradient to the next push, or step with it."""
        if not result.weight:
            return
        self.replica.layout.check_buffers()
        if plan.payload == "gradient":
            self.replica.accumulate(result.gradients, result.weight)
            return
        self.replica.before_step(result.gradients, plan.drift_decay)
        self.stepper.schedulers.advance_to(position)
        self.stepper.step(result.gradients, adaptation, result.norm)
        self.replica.stepped(result.weight, result.gradients)

    def repair_optimizer(self) -> None:
        """Start its state afresh if that is no longer finite."""
        if not self.stepper.is_finite():
            self.stepper = Stepper(self.job, self.model, self.replica.weights)

    def renew_unused_optimizer(self) -> None:
        """A Lookahead copies the weights when it is built, and would pull a joiner back to its own first ones."""
        if (
            self.stepper.is_torchs
            or self.stepper.has_stepped
            or (seen := self.replica.shard.checksum()) == self._stepper_saw
        ):
            return
        self.stepper, self._stepper_saw = Stepper(self.job, self.model, self.replica.weights), seen
        self.replica.restart()

    def follow(self, offer: Offer) -> bool:
        """Whether it is of this run and job. If they have come to train more, the optimizer keeps its state."""
        if offer.promoted == self.offer.promoted or (offer.run_id, offer.job) != (self.offer.run_id, self.offer.job):
            return offer == self.offer
        layout = self.own.layout_as_offered(offer)
        self.offer, self.replica = offer, Replica(Shard(Weights(layout, self.device)))
        self.stepper.train_also(self.replica.weights)
        self.engine = self._make_engine(self)
        return True


def job_in(offer: Offer) -> JobOffer:
    if offer.job is None:
        raise UsageError("that server has no job: it waits for scripts that call gradwire.join")
    return offer.job


def build_as_offered(
    source: JobSource, offer: Offer, settings: Settings, device: torch.device
) -> tuple[Job, OwnModel, Layout]:
    offered = job_in(offer)
    if source.path and (offered.digest not in ("", source.digest) or source.differing_module(offered.modules)):
        source = source.reloaded()  # it may have been brought up to date since
    if (module := source.differing_module(offered.modules)) and not settings.ignore_job_hash:
        raise JobDiffersError(
            f"{module}, which the job imports, differs from the server's; copy it again, or join with --ignore-job-hash"
        )
    is_other_file = source.digest and offered.digest and source.digest != offered.digest
    file_problem = f"the job file {source.path} differs from the server's ({printable(offered.name)})"
    try:
        job = source.build(offered.args)
    except UsageError as error:
        raise JobDiffersError(f"{file_problem}: {error}") if is_other_file else error from None
    own = OwnModel(move_model(build_model(job, offered.seed), device))
    try:
        layout = own.layout_as_offered(offer)
    except JobDiffersError as error:
        raise JobDiffersError(f"{error}; {file_problem}") if is_other_file else error from None
    if is_other_file and not settings.ignore_job_hash:
        raise JobDiffersError(f"{file_problem}; copy it again, or join with --ignore-job-hash")
    return job, own, layout


def _verified_copy(job: Job, offered: JobOffer) -> Data:
    data = Data(job, "train", offered.seed)
    if data.is_stream:
        raise UsageError("--local-data needs a dataset that can be read by index, and train() is iterable")
    if difference := data_difference(data.fingerprint(data.batch_size, like=offered.data), offered.data, _THERE):
        raise UsageError(f"--local-data: this worker's dataset is not the server's: {difference}")
    return data
