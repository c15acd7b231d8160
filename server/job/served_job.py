"""A job as the server holds it: the model that it builds, its data, and the services that come of them."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from gradwire.algorithms.planning.planner import choose_mode
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.building import build_model, copy_model
from gradwire.core.job.bundle import Bundle, make_bundle
from gradwire.core.job.datasets import Data, Fingerprint
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.source import JobSource, module_digests
from gradwire.core.job.user_code import user_code
from gradwire.core.model.base import Origin, lay_out
from gradwire.core.model.fingerprints import Fingerprints, fingerprints_of
from gradwire.core.model.layout import Entry, Layout, move_model, plain_name
from gradwire.core.model.stand_in import placeholder
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.settings.declared import Settings
from gradwire.protocol.batches import check_batch_size
from gradwire.protocol.messages import JobOffer
from gradwire.server.data.feeder import DataShape
from gradwire.server.job.mapped import MappedWeights
from gradwire.server.job.model_copy import ModelCopy
from gradwire.server.job.validation import Validator

log = logging.getLogger(__name__)


class ServedJob:
    """Call all of it inside `on_gpu(device)`."""

    def __init__(self, source: JobSource, settings: Settings, epochs: float | None, device: torch.device) -> None:
        self.source, self._settings, self._epochs, self.device = source, settings, epochs, device
        self.definition = job = source.build(settings.args or {})
        self._may_drop_base = bool(source.path) and not (job.val or job.export)
        self._mapped = MappedWeights()
        with source.reads.recording(), self._mapped.catching() if self._may_drop_base else contextlib.nullcontext():
            self.model = build_model(job, settings.seed)
        self.train = Data(job, "train", settings.seed)
        self._val = Data(job, "val", settings.seed) if job.val else None
        self._check()
        check_batch_size(self.train.sample_batch())
        self.shape = DataShape.of(job, self.train)
        self.validator: Validator | None = None
        self.bundle: Bundle | None = None
        self._modules: dict[str, str] = {}
        self.has_whole_model = True

    @property
    def may_cache(self) -> bool:
        """Whether workers may keep samples for later epochs."""
        job, repeats = self.definition, self._epochs is None or self._epochs > 1
        return job.static and repeats and not job.collate and not self.train.is_stream

    def lay_out(self, earlier: Sequence[Entry]) -> tuple[Layout, Origin]:
        layout, origin = lay_out(self.model, earlier)
        fingerprints: Fingerprints = {}
        for entry in layout.base:
            fingerprints |= fingerprints_of(layout, [entry])
            self._mapped.release()
        return layout, origin.with_fingerprints(fingerprints)

    def make_stepper(self, weights: Weights) -> Stepper:
        """By then the job has read all that a worker needs, so the files to send are known too."""
        source, settings = self.source, self._settings
        with source.reads.recording():
            stepper = Stepper(self.definition, self.model, weights)
        if source.path:
            self._modules = module_digests(source.path, source.reads) | source.modules
            self.bundle = make_bundle(source, settings.ship or (), settings.no_ship or ())
        return stepper

    def drop_base(self, layout: Layout, stepper: Stepper) -> Layout | None:
        """The layout of the model without its base, unless something on the server may compute with that.

        The model itself is left alone, since the job's code may hold it too.
        """
        is_needed = not (self._may_drop_base and stepper.is_plain)
        names = set(map(plain_name, self.model.state_dict()))
        if is_needed or not layout.base or any(entry.name not in names for entry in layout.base):
            return None
        given: dict[int, Tensor] = {id(each): each for each in (*self.model.parameters(), *self.model.buffers())}
        given |= {id(own): placeholder(e) for e, own in zip(layout.base, layout.tensors(layout.base), strict=True)}
        try:
            self.model, self.has_whole_model = copy_model(self.model, given), False
        except UsageError:  # it holds a lock or the like
            return None
        return layout.on(self.model)

    def start_validator(self, layout: Layout) -> None:
        if self._val:
            copy = ModelCopy(self.definition, self._settings.seed, layout, self.device)
            self.validator = Validator(self.definition, self._val, copy, self._settings.val_batches)

    def fingerprints(
        self, train: Fingerprint | None, val: Fingerprint | None
    ) -> tuple[Fingerprint, Fingerprint | None]:
        """Of the two datasets, over as many batches as these earlier ones were."""
        own = self.train.fingerprint(self.train.batch_size, train)
        return own, self._val.fingerprint(self._val.batch_size, val) if self._val else None

    def offer(self, train: Fingerprint) -> JobOffer:
        source, settings = self.source, self._settings
        return JobOffer(source.name, source.digest, settings.args or {}, settings.seed, train, self._modules)

    def rate_factor(self, before: float, after: float) -> float:
        with user_code("the job's schedule"):
            return rate_factor(self.definition.schedule, self.definition.warmup, before, after)

    def export(self, folder: Path) -> None:
        if self.definition.export:
            with user_code("the job's export()", GradwireError):
                move_model(self.model, self.device)
                self.model.train(not self.validator)
                self.definition.export(self.model, folder)

    def _check(self) -> None:
        job, settings = self.definition, self._settings
        if (job.warmup or job.schedule != "constant") and not (settings.steps or settings.max_time):
            if not self._epochs:
                raise UsageError("a schedule or warm-up needs the run's length: give epochs or max_time, or steps")
            if self.train.length is None:
                raise UsageError(
                    "a schedule or warm-up needs the run's length: use --steps or --max-time, or add __len__"
                )
        if (settings.best or settings.export_best) and not job.val:
            raise UsageError("--best and --export-best go by validation, and the job has no val=")
        if settings.data:
            raise UsageError("--data is for scripts: a job's server sends the batches themselves")
        if settings.export_best and not job.export:
            raise UsageError("--export-best: the job has no export=")


def settings_for(stepper: Stepper, settings: Settings) -> Settings:
    """Some optimizers can step only on the server."""
    mode = choose_mode(settings)
    if (reason := stepper.why_on_server()) and mode == "local":
        raise UsageError(f"in local mode each worker steps its own optimizer, and {reason}: use --mode sync")
    if reason and mode == "auto":
        log.info("the server takes every step (--mode sync), because %s", reason)
        return dataclasses.replace(settings, mode="sync", scaling=settings.scaling or "auto")
    if stepper.schedulers.hidden and mode in ("auto", "local"):
        log.warning(
            "the scheduler inside optimizer() starts anew on each worker that joins, and on a resume; "
            "`return optimizer, scheduler` makes it follow the run"
        )
    return settings
