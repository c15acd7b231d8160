"""An optimizer's state as tensors and plain values, and back, with no pickle."""

import collections
import logging
import math
import sys
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.core.tensors.raw import DTYPES, dtype_name
from gradwire.core.tensors.tree import flatten

log = logging.getLogger(__name__)

_TAG = "gradwire:"
_MAX_DEPTH = 12


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._home = optimizer, type(optimizer).__module__
        self._first_options = self._options()
        self._has_warned = False

    def save(self) -> dict[str, Any]:
        """What cannot be stored is left out with a warning: the weights matter more."""
        optimizer, saved = self._optimizer, {"first_options": self._first_options, "options": self._options()}
        try:
            state = dict(optimizer.state_dict())
            if "param_groups" in state:
                state["param_groups"] = None
            plain = self.to_plain(state)
            msgspec.json.encode(flatten(plain)[0])  # as a checkpoint will
            return {**saved, "state": plain}
        except Exception as error:
            if not self._has_warned:
                log.warning("a resumed run will start %s afresh: %s", type(optimizer).__name__, error)
            self._has_warned = True
            return {**saved, "state": None}

    def load(self, saved: dict[str, Any], kept: tuple[str, ...] = ()) -> None:
        """An option goes on from where it was, unless the job now starts it elsewhere or it is among `kept`."""
        optimizer = self._optimizer
        own = [dict(group) for group in optimizer.param_groups]
        if saved["state"] is not None:
            state = self.from_plain(saved["state"])
            if "param_groups" in state:
                state["param_groups"] = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(state)
        for group, jobs in zip(optimizer.param_groups, own, strict=False):
            group.update(jobs)
        rows = zip(self._holders(), self._first_options, saved["first_options"], saved["options"], strict=False)
        for group, first, first_then, latest in rows:
            for key, value in latest.items():
                if key not in kept and repr(first.get(key)) == repr(first_then.get(key)):
                    group[key] = self.from_plain(value)

    def to_plain(self, value: Any, depth: int = 0) -> Any:
        """Raises TypeError."""
        if depth > _MAX_DEPTH:
            raise TypeError("its state is nested too deep, or refers to itself")
        if isinstance(value, float) and not math.isfinite(value):
            return {_TAG: "float", "value": repr(float(value))}
        if value is None or isinstance(value, bool | int | float | str | bytes | Tensor | np.ndarray | np.generic):
            return value
        if isinstance(value, dict):
            return {key: self.to_plain(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.to_plain(item, depth + 1) for item in value)
        kind, content = self._describe(value)
        return {_TAG: kind, "value": self.to_plain(content, depth + 1)}

    def from_plain(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self.from_plain, value))
        if not isinstance(value, dict):
            return value
        if _TAG not in value:
            return {key: self.from_plain(item) for key, item in value.items()}
        content = self.from_plain(value["value"])
        return self._instance(*content) if value[_TAG] == "object" else _MAKERS[value[_TAG]](content)

    def _describe(self, value: Any) -> tuple[str, Any]:
        match value:
            case torch.dtype():
                return "dtype", dtype_name(value)
            case torch.device():
                return "device", str(value)
            case torch.Size() | set():
                return type(value).__name__, list(value)
            case collections.deque():
                return "deque", (list(value), value.maxlen)
        kind = type(value)
        module = "" if kind.__module__ == self._home else kind.__module__  # a job file's name depends on its path
        if self._class(module, kind.__qualname__) is not kind or not hasattr(value, "__dict__"):
            raise TypeError(f"its state holds a {kind.__name__}, which only pickle could store")
        return "object", (module, kind.__qualname__, vars(value))

    def _class(self, module: str, name: str) -> Any:
        """Only from the optimizer's own package, so that a checkpoint cannot name any class that it likes."""
        package = self._home.partition(".")[0]
        found = getattr(sys.modules.get(module or self._home), name, None)
        is_own = isinstance(found, type) and package != "torch" and found.__module__.partition(".")[0] == package
        return found if is_own else None

    def _instance(self, module: str, name: str, fields: dict[str, Any]) -> Any:
        if (kind := self._class(module, name)) is None:
            raise TypeError(f"the optimizer no longer has a class {name}")
        instance = object.__new__(kind)
        vars(instance).update(fields)
        return instance

    def _holders(self) -> list[dict[str, Any]]:
        """Its own attributes, since some count their steps there, and then its groups."""
        return [vars(self._optimizer), *self._optimizer.param_groups]

    def _options(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = []
        attributes, *held = self._holders()
        for group in [{key: value for key, value in attributes.items() if isinstance(value, int | float)}, *held]:
            groups.append({})
            for key in group.keys() - {"params", "param_names", "fused", "foreach", "capturable"}:
                try:
                    value = self.to_plain(group[key])
                except TypeError:  # such as a function, which the job gives again
                    continue
                groups[-1][key] = value.clone() if isinstance(value, Tensor) else value
        return groups


_MAKERS: dict[str, Any] = {
    "float": float,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "Size": torch.Size,
    "set": set,
    "deque": lambda content: collections.deque(*content),
}
