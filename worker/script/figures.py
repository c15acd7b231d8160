"""The figures that a script reports: those of its steps, and held-out ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from gradwire.core.errors import UsageError
from gradwire.core.records import MAX_METRICS, without_split
from gradwire.core.tensors import transfer
from gradwire.protocol.messages import LARGEST, Validated
from gradwire.worker.script.watching.losses import SeenLosses


class StepFigures:
    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self.seen = SeenLosses(parameters)
        self._reported: dict[str, float | Tensor] = {}
        self._read_earlier: Callable[[], dict[str, float]] = dict
        self._held_out: dict[str, float] = {}

    def add(self, figures: Mapping[str, float | Tensor]) -> dict[str, float]:
        """It returns a `val_loss` and its like as a validation, unless the loop only repeats them with each step."""
        named = {name: without_split(name) for name in figures if without_split(name) != name}
        named = named if "loss" in named.values() else {}
        if "loss" in figures:
            self.seen.stop()
        for name, value in figures.items():
            if name not in named:
                self._reported[name] = value.detach() if isinstance(value, Tensor) else float(value)
        held_out = {plain: float(figures[name]) for name, plain in named.items()}
        is_news, self._held_out = held_out != self._held_out, held_out or self._held_out
        return dict(held_out) if is_news else {}

    def take(self) -> dict[str, float]:
        """Those on a GPU are read a step late, so that it never waits for us."""
        reported, self._reported = self._reported, {}
        if (loss := self.seen.take()) is not None:
            reported["loss"] = loss
        if not any(isinstance(value, Tensor) and transfer.runs_ahead(value.device) for value in reported.values()):
            return {name: float(value) for name, value in reported.items()}
        read = transfer.read_numbers([float(v) if isinstance(v, Tensor) and v.is_cpu else v for v in reported.values()])
        earlier, self._read_earlier = self._read_earlier, lambda: dict(zip(reported, read(), strict=True))
        return earlier()


def validation_report(loss: Any, metrics: Mapping[str, Any]) -> Validated | None:
    """None if the loss is not finite, which is nobody's best."""
    figures = {}
    for name, value in {"loss": loss, **metrics}.items():
        try:
            figures[name] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"report_validation(): {name} must be one number, not a {type(value).__name__}") from None
    finite = {name: value for name, value in figures.items() if abs(value) < LARGEST}
    return Validated(finite.pop("loss"), dict(list(finite.items())[:MAX_METRICS])) if "loss" in finite else None
