"""What a run is built from before it serves: its settings, its folder, its model and, if it has one, its job."""

from __future__ import annotations

import gc
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwire.algorithms.planning import memory
from gradwire.algorithms.planning.planner import choose_mode
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.files import folder_bytes, remove
from gradwire.core.job.bundle import Bundle
from gradwire.core.job.datasets import Fingerprint
from gradwire.core.job.source import JobSource
from gradwire.core.model.base import Origin
from gradwire.core.model.fingerprints import Fingerprints, fingerprints_of
from gradwire.core.model.layout import Entry, Layout
from gradwire.core.model.modes import enter_training_mode
from gradwire.core.model.stand_in import stand_in
from gradwire.core.settings.declared import DECLARED, Settings
from gradwire.core.tensors.devices import pick_device, room_in_memory
from gradwire.core.tensors.transfer import on_gpu
from gradwire.protocol.messages import Offer
from gradwire.server.data.feeder import DataShape
from gradwire.server.job.served_job import ServedJob, settings_for
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.true_weights import TrueWeights
from gradwire.server.run.choices import check_without_job
from gradwire.server.run.first_weights import load_first_weights, place_model
from gradwire.server.storage.manifest import Manifest
from gradwire.server.storage.run_folder import RunFolder
from gradwire.server.storage.stored_weights import check_savable
from gradwire.server.storage.weight_store import WeightStore, is_mostly_frozen

_SMALL_MODEL_WEIGHTS = 2**24
_NO_DATA = Fingerprint(None, 0, "")


class RunSetup:
    # Once it `has_model`. A server with no job has none until a worker brings it.
    model: GlobalModel
    manifest: Manifest

    def __init__(self, source: JobSource, chosen: Mapping[str, Any], folder: RunFolder, endless: bool = False) -> None:
        """`chosen` includes the remembered settings. An `endless` run has no default limit. Nothing is written yet."""
        earlier = folder.manifest
        self.name, self.folder, self.run_id = source.name, folder, earlier.id if earlier else secrets.token_hex(8)
        self.remembered = {name: value for name, value in chosen.items() if DECLARED[name].remembered}
        if "init_from" in chosen:
            self.remembered["init_from"] = str(Path(chosen["init_from"]).expanduser().resolve())
        self.settings = settings = Settings(**chosen)
        is_open_ended = settings.steps or settings.max_time or endless or not source.has_job
        self.epochs = settings.epochs or (None if is_open_ended else 1.0)
        self.store, self._device = WeightStore(folder, settings), pick_device(settings.device)
        self.job: ServedJob | None = None
        self.bundle: Bundle | None = None
        self.has_model, self._has_script = False, bool(source.script)
        self.resumed_from: str | None = None  # the checkpoint's hash
        self._checkpoint: dict[str, Any] | None = None
        self._earlier_blocks = 0
        self._fingerprints: Fingerprints = {}  # of all frozen tensors
        if earlier and earlier.has_job != source.has_job:
            was = "had a job: name it" if earlier.has_job else "was one of scripts: name no job"
            raise UsageError(f"cannot resume, because the run in {folder.path} {was}")
        if source.has_job:
            with on_gpu(self._device):
                self.job = ServedJob(source, settings, self.epochs, self._device)
                enter_training_mode(self.job.model)
                self._take_model(*self.job.lay_out(earlier.layout if earlier else ()))
            if not self.job.has_whole_model:
                gc.collect()  # modules refer to each other
            self.bundle = self.job.bundle
            return
        check_without_job(settings)
        if earlier and self.store.has_weights():  # or else the first worker brings them, as at the start
            self.adopt(earlier.layout, None, earlier.recipe["optimizer"] != "SGD", earlier.origin)

    def review_bundle(self, review: Callable[[Bundle], Bundle]) -> None:
        self.bundle = review(self.bundle) if self.bundle else None

    def send_script(self, bundle: Bundle | None) -> None:
        self.bundle = bundle

    @property
    def is_adaptive(self) -> bool:
        """The optimizer, be it the job's or the workers' own."""
        return self.model.stepper.is_adaptive if self.model.stepper else self.manifest.recipe["optimizer"] != "SGD"

    @property
    def data_shape(self) -> DataShape | None:
        """Of the dataset that the run deals out. With no job it has none, until a loop shares one."""
        if self.job:
            return self.job.shape
        return DataShape.counted(shared.steps) if (shared := self.manifest.shared) else None

    @property
    def offer(self) -> Offer:
        """What a worker is to build."""
        if not self.has_model:
            return Offer(self.run_id, [], earlier_blocks=self._earlier_blocks, has_script=self._has_script)
        entries, settings = self.model.layout.entries, self.settings
        promoted = [new.name for new, old in zip(entries, self.manifest.layout, strict=True) if new != old]
        job = self.job.offer(self.manifest.train) if self.job else None
        sets_length, seeds = (
            bool(settings.epochs or settings.steps),
            (settings.seed, self.manifest.recipe.get("script_seed", 0)),
        )
        return Offer(
            self.run_id,
            entries,
            job,
            promoted,
            sets_length,
            self._earlier_blocks,
            settings.epochs,
            *seeds,
            self._has_script,
            self._fingerprints,
        )

    def follow_blocks(self, earlier_blocks: int) -> None:
        self._earlier_blocks = earlier_blocks

    def adopt(
        self,
        entries: Sequence[Entry],
        values: list[Tensor] | None,
        is_adaptive: bool,
        origin: Origin,
        seed: int = 0,
    ) -> None:
        """A worker's model, of which the server has the tensors and no code. It empties `values`, to free them."""
        with on_gpu(self._device):
            base = [entry.name for entry in entries if entry.kind == "base"]
            layout = Layout(stand_in(entries, values), base=base)
            values.clear() if values else None
            self._take_model(layout, origin, "Adam" if is_adaptive else "SGD")
        self.manifest.recipe.setdefault("script_seed", seed)

    def check_memory(self, weights: int, is_adaptive: bool) -> None:
        """Raises UsageError."""
        job, steps = self.job, choose_mode(self.settings) in ("sync", "async")
        needed = memory.server_bytes(weights, bool(job and job.definition.val), steps and bool(job), is_adaptive)
        memory.check_fit("the server", weights, needed, room_in_memory())

    def take_checkpoint(self) -> dict[str, Any] | None:
        """What the model has not taken of the one that is resumed."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def promote(self, changed: Mapping[str, Tensor | None]) -> None:
        """Frozen weights join the trained ones, with these values if any. Only while the model's thread is idle."""
        self.model = self.model.training_also(changed)
        if self.job and self.job.validator:
            self.job.validator.copy.follow(self.model.layout)

    def begin_attempt(self) -> None:
        """Once the folder is this server's, and there is a model."""
        try:
            self.store.begin()
            self.folder.begin_attempt(self.manifest)
            remove(self.folder.path / "summary.json")  # it told of the last attempt
        except OSError as error:
            raise GradwireError(f"cannot write in the run folder {self.folder.path}: {error}") from None

    def _take_model(self, as_built: Layout, origin: Origin, optimizer: str = "") -> None:
        job, earlier = self.job, self.folder.manifest
        if not self.settings.threads and as_built.size < _SMALL_MODEL_WEIGHTS:
            torch.set_num_threads(1)  # idle threads spin, and take the cores of workers on the same machine
        if earlier:
            earlier.check_model(as_built.entries, origin)
        self.check_memory(as_built.size, is_adaptive=False)
        first = load_first_weights(as_built, origin, self.store, self.settings.init_from)
        weights = TrueWeights(first.layout, place_model(first.layout, self._device))
        stepper = job.make_stepper(weights) if job else None
        if job and stepper and (lighter := job.drop_base(first.layout, stepper)):
            stepper = job.make_stepper(weights := TrueWeights(lighter, weights.device))
        self.model, layout = GlobalModel(weights, stepper, lambda: self.folder.path), weights.layout
        self.settings = settings_for(stepper, self.settings) if stepper else self.settings
        check_savable(layout.model)
        source_digest = None if first.checkpoint else first.digest
        entries = as_built.entries if first.checkpoint else layout.entries
        now = self._describe(entries, origin, stepper.kind if stepper else optimizer, source_digest)
        self.manifest = earlier.resumed_as(now) if earlier else now
        self._fingerprints = self.manifest.origin.fingerprints | fingerprints_of(layout, layout.frozen)
        self._check_that_the_run_fits()
        if first.checkpoint:
            self.model.load_state_dict(first.checkpoint["coordinator"].pop("master"))
            self._checkpoint, self.resumed_from = first.checkpoint, first.digest
        elif source_digest:
            self.model.take_extra(self.model.extra_state.read())
        if job:
            job.start_validator(layout)
        self.has_model = True

    def _describe(self, entries: list[Entry], origin: Origin, optimizer: str, source_digest: str | None) -> Manifest:
        job, earlier = self.job, self.folder.manifest
        recipe: dict[str, Any] = {"seed": self.settings.seed, "optimizer": optimizer}
        if job:
            size = job.definition.batch_size
            recipe = {"batch_size": size and int(size), "drop_last": job.definition.drop_last, **recipe}
            train, val = job.fingerprints(*((earlier.train, earlier.val) if earlier else (None, None)))
        else:
            recipe["is_for_scripts"], train, val = True, earlier.train if earlier else _NO_DATA, None
        described = {"train": train, "val": val, "recipe": recipe, "source_digest": source_digest}
        return Manifest(id=self.run_id, settings=self.remembered, layout=entries, origin=origin, **described)  # type: ignore[arg-type]

    def _check_that_the_run_fits(self) -> None:
        settings, layout = self.settings, self.model.layout
        self.check_memory(layout.size, self.is_adaptive)
        has_state = self.model.stepper and choose_mode(settings) != "local"
        copies = 4 if has_state else 3  # weights, view and the optimizer's state
        milestones = (
            math.floor(self.epochs / settings.milestone_every) if self.epochs and settings.milestone_every else 0
        )
        whole = layout.pull_bytes(with_frozen=True)
        needed = (settings.keep_checkpoints + 1 + milestones) * copies * layout.pull_bytes()
        needed += 3 * whole + whole - layout.pull_bytes()  # model.pt, best.pt, one being replaced; the frozen weights
        needed -= is_mostly_frozen(layout) * 2 * (whole - layout.pull_bytes())
        already = folder_bytes(self.folder.path) if self.folder.manifest else 0
        self.folder.check_room(max(0, needed - already), settings.max_disk, "this run, with its checkpoints,")
