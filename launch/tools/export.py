"""`export`: a run's weights and the base that it left where it was, as one model."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.building import build_model
from gradwire.core.job.source import open_job
from gradwire.core.model.fingerprints import Fingerprint, fingerprint_of, is_compared, is_same
from gradwire.core.model.layout import Entry, Layout
from gradwire.core.tensors.raw import DTYPES
from gradwire.core.text import printable
from gradwire.server.storage.manifest import Manifest
from gradwire.server.storage.run_folder import read_manifest
from gradwire.server.storage.stored_weights import read_tensors, save_model, stored_frozen
from gradwire.server.storage.weight_store import adapter_folder

_WRAPPERS = ("base_layer", "original_module")  # that PEFT puts into the names of a base


def export(run: Path, out: Path | None, base: str | None, is_best: bool, merges: bool) -> Path:
    """A state dict or, if it `merges`, a folder that transformers loads."""
    try:
        manifest = read_manifest(run)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{run} is not a run folder: {error}") from None
    weights = run / ("best.pt" if is_best else "model.pt")
    if not weights.exists():
        raise UsageError(f"{run} has no {weights.name}: the run has not {'validated' if is_best else 'ended'} yet")
    out = out or run / ("best-" * is_best + ("merged" if merges else "whole.pt"))
    if out.exists():
        raise UsageError(f"{out} is there already: remove it, or name another --out")
    frozen = {entry.name for entry in manifest.layout if entry.kind == "frozen"}
    state = {name: value for name, value in stored_frozen(run).items() if name in frozen} if is_best else {}
    exporter = _Exporter(manifest, state | dict(read_tensors(weights)), base, adapter_folder(run, is_best))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        exporter.save_merged(out) if merges else save_model(exporter.whole_state(), out)
    except OSError as error:
        raise GradwireError(f"cannot write {out}: {error}") from None
    return out


class _Exporter:
    def __init__(self, manifest: Manifest, state: dict[str, Any], base: str | None, adapter: Path) -> None:
        self._manifest, self._origin, self._state, self._adapter = manifest, manifest.origin, state, adapter
        self._base = base or (self._origin.pretrained.name if self._origin.pretrained else "")
        self._lacking = [entry for entry in manifest.layout if entry.kind == "base" and entry.name not in state]

    def whole_state(self) -> dict[str, Any]:
        state = self._state | (self._found_in(self._base_tensors(), self._lacking) if self._lacking else {})
        tied = [entry for entry in self._manifest.layout if entry.tied_to and entry.name not in state]
        return state | {entry.name: state[entry.tied_to] for entry in tied}

    def save_merged(self, out: Path) -> None:
        adapter, layout = self._origin.adapter, self._manifest.layout
        if not adapter or not self._origin.pretrained or Path(self._base).is_file():
            raise UsageError("--merge needs a PEFT adapter, and as its base a transformers model's name or folder")
        if outside := [e.name for e in layout if e.kind == "trained" and not e.name.startswith(adapter.prefix)]:
            raise UsageError(f"--merge would lose {printable(outside[0])}, which lies outside the PEFT model")
        model = self._pretrained()
        frozen = [e for e in layout if e.kind == "frozen" and e.name not in adapter.keys.values()]
        inside = [entry for entry in (*self._lacking, *frozen) if entry.name.startswith(adapter.prefix)]
        self._found_in(model.state_dict(), inside)
        if not hasattr(model.base_model, "merge_and_unload"):
            raise UsageError("PEFT cannot merge this kind of adapter: leave out --merge")
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            model.merge_and_unload().save_pretrained(Path(scratch, "model"))
            with contextlib.suppress(OSError, ValueError, TypeError):  # not every model has one
                tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(self._base)
                tokenizer.save_pretrained(Path(scratch, "model"))
            Path(scratch, "model").rename(out)

    def _base_tensors(self) -> Mapping[str, Any]:
        path = Path(self._base).expanduser()
        if path.suffix == ".py":
            job = open_job(path).build(self._manifest.settings.get("args") or {})
            layout = Layout(build_model(job, self._manifest.recipe["seed"]))
            return {entry.name: layout.values(entry) for entry in layout.entries}
        if path.is_file():
            try:
                return read_tensors(path)
            except Exception as error:  # torch.load has no error type of its own
                raise UsageError(f"--base: cannot read weights from {path}: {str(error).splitlines()[0]}") from None
        if not self._origin.pretrained:
            raise UsageError("name the frozen base with --base: a state dict, a safetensors file, or the job file")
        tensors: Mapping[str, Any] = self._pretrained().state_dict()
        return tensors

    def _pretrained(self) -> Any:
        """With the adapter, since some kinds change the base when they are made."""
        assert self._origin.pretrained
        largest = max((entry for entry in self._manifest.layout if entry.is_float), key=lambda entry: entry.size)
        try:
            kind = getattr(importlib.import_module("transformers"), self._origin.pretrained.kind)
            model = kind.from_pretrained(self._base).to(DTYPES[largest.dtype])
            if not self._origin.adapter:
                return model
            return importlib.import_module("peft").PeftModel.from_pretrained(model, str(self._adapter))
        except ModuleNotFoundError as error:
            raise UsageError(f"loading this base needs {error.name}: pip install {error.name}") from None
        except (OSError, ValueError, RuntimeError, AttributeError) as error:
            reason = printable(str(error).strip().splitlines()[0])
            raise UsageError(f"cannot load the base {printable(self._base)}: {reason}; see --base") from None

    def _found_in(self, tensors: Mapping[str, Any], entries: list[Entry]) -> dict[str, Tensor]:
        """By the ends of their names, which wrappers leave alone. The fingerprint has the last word."""
        by_ending: dict[tuple[str, ...], list[Tensor]] = {}
        for name, tensor in tensors.items():
            for ending in _endings(str(name)) if isinstance(tensor, Tensor) else ():
                by_ending.setdefault(ending, []).append(tensor)
        found, base = {}, printable(self._base)
        for entry in entries:
            named = next((by_ending[ending] for ending in _endings(entry.name) if ending in by_ending), [])
            alike = [tensor for tensor in named if tensor.shape == entry.shape]
            wanted = self._fingerprint_of(entry)
            same = (each for each in alike if wanted is None or is_same(fingerprint_of(each), wanted, entry.size))
            if not (chosen := list(itertools.islice(same, 1))):
                problem = "has other values in" if alike else "lacks"
                raise UsageError(f"{base} is not this run's base: it {problem} {printable(entry.name)}")
            found[entry.name] = chosen[0]
        return found

    def _fingerprint_of(self, entry: Entry) -> Fingerprint | None:
        is_stored = entry.name in self._state and is_compared(entry)
        return fingerprint_of(self._state[entry.name]) if is_stored else self._origin.fingerprints.get(entry.name)


def _endings(name: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = tuple(part for part in name.split(".") if part not in _WRAPPERS)
    return [parts[start:] for start in range(len(parts))]
