"""Scoring a batch: the job's own loss, or the default one."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.tensors.transfer import to_device
from gradwire.core.tensors.tree import map_leaves

log = logging.getLogger(__name__)

T = TypeVar("T")

IGNORED_LABEL = -100
_BAD_RESULT = (
    "the job's loss() must return a tensor with one number or a dict of them, or that and a weight of at least 0"
)
_LABEL_COLUMNS = ("labels", "label", "label_ids")
_IS_REGRESSION: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_NEEDS_GRADIENTS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@dataclass
class Score:
    loss: Tensor  # the mean over `weight`
    weight: float | Tensor  # counts stay on the device until they are needed
    metrics: dict[str, Tensor] = field(default_factory=dict)

    def read(self) -> tuple[float, float, dict[str, float]]:
        """The loss, the weight and the metrics. It waits for the device."""
        return self.loss.item(), checked_weight(float(self.weight)), {n: float(v) for n, v in self.metrics.items()}


def checked_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UsageError(_BAD_RESULT)
    return weight


def prepare(job: Job, batch: Any, device: torch.device, training: bool) -> Any:
    if device.type != "cpu":
        batch = map_leaves(batch, lambda leaf: _to_device(leaf, device), lambda node: isinstance(node, PackedSequence))
    return job.transform(batch, training) if job.transform else batch


def score(job: Job, model: nn.Module, batch: Any, samples: int) -> Score:
    if job.loss is None:
        return _default_score(model, batch, samples)
    result = job.loss(model, batch)
    loss, weight = result if isinstance(result, tuple | list) and len(result) == 2 else (result, samples)
    is_weight = isinstance(weight, numbers.Real) or (isinstance(weight, Tensor) and weight.numel() == 1)
    parts: dict[str, Tensor] = {}
    if isinstance(loss, Mapping) and loss and all(isinstance(x, Tensor) and x.numel() == 1 for x in loss.values()):
        parts = {str(name): part.detach().reshape(()) for name, part in loss.items() if name != "loss"}
        loss = loss["loss"] if "loss" in loss else sum(part.reshape(()) for part in loss.values())
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not is_weight:
        raise UsageError(_BAD_RESULT)
    is_unread = isinstance(weight, Tensor) and weight.device == loss.device
    counted = weight.detach() if isinstance(weight, Tensor) and is_unread else checked_weight(float(weight))
    return Score(loss.reshape(()), counted, {name: part.to(loss.device) for name, part in parts.items()})


def without_training(model: nn.Module, task: Callable[[], T]) -> T:
    """With gradients off, unless the job's code takes derivatives itself, as physics-informed networks do."""
    if model not in _NEEDS_GRADIENTS:
        try:
            with torch.no_grad():
                return task()
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
    _NEEDS_GRADIENTS.add(model)
    with torch.enable_grad():
        return task()


def as_job_loss(loss: Any) -> Any:
    """One of torch's criteria, such as `nn.MSELoss()`, takes outputs and labels, not a model and a batch."""
    if not isinstance(loss, nn.modules.loss._Loss):
        return loss

    def on_batch(model: nn.Module, batch: Any) -> Any:
        inputs, labels = (batch["input_ids"], batch["labels"]) if isinstance(batch, Mapping) else batch
        outputs = model(inputs)
        if outputs.ndim > 2 and outputs.shape[:-1] == labels.shape:  # a class for each token
            outputs, labels = outputs.flatten(0, -2), labels.flatten()
        if hasattr(loss, "ignore_index") and not labels.is_floating_point():
            return loss(outputs, labels), (labels != loss.ignore_index).sum()
        return loss(outputs, labels)

    return on_batch


def _to_device(leaf: Any, device: torch.device) -> Any:
    if not isinstance(leaf, Tensor | PackedSequence):
        return leaf
    lacks_doubles = device.type == "mps" and leaf.data.dtype == torch.float64
    movable: Any = leaf.float() if lacks_doubles else leaf  # torch's annotations deny that a packed one moves
    return to_device(movable, device) if isinstance(movable, Tensor) else movable.to(device)


def _as_rows(field: Any) -> Any:
    """Torch collates lists of numbers, as Hugging Face datasets give them, into one tensor for each position."""
    if not isinstance(field, list) or not field:
        return field
    columns = [_as_rows(column) for column in field]
    is_transposed = all(isinstance(x, Tensor) and x.ndim and x.shape == columns[0].shape for x in columns)
    return torch.stack(columns, dim=1) if is_transposed else field


def _default_score(model: nn.Module, batch: Any, samples: int) -> Score:
    if isinstance(batch, Mapping):
        column = next((name for name in _LABEL_COLUMNS if name in batch), "labels")
        fields = {name: _in_model_precision(model, _as_rows(value)) for name, value in batch.items()}
        output, labels = _call_with_fields(model, fields, column), _as_rows(batch.get(column))
    elif isinstance(batch, Sequence) and len(batch) == 2:
        output, labels = model(_in_model_precision(model, _as_rows_if_numbers(batch[0]))), _as_rows(batch[1])
    else:
        raise UsageError("the default loss takes (x, y) pairs or dicts with input_ids and labels; give the job a loss=")
    own_loss = _output_field(output, "loss")
    if own_loss is not None:
        return Score(own_loss.mean(), _counted_labels(model, labels, samples))
    logits = output if isinstance(output, Tensor) else _output_field(output, "logits")
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor):
        raise UsageError("the default loss needs labels, and a model that returns a tensor, .logits or .loss")
    if labels.is_floating_point():
        _check_regression(model, logits.detach(), labels)
        return Score(functional.mse_loss(logits.float(), labels.float().reshape(logits.shape)), samples)
    return _classification_score(logits, labels.long())


def _as_rows_if_numbers(inputs: Any) -> Any:
    """A list of wider tensors is a model's several inputs."""
    is_of_tensors = isinstance(inputs, list) and any(isinstance(x, Tensor) and x.ndim > 1 for x in inputs)
    return inputs if is_of_tensors else _as_rows(inputs)


def _check_regression(model: nn.Module, outputs: Tensor, labels: Tensor) -> None:
    """A model's first batch settles it. Outputs that are shares themselves are no logits, which leaves no doubt."""
    if model in _IS_REGRESSION:
        return
    has_columns = outputs.shape == labels.shape and labels.ndim > 1 and labels.shape[-1] > 1
    if has_columns and _are_shares(labels) and not _are_shares(outputs):
        logits, targets = (f"{rows}.flatten(0, -2)" if labels.ndim > 2 else rows for rows in ("outputs", "labels"))
        raise UsageError(
            "the labels are float rows that sum to 1, which is ambiguous. Give the job a loss= that "
            f"returns F.cross_entropy({logits}, {targets}), the cross-entropy, if they are soft or one-hot classes, "
            "or F.mse_loss(outputs, labels), the mean squared error, if they are values to predict"
        )
    _IS_REGRESSION.add(model)
    if bool(((labels == 0) | (labels == 1)).all()):
        log.warning("the labels are floats of 0 and 1, which get the mean squared error; for another, give a loss=")


def _are_shares(rows: Tensor) -> bool:
    return bool((rows >= 0).all() & ((rows.float().sum(-1) - 1).abs() < 0.01).all())


def _classification_score(logits: Tensor, labels: Tensor) -> Score:
    if logits.shape[:-1] == labels.shape:
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
    counted = (labels != IGNORED_LABEL).sum()
    loss = functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED_LABEL)
    correct = (logits.detach().max(1).indices == labels).sum()
    return Score(loss, counted, {"accuracy": correct / counted.clamp(min=1)})


def _output_field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _in_model_precision(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return inputs.to(next(p.dtype for p in model.parameters() if p.is_floating_point()))
    return inputs


def _call_with_fields(model: nn.Module, batch: Mapping[str, Any], column: str) -> Any:
    names, takes_any = _forward_parameters(type(getattr(model, "_orig_mod", model)).forward)
    if column not in names:
        batch = {"labels" if name == column else name: value for name, value in batch.items()}
    inputs = [name for name, value in batch.items() if name != "labels" and isinstance(value, Tensor)]
    if len(inputs) == 1 and names and not batch.keys() & names and not takes_any:
        return model(batch[inputs[0]])
    if "input_ids" in batch and "input_ids" not in names and (names or not takes_any):
        return model(batch["input_ids"], **{name: batch[name] for name in names[1:] if name in batch})
    return model(**{name: value for name, value in batch.items() if takes_any or name in names})


@functools.cache
def _forward_parameters(forward: Any) -> tuple[tuple[str, ...], bool]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _counted_labels(model: Any, labels: Any, samples: int) -> int | Tensor:
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return samples
    # A causal model of the transformers library shifts the labels itself, so the first never counts.
    is_causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    return ((labels[..., 1:] if is_causal else labels) != IGNORED_LABEL).sum()
