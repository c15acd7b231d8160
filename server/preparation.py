"""Everything that a run needs before it serves: settings, model, data and, on a resume, its earlier state."""

from __future__ import annotations

import dataclasses
import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from gradwire.algorithms.planning.planner import choose_mode
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.files import folder_bytes
from gradwire.core.job.building import build_model
from gradwire.core.job.bundle import Bundle, make_bundle
from gradwire.core.job.datasets import Data, Fingerprint, data_difference
from gradwire.core.job.definition import Job
from gradwire.core.job.source import JobSource, module_digests
from gradwire.core.job.stepper import Stepper
from gradwire.core.model.devices import pick_device
from gradwire.core.model.layout import Entry, Layout, first_difference, move_model, stand_in
from gradwire.core.model.modes import enter_training_mode
from gradwire.core.model.transfer import CPU, on_gpu
from gradwire.core.settings.config import overlay
from gradwire.core.settings.declared import DECLARED, Settings, read_settings
from gradwire.protocol.batches import check_batch_size
from gradwire.protocol.messages import Offer
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.true_weights import TrueWeights
from gradwire.server.model_copy import ModelCopy
from gradwire.server.storage.checkpoints import tensors_of
from gradwire.server.storage.run_folder import Manifest, RunFolder
from gradwire.server.storage.safekeeping import Safekeeping, has_large_base, newest_weights
from gradwire.server.storage.stored_weights import check_savable, file_digest, load_weights
from gradwire.server.validation import Validator

log = logging.getLogger(__name__)

_THERE = "in the run to resume"
_SMALL_MODEL_WEIGHTS = 2**24
_WEIGHTS_FOR_A_GPU = 2**22  # below this, launching kernels takes longer than the CPU's passes
_COPIES_ON_A_GPU = 8  # weights, view, sums, the optimizer's state and a copy for validation


def with_remembered(folder: RunFolder, chosen: Mapping[str, Any]) -> dict[str, Any]:
    stored = folder.manifest.settings if folder.manifest else {}
    if "mode" in chosen and chosen["mode"] != stored.get("mode", "auto"):  # another mode's options would be refused
        options = ("local_steps", "outer_lr", "outer_momentum", "staleness", "round_batches")
        stored = {name: value for name, value in stored.items() if name not in options}
    try:  # the file may have been edited
        known = read_settings(
            "run", {k: v for k, v in stored.items() if k in DECLARED and "run" in DECLARED[k].commands}
        )
    except UsageError as error:
        raise UsageError(f"{folder.path / 'run.json'}: {error}") from None
    return overlay(known, chosen)


def check_settings(settings: Settings) -> None:
    choose_mode(settings)
    for spec in filter(None, (settings.up, settings.down)):
        parse_codec(spec)


def _arithmetic_device(device: torch.device, layout: Layout) -> torch.device:
    """The server's GPU, if the model is worth it and leaves most of the memory to workers on the same card."""
    if device.type != "cuda" or layout.size < _WEIGHTS_FOR_A_GPU:
        return CPU
    return device if _COPIES_ON_A_GPU * 4 * layout.size < torch.cuda.mem_get_info(device)[0] / 4 else CPU


class Preparation:
    # Once it `has_model`. A server with no job has none until a script brings it.
    job: Job
    model: nn.Module
    layout: Layout
    global_model: GlobalModel
    manifest: Manifest
    validator: Validator | None

    def __init__(self, source: JobSource, chosen: Mapping[str, Any], folder: RunFolder, endless: bool = False) -> None:
        """`chosen` includes the remembered settings. An `endless` run has no default limit. Nothing is written yet."""
        self.source, self.folder = source, folder
        self.run_id = folder.manifest.id if folder.manifest else secrets.token_hex(8)
        self.remembered = {name: value for name, value in chosen.items() if DECLARED[name].remembered}
        if "init_from" in chosen:
            self.remembered["init_from"] = str(Path(chosen["init_from"]).expanduser().resolve())
        self.settings = settings = Settings(**chosen)
        is_open_ended = settings.steps or settings.max_time or endless or source.is_for_scripts
        self.epochs = settings.epochs or (None if is_open_ended else 1.0)
        self.safekeeping = Safekeeping(folder, settings)
        self.has_model = False
        self.earlier_blocks = 0  # of the launched script
        self.bundle: Bundle | None = None
        self._modules: dict[str, str] = {}
        earlier = folder.manifest
        if earlier and earlier.recipe.get("is_for_scripts", False) != source.is_for_scripts:
            was = "had a job: name it" if source.is_for_scripts else "was one of scripts: name no job"
            raise UsageError(f"cannot resume, because the run in {folder.path} {was}")
        if not source.is_for_scripts:
            self._prepare(source.build(settings.args or {}))
            return
        if choose_mode(settings) not in ("auto", "local"):
            raise UsageError("scripts step their own optimizers, so their run takes --mode auto or local")
        for name in ("args", "best", "export_best"):
            if getattr(settings, name):
                raise UsageError(f"{DECLARED[name].flag} needs a job")
        if earlier and self.safekeeping.has_weights():  # or else the first script brings them, as at the start
            self.adopt(earlier.layout, None, earlier.recipe["optimizer"] != "SGD")

    def adopt(self, entries: Sequence[Entry], values: Sequence[Tensor] | None, is_adaptive: bool) -> None:
        """Stand in for the scripts' model. Its optimizer never steps, and only tells the planner of their kind."""
        model, kind = stand_in(entries, values), torch.optim.Adam if is_adaptive else torch.optim.SGD
        self._prepare(
            Job(model=lambda: model, train=lambda: range(1), optimizer=lambda m: kind(m.parameters(), lr=0.0))
        )

    def share_dataset(self, length: int, batch_size: int, drop_last: bool) -> bool:
        """Whether this is the first that the run hears of the scripts' common dataset."""
        known, told = self.manifest.recipe.get("shared"), [length, batch_size, drop_last]
        if known and known != told:
            wording = "{} samples in batches of {}, drop_last={}"
            raise UsageError(
                f"run.batches() has {wording.format(*told)} here, and {wording.format(*known)} in this run"
            )
        self.manifest.recipe["shared"] = told
        self.job = dataclasses.replace(
            self.job, train=lambda: range(length), batch_size=batch_size, drop_last=drop_last
        )
        self.train = Data(self.job, "train", self.settings.seed)
        return not known

    def promote(self, changed: Mapping[str, Tensor | None]) -> None:
        """Frozen weights join the trained ones, with these values if any. Only while the model's thread is idle."""
        earlier, layout = self.global_model, self.layout
        earlier.weights.copy_to_model()
        layout.assign(layout.buffers, earlier.buffers)
        given = {entry: value for entry in layout.frozen if (value := changed.get(entry.name)) is not None}
        layout.assign(given, given.values())
        self.layout = Layout(self.model, {e.name: e.kind == "trained" or e.name in changed for e in layout.entries})
        weights = earlier.stepper.weights = TrueWeights(self.layout, earlier.true.device)
        self.global_model = GlobalModel(weights, earlier.stepper)
        self.global_model.extra, self.global_model.knobs = earlier.extra, earlier.knobs
        self.frozen_digest = self.layout.frozen_digest()
        if self.validator:
            self.validator.copy.follow(self.layout)

    @property
    def offer(self) -> Offer:
        """What a worker is to build."""
        if not self.has_model:
            no_model = Offer(self.run_id, "", "", {}, 0, [], Fingerprint(None, 0, ""), is_for_scripts=True)
            return msgspec.structs.replace(no_model, earlier_blocks=self.earlier_blocks)
        manifest, settings = self.manifest, self.settings
        job = (self.source.name, self.source.digest, settings.args or {}, settings.seed)
        promoted = [new.name for new, old in zip(self.layout.entries, manifest.layout, strict=True) if new != old]
        of_scripts = (self.source.is_for_scripts, bool(settings.epochs or settings.steps))
        model = (self.layout.entries, manifest.train, promoted)
        return Offer(manifest.id, *job, *model, *of_scripts, self._modules, self.earlier_blocks)

    def _prepare(self, job: Job) -> None:
        self.device = pick_device(self.settings.device)
        with on_gpu(self.device):
            self._build(job)

    def _build(self, job: Job) -> None:
        settings, self.job = self.settings, job
        with self.source.reads.recording():
            self.model = build_model(job, settings.seed)
        self.layout = as_built = Layout(self.model)
        if not settings.threads and self.layout.size < _SMALL_MODEL_WEIGHTS:
            torch.set_num_threads(1)  # idle threads spin, and take the cores of workers on the same machine
        self.train = Data(job, "train", settings.seed)
        self._val = Data(job, "val", settings.seed) if job.val else None
        self._check_job()
        check_batch_size(self.train.sample_batch())
        enter_training_mode(self.model)
        source_digest = self._load_first_weights()
        weights = TrueWeights(self.layout, self._place_model())
        with self.source.reads.recording():
            self.global_model = GlobalModel(weights, Stepper(job, self.model, weights))
        if path := self.source.path:
            self._modules = module_digests(path, self.source.reads) | self.source.modules
            self.bundle = make_bundle(self.source, settings.ship or (), settings.no_ship or ())
        self._choose_who_steps()
        check_savable(self.model)
        self.frozen_digest = self.layout.frozen_digest()
        self.manifest = self._updated_manifest(as_built.entries)
        self.manifest.source_digest = source_digest or self.manifest.source_digest
        self._check_that_the_run_fits()
        if source_digest:
            self.global_model.extra = self.global_model.extra_state.read()
        if self.state:
            self.global_model.load_state_dict(self.state["coordinator"].pop("master"))
        if shared := self.manifest.recipe.get("shared"):
            self.share_dataset(*shared)
        self.validator = None
        if self._val:
            copy = ModelCopy(job, settings.seed, self.layout, self.device)
            self.validator = Validator(job, self._val, copy, settings.val_batches)
        self.has_model = True

    def _check_job(self) -> None:
        job, settings = self.job, self.settings
        if (job.warmup or job.schedule != "constant") and not (settings.steps or settings.max_time):
            if not self.epochs:
                raise UsageError("a schedule or warm-up needs the run's length: give epochs or max_time, or steps")
            if self.train.length is None:
                raise UsageError(
                    "a schedule or warm-up needs the run's length: use --steps or --max-time, or add __len__"
                )
        if (settings.best or settings.export_best) and not job.val:
            raise UsageError("--best and --export-best go by validation, and the job has no val=")
        if settings.export_best and not job.export:
            raise UsageError("--export-best: the job has no export=")

    def _load_first_weights(self) -> str | None:
        """From the run's checkpoint or from --init-from, whose hash this returns. The optimizer is built on them."""
        earlier = self.folder.manifest
        if earlier and (difference := first_difference(self.layout.entries, earlier.layout, _THERE)):
            raise UsageError(f"cannot resume, because the model has changed: {difference}")
        restored = self.safekeeping.find_checkpoint()
        self.state: dict[str, Any] | None = restored[1] if restored else None
        self.resumed_from = file_digest(restored[0]) if restored else None
        if self.state:
            self.layout = layout = Layout(self.model, dict.fromkeys(self.state["trained"], True))
            self.safekeeping.restore_frozen(layout, self.state)
            stored = tensors_of(self.state)
            layout.assign(layout.trained, [stored[entry.name] for entry in layout.trained])
        elif self.settings.init_from:
            path = newest_weights(self.settings.init_from)
            load_weights(path, self.layout)
            return file_digest(path)
        return None

    def _place_model(self) -> torch.device:
        """Where the arithmetic runs. A hook may mix trained and frozen weights, so the whole model is there."""
        own = self.layout.tensors(self.layout.trained[:1])[0].device
        device = own if own.type == "cuda" else _arithmetic_device(self.device, self.layout)
        if device.type == "cuda":
            move_model(self.model, device)
        return device

    def _choose_who_steps(self) -> None:
        stepper, mode = self.global_model.stepper, choose_mode(self.settings)
        if (reason := stepper.why_on_server()) and mode == "local":
            raise UsageError(f"in local mode each worker steps its own optimizer, and {reason}: use --mode sync")
        if reason and mode == "auto":
            log.info("the server takes every step (--mode sync), because %s", reason)
            self.settings = dataclasses.replace(self.settings, mode="sync", scaling=self.settings.scaling or "auto")
        elif stepper.schedulers.hidden and mode in ("auto", "local"):
            log.warning(
                "the scheduler inside optimizer() starts anew on each worker that joins, and on a resume; "
                "`return optimizer, scheduler` makes it follow the run"
            )

    def _updated_manifest(self, entries: list[Entry]) -> Manifest:
        job, earlier = self.job, self.folder.manifest
        remembered = self.remembered
        recipe = {
            "batch_size": job.batch_size and int(job.batch_size),
            "drop_last": job.drop_last,
            "seed": self.settings.seed,
            "optimizer": self.global_model.stepper.kind,
        } | ({"is_for_scripts": True} if self.source.is_for_scripts else {})
        for name, value in recipe.items() if earlier else ():
            if earlier and earlier.recipe.get(name) != value:
                raise UsageError(
                    f"cannot resume, because {name} has changed from {earlier.recipe.get(name)} to {value}"
                )
        train = self.train.fingerprint(self.train.batch_size, earlier.train if earlier else None)
        val = self._val.fingerprint(self._val.batch_size, earlier.val if earlier else None) if self._val else None
        if earlier is None:
            return Manifest(id=self.run_id, settings=remembered, layout=entries, train=train, val=val, recipe=recipe)
        for role, ours, theirs in (("training", train, earlier.train), ("validation", val, earlier.val)):
            if ours and theirs and (difference := data_difference(ours, theirs, _THERE)):
                raise UsageError(f"cannot resume, because the {role} dataset has changed: {difference}")
        earlier.settings, earlier.val = remembered, val or earlier.val
        return earlier

    def _check_that_the_run_fits(self) -> None:
        settings, layout = self.settings, self.layout
        is_local = self.source.is_for_scripts or choose_mode(settings) == "local"
        copies = 3 if is_local else 4  # weights, view and the optimizer's state
        milestones = (
            math.floor(self.epochs / settings.milestone_every) if self.epochs and settings.milestone_every else 0
        )
        whole = layout.pull_bytes(with_frozen=True)
        needed = (settings.keep_checkpoints + 1 + milestones) * copies * layout.pull_bytes()
        needed += 3 * whole + whole - layout.pull_bytes()  # model.pt, best.pt, one being replaced; the frozen weights
        needed -= has_large_base(layout) * 2 * (whole - layout.pull_bytes())
        already = folder_bytes(self.folder.path) if self.folder.manifest else 0
        self.folder.check_room(max(0, needed - already), settings.max_disk, "this run, with its checkpoints,")
