"""What a user's job declares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.job.schedule import SHAPES

_REQUIRED = ("model", "train")
_OPTIONAL = (
    "val",
    "loss",
    "optimizer",
    "collate",
    "sampler",
    "transform",
    "metrics",
    "export",
    "evaluate",
    "after_step",
)


class _Unsaid(int):
    """The default batch size, as distinct from the same number given on purpose."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, its data and how to train it. docs/reference/jobs.md describes each field."""

    model: Callable[[], Any]
    train: Callable[[], Any]
    val: Callable[[], Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    optimizer: Callable[[Any], Any] | None = None
    schedule: str | Callable[[float], float] = "constant"
    batch_size: int | None = _Unsaid(32)
    warmup: float = 0.0
    clip: float | None = None
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    sampler: Callable[[int], Iterable[int]] | None = None
    transform: Callable[[Any, bool], Any] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()
    static: bool = False
    export: Callable[[Any, Path], object] | None = None
    evaluate: Callable[[Any, Iterable[Any]], Mapping[str, Any]] | None = None
    after_step: Callable[[Any], object] | None = None

    @property
    def _is_size_given(self) -> bool:
        return not isinstance(self.batch_size, _Unsaid)

    def __post_init__(self) -> None:
        for name in _REQUIRED + _OPTIONAL:
            value = getattr(self, name)
            if not callable(value) and (value is not None or name in _REQUIRED):
                raise UsageError(f"Job({name}=...) takes a function, not a {type(value).__name__}")
        if not isinstance(self.model, type) and hasattr(self.model, "state_dict"):
            raise UsageError("Job(model=...) takes a function that builds the model, not the model itself")
        if not callable(self.schedule) and self.schedule not in SHAPES:
            raise UsageError(f"unknown schedule {self.schedule!r}: use {', '.join(SHAPES)} or a function of progress")
        if self.batch_size is not None and (not isinstance(self.batch_size, int) or self.batch_size < 1):
            raise UsageError(f"batch_size must be a whole number of at least 1, not {self.batch_size!r}")
        if not isinstance(self.warmup, int | float) or not 0 <= self.warmup < 1:
            raise UsageError(f"warmup is a fraction of the run, from 0 to below 1, not {self.warmup!r}")
        if self.clip is not None and not (isinstance(self.clip, int | float) and self.clip > 0):
            raise UsageError(f"clip must be a gradient norm above 0, not {self.clip!r}")
        if self.evaluate and not self.val:
            raise UsageError("Job(evaluate=...) scores the validation data, so it needs val=")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise UsageError("Job(callbacks=...) takes a list of functions")
