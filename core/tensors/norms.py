"""The norm of several tensors."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_WORTH_A_THREAD = 1 << 23  # weights


def total_norm(tensors: Sequence[Tensor]) -> float:
    """The step waits for this pass, so a large model on one CPU thread borrows a second."""
    if len(tensors) < 2 or not tensors[0].is_cpu or torch.get_num_threads() > 1 or _size(tensors) < _WORTH_A_THREAD:
        return float(unread_norm(tensors)) if tensors else 0.0
    by_size = sorted(tensors, key=Tensor.numel)
    with ThreadPoolExecutor(1) as helper:
        half = helper.submit(unread_norm, by_size[::2])
        return math.hypot(float(unread_norm(by_size[1::2])), float(half.result()))


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


def unread_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Of at least one tensor, on their device. If they are sharded, every rank must ask for it."""
    norm = torch.nn.utils.get_total_norm(list(map(gradient_values, tensors)))
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


def gradient_values(gradient: Tensor) -> Tensor:
    return (gradient.coalesce().values() if gradient.is_sparse else gradient).float()
