"""The one rule of storage: trained weights are never lost or overwritten. Every write of weights goes through here.

- A file is replaced only by a whole one, and an old checkpoint goes only after a new one is whole.
- A checkpoint names the model.pt that it has caught up with. Any other model.pt may be ahead of it, and is kept.
- The last weights are held until they are on some disk, or the user gives up.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.files import patiently, remove_if_free
from gradwire.core.model.layout import Layout
from gradwire.core.records import Validation
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.raw import digest
from gradwire.core.tensors.tree import flatten
from gradwire.server.storage.checkpoints import FROZEN_FILE, newest_first, prune, read_newest, store
from gradwire.server.storage.run_folder import RunFolder, read_summary
from gradwire.server.storage.state_file import DamagedError, write_state
from gradwire.server.storage.stored_weights import file_digest, read_tensors, save_adapter, save_model, stored_frozen

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_LEAST_FROZEN_BYTES, _LEAST_FROZEN_RATIO = 2**20, 4
_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))


def newest_weights(given: str) -> Path:
    """What --init-from reads. Of a run folder, that is the most trained weights in it."""
    path = Path(given).expanduser()
    if not path.is_dir():
        return path
    model = path / "model.pt"
    with contextlib.suppress(DamagedError):
        if found := read_newest(path / "checkpoints"):
            return model if model.exists() and _lead_of_model(path, found[1]) >= 0 else found[0]
    return path / "best.pt" if not model.exists() and (path / "best.pt").exists() else model


def adapter_folder(run: Path, is_best: bool) -> Path:
    return run / "adapter" / "best" if is_best else run / "adapter"


def is_mostly_frozen(layout: Layout) -> bool:
    """Whether the frozen weights dwarf the rest, as under a small LoRA. The run folder then holds them once."""
    frozen = sum(entry.nbytes for entry in layout.frozen)
    return frozen >= max(_LEAST_FROZEN_BYTES, _LEAST_FROZEN_RATIO * layout.pull_bytes())


class WeightStore:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self.model_path: Path | None = None  # once the last weights are saved, wherever that is
        self.gives_up = threading.Event()  # ends the wait for a full disk
        self._model_digest: str | None = None  # of a model.pt that the run has caught up with
        self._is_frozen_stored = self._is_model_ahead = False

    @property
    def _checkpoints(self) -> Path:
        return self._folder.path / "checkpoints"

    def has_weights(self) -> bool:
        return bool(newest_first(self._checkpoints)) or (self._folder.path / "model.pt").exists()

    def find_checkpoint(self) -> tuple[Path, Any] | None:
        """To resume from. It writes nothing."""
        run, model = self._folder.path, self._folder.path / "model.pt"
        found = read_newest(self._checkpoints) if self._folder.manifest else None
        if model.exists() and not found:
            raise UsageError(
                f"cannot resume: {run} has a trained model.pt, but no checkpoint in {self._checkpoints}. "
                f"To train on from its weights, drop --resume and use --init-from {run} with another --out"
            )
        if found and model.exists():
            self._is_model_ahead = _lead_of_model(run, found[1]) > 0
            self._model_digest = None if self._is_model_ahead else file_digest(model)
        return found

    def restore_frozen(self, layout: Layout, state: Mapping[str, Any]) -> None:
        if not layout.frozen:
            return
        stored, expected = stored_frozen(self._folder.path), state.get("frozen_digest")
        names = [entry.name for entry in layout.frozen]
        if stored.keys() >= set(names) and expected in (None, digest(stored[name] for name in names)):
            layout.assign(layout.frozen, [stored[name] for name in names])
            self._is_frozen_stored = (self._checkpoints / FROZEN_FILE).exists() or not self._is_model_ahead
        elif layout.frozen_digest() != expected:
            raise UsageError(
                f"cannot resume: the run's frozen weights were in {self._folder.path / 'model.pt'} or "
                f"{self._checkpoints / FROZEN_FILE}, and the job's own differ"
            )

    def begin(self) -> None:
        """Once the folder is this server's."""
        if self._is_model_ahead:
            names = (self._folder.path / f"model-kept-{number}.pt" for number in itertools.count(1))
            model, kept = self._folder.path / "model.pt", next(name for name in names if not name.exists())
            patiently(lambda: model.rename(kept), model)
            log.warning(
                "model.pt is not from the checkpoint that this run resumes, and may be newer; it is now %s", kept
            )

    def write_checkpoint(self, state: dict[str, Any], layout: Layout, rounds: int, is_milestone: bool) -> Path:
        base = (
            {}
            if self._is_frozen_stored
            else dict(zip((e.name for e in layout.frozen), layout.tensors(layout.frozen), strict=True))
        )
        size = sum(tensor.nbytes for tensor in (*flatten(state)[1], *base.values()))
        self._folder.check_room(size, self._settings.max_disk, "a checkpoint")
        self._checkpoints.mkdir(exist_ok=True)
        if base:
            write_state(self._checkpoints / FROZEN_FILE, base)
        self._is_frozen_stored = True
        marks = {"model_digest": self._model_digest, "is_last": self.model_path is not None}
        path = store(self._checkpoints, state | marks, rounds, is_milestone)
        prune(self._checkpoints, rounds, self._settings.keep_checkpoints)
        return path

    def write_best(self, state: Mapping[str, Any], layout: Layout, scored: Validation) -> None:
        whole = state
        if is_mostly_frozen(layout):
            frozen = {entry.name for entry in layout.frozen}
            frozen |= {entry.name for entry in layout.entries if entry.tied_to in frozen}
            state = {name: value for name, value in state.items() if name not in frozen}
        size = sum(getattr(value, "nbytes", 0) for value in state.values())
        self._folder.check_room(size, self._settings.max_disk, "best.pt")
        save_model(state, self._folder.path / "best.pt")
        assert self._folder.manifest
        self._folder.manifest.note_best(scored)
        self._folder.save_manifest()
        self.write_adapter(whole, layout, is_best=True)

    def write_adapter(self, state: Mapping[str, Any], layout: Layout, is_best: bool = False) -> None:
        """If the model has one."""
        if self._folder.manifest and (adapter := self._folder.manifest.origin.adapter):
            save_adapter(adapter, state, layout, adapter_folder(self._folder.path, is_best))

    def read_best(self) -> Mapping[str, Any] | None:
        path = self._folder.path / "best.pt"
        return read_tensors(path) if path.exists() else None

    def write_model(self, state: Mapping[str, Any], layout: Layout, rounds: int) -> None:
        """Raises unless they reach the run folder. `model_path` then tells whether they are elsewhere."""
        home, has_warned = self._folder.path / "model.pt", False
        self.gives_up.clear()
        while (error := self._try_at_home(state, rounds)) is not None:
            for place in self._other_places():
                if self._try(state, place) is None:
                    raise GradwireError(
                        f"cannot save the run in {self._folder.path}: {error}. Its weights are safe in {place}: "
                        "move that file where you want it, and train on from it with --init-from"
                    ) from error
            if error.errno in _FULL and not has_warned:
                log.warning("no disk has room for %s. Free some space: it waits, and Ctrl-C gives the weights up", home)
            has_warned = True
            if error.errno not in _FULL or self.gives_up.wait(_RETRY_SECONDS):
                raise GradwireError(f"cannot save the run in {self._folder.path} or elsewhere: {error}") from error
        self._model_digest = file_digest(home)
        if is_mostly_frozen(layout) and {entry.name for entry in layout.frozen} <= state.keys():
            self._is_frozen_stored = True

    def drop_second_copy(self, layout: Layout) -> None:
        """After the last checkpoint. model.pt then holds the frozen weights for it."""
        if is_mostly_frozen(layout) and self._folder.manifest and layout.entries == self._folder.manifest.layout:
            remove_if_free(self._checkpoints / FROZEN_FILE)

    def _try_at_home(self, state: Mapping[str, Any], rounds: int) -> OSError | None:
        if (error := self._try(state, self._folder.path / "model.pt")) is None or error.errno not in _FULL:
            return error
        with contextlib.suppress(OSError):
            prune(self._checkpoints, rounds, keep=1)
        return self._try(state, self._folder.path / "model.pt")

    def _try(self, state: Mapping[str, Any], path: Path) -> OSError | None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_model(state, path)
        except OSError as error:
            return error
        self.model_path = path
        return None

    def _other_places(self) -> Iterator[Path]:
        manifest = self._folder.manifest
        assert manifest
        name = f"{self._folder.path.resolve().name}-{manifest.id}-{manifest.attempts}.pt"
        yield platformdirs.user_data_path("gradwire", appauthor=False) / "rescued" / name
        with contextlib.suppress(OSError):
            yield Path(tempfile.gettempdir()) / f"gradwire-{name}"


def _lead_of_model(run: Path, state: Mapping[str, Any]) -> int:
    """1 if model.pt may be ahead of this checkpoint, 0 if they were written together, and -1 if it is behind."""
    if "model_digest" in state:
        return 1 if state["model_digest"] != file_digest(run / "model.pt") else 0 if state["is_last"] else -1
    rounds = (read_summary(run) or {}).get("rounds", -1)  # format 1 has only the summary, which each attempt removes
    return int(rounds > state["coordinator"]["rounds"]) - int(rounds < state["coordinator"]["rounds"])
