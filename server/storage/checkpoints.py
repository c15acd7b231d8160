"""The rolling checkpoints of a run, and its milestones."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import torch

from gradwire.core.files import InUseError, remove_if_free
from gradwire.server.storage.state_file import SUFFIX, DamagedError, read_state, write_state

log = logging.getLogger(__name__)
FROZEN_FILE = f"frozen{SUFFIX}"
_NAME = re.compile(r"(?P<kind>[a-z]+)-(?P<round>\d+)(\+(?P<repeat>\d+))?")


def checkpoint_name(rounds: int, is_milestone: bool) -> str:
    return f"{'milestone' if is_milestone else 'round'}-{rounds:09d}{SUFFIX}"


def store(folder: Path, state: Any, rounds: int, is_milestone: bool) -> Path:
    """It replaces one of the same round. If a program holds that one open, it goes beside it, with +1 in its name."""
    first = folder / checkpoint_name(rounds, is_milestone)
    same_round = [path for path in newest_first(folder) if _order_of(path)[:2] == _order_of(first)[:2]]
    path = same_round[0] if same_round else first
    try:
        write_state(path, state)
    except InUseError:
        path = first.with_stem(f"{first.stem}+{_order_of(path)[2] + 1}")
        write_state(path, state)
    return path


def newest_first(folder: Path, kinds: tuple[str, ...] = ("round", "milestone")) -> list[Path]:
    paths = [path for kind in kinds for path in folder.glob(f"{kind}-*{SUFFIX}") if _round_of(path) is not None]
    return sorted(paths, key=_order_of, reverse=True)


def read_newest(folder: Path) -> tuple[Path, Any] | None:
    """The newest checkpoint that is whole; None if none was ever written."""
    paths = newest_first(folder)
    for path in paths:
        try:
            return path, read_state(path)
        except DamagedError as error:
            log.warning("%s; trying an earlier checkpoint", error)
    if paths:
        raise DamagedError(f"every checkpoint in {folder} is damaged; --init-from can start from best.pt or model.pt")
    return None


def prune(folder: Path, rounds: int, keep: int) -> None:
    """Later ones are damaged, or the run would have resumed from them. They must not crowd out those that are whole."""
    earlier = [path for path in newest_first(folder, ("round",)) if (_round_of(path) or 0) <= rounds]
    for old in earlier[keep:]:
        remove_if_free(old)  # or else after the next checkpoint


def tensors_of(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's trained weights, buffers and extra state, by name."""
    model, shapes = state["coordinator"]["master"], state["trained"]
    pieces = model["true"].split([torch.Size(shape).numel() for shape in shapes.values()])
    tensors = {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
    return tensors | dict(zip(state["buffers"], model["buffers"], strict=True)) | dict(model.get("extra", {}))


def _round_of(path: Path) -> int | None:
    return int(found["round"]) if (found := _NAME.fullmatch(path.stem)) else None


def _order_of(path: Path) -> tuple[int, str, int]:
    found = _NAME.fullmatch(path.stem)
    assert found
    return int(found["round"]), found["kind"], int(found["repeat"] or 0)
