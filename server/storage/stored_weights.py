"""Plain weights on disk: state dicts as gradwire and training scripts save them."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.files import replacing
from gradwire.core.job.user_code import user_code
from gradwire.core.model.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter
from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.fingerprints import Fingerprints, differing, fingerprint_of
from gradwire.core.model.layout import Layout, plain_name
from gradwire.core.model.packed import is_packed
from gradwire.server.storage.checkpoints import FROZEN_FILE, tensors_of
from gradwire.server.storage.state_file import SUFFIX, read_state

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module", "net")


def model_state(layout: Layout) -> dict[str, Any]:
    """Without the base, and what its quantisation keeps beside it."""
    base = {entry.name for entry in layout.base}
    base |= {entry.name for entry in layout.entries if entry.tied_to in base}
    known, of_base = {entry.name for entry in layout.entries}, {name.rpartition(".")[0] for name in base}
    on_cpu: dict[tuple[Any, ...], Tensor] = {}  # so that tied tensors are stored once
    state = {}
    for name, value in ((plain_name(name), value) for name, value in layout.model.state_dict().items()):
        if name in base or (name not in known and _is_beside(name, base, of_base)):
            continue
        if isinstance(value, Tensor) and not value.is_cpu:
            value = on_cpu.setdefault((value.data_ptr(), value.shape, value.dtype), value.cpu())
        state[name] = value
    return state


def _is_beside(name: str, tensors: set[str], modules: set[str]) -> bool:
    owner, _, last = name.rpartition(".")
    return last != "_extra_state" and (owner in modules or bool({owner, owner.rpartition(".")[0]} & tensors))


def save_adapter(adapter: Adapter, state: Mapping[str, Any], layout: Layout, folder: Path) -> None:
    tensors = adapter.tensors(state, [entry.name for entry in (*layout.trained, *layout.buffers)])
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG_FILE) as partial:
        partial.write_text(adapter.config, encoding="utf-8")
    with replacing(folder / WEIGHTS_FILE) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def check_savable(model: nn.Module) -> None:
    """Tensors always are. Hooks may put anything else into a state dict."""
    with user_code("the model's state_dict()"):
        others = {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)}
    for name, value in others.items():
        try:
            torch.save(value, trial := io.BytesIO())
            torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
        except Exception:  # torch has no error type of its own for either
            raise UsageError(
                f"the model's {name} is a {type(value).__name__}, which model.pt could hold only as a pickle"
            ) from None


def save_model(state: Mapping[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how torch reports a write that failed
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None


def load_weights(path: Path, layout: Layout, base: Fingerprints) -> Layout:
    """Fill the model from a state dict or a checkpoint. Frozen weights that it leaves out may lie beside it.

    Where it has other values than the base, no worker has those. The layout that it returns lets them travel.
    """
    try:
        stored = _state_dict_in(read_tensors(path), layout, path)
    except GradwireError:
        raise
    except Exception as error:  # torch.load has no error type of its own
        raise UsageError(f"--init-from: cannot read weights from {path}: {str(error).splitlines()[0]}") from None
    for entry in layout.entries:
        if entry.kind == "tied" and entry.name in stored:
            stored.setdefault(entry.tied_to, stored[entry.name])
    entries = [entry for entry in layout.entries if entry.is_held]
    if any(entry.name not in stored for entry in entries):
        run = path.parent.parent if path.suffix == SUFFIX else path.parent
        stored = {**(stored_frozen(run) if (run / "run.json").exists() else {}), **stored}
    if not any(entry.name in stored for entry in layout.frozen):  # an adapter alone, for the job's own base
        entries = [entry for entry in entries if entry.kind != "frozen"]
    of_base = [entry for entry in layout.base if entry.name in stored]
    for entry in (*entries, *of_base):
        if entry.name not in stored:
            raise UsageError(f"--init-from: {path} has no {entry.name}")
        if (shape := tuple(stored[entry.name].shape)) != entry.shape:
            raise UsageError(f"--init-from: {entry.name} is {list(shape)} in {path} and {list(entry.shape)} in the job")
    replaced = differing(of_base, base, {entry.name: fingerprint_of(stored[entry.name]) for entry in of_base})
    entries += [entry for entry in of_base if entry.name in replaced]
    if packed := [entry.name for entry, own in zip(entries, layout.tensors(entries), strict=True) if is_packed(own)]:
        raise UsageError(f"--init-from: {path} has another {packed[0]}, which is quantised or offloaded in the job")
    layout.assign(entries, [stored[entry.name] for entry in entries])
    ExtraState(layout.model).write(stored)
    return Layout(layout.model, base=[entry.name for entry in layout.base if entry.name not in replaced])


def stored_frozen(run: Path) -> Mapping[str, Tensor]:
    """Where a run keeps its frozen weights: beside its checkpoints, or else in model.pt."""
    found = [path for path in (run / "checkpoints" / FROZEN_FILE, run / "model.pt") if path.exists()]
    return {} if not found else read_state(found[0]) if found[0].suffix == SUFFIX else read_tensors(found[0])


def file_digest(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def read_tensors(path: Path) -> Mapping[str, Any]:
    if path.suffix != SUFFIX:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    with safetensors.safe_open(path, "pt") as file:
        if "gradwire_format" not in (file.metadata() or {}):
            return safetensors.torch.load_file(path)
    return tensors_of(read_state(path))


def _state_dict_in(stored: Mapping[str, Any], layout: Layout, path: Path) -> dict[str, Any]:
    """Scripts save it under a key, and wrappers such as DDP and Lightning put a prefix on every name."""
    wanted = [entry.name for entry in layout.trained]
    places = {"": stored, **{key: value for key, value in stored.items() if isinstance(value, Mapping)}}
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for key, place in places.items():
        named = {
            plain_name(str(n)): v for n, v in place.items() if isinstance(v, Tensor) or str(n).endswith("_extra_state")
        }
        for prefix in {name.removesuffix(wanted[0]) for name in named if f".{name}".endswith(f".{wanted[0]}")}:
            found[key, prefix] = {n.removeprefix(prefix): v for n, v in named.items() if n.startswith(prefix)}
    whole = [where for where, state in found.items() if state.keys() >= set(wanted)] or list(found)
    usual = [
        (key, prefix) for key, prefix in whole if key in ("", *_USUAL_KEYS) and prefix in ("", "module.", "model.")
    ]
    choices = [("", "")] if ("", "") in whole else usual or whole
    if len(choices) > 1:
        names = ", ".join(f"{key}{' ' * bool(key and prefix)}{prefix}" for key, prefix in sorted(choices))
        raise UsageError(f"--init-from: {path} holds several such models ({names}); save the one to start from alone")
    return found[choices[0]] if choices else {plain_name(str(name)): value for name, value in stored.items()}
