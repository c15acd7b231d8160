"""Cutting a batch by sample, and finding out whether that changes its loss."""

import itertools
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from gradwire.core.job.definition import Job
from gradwire.core.job.loss import prepare, score, without_training
from gradwire.core.job.seeding import seed_everything
from gradwire.core.model.layout import Layout
from gradwire.core.model.modes import modes_kept
from gradwire.core.tensors.tree import map_leaves, map_tensors

COUPLED = (
    "the loss of a batch is not the mean of its parts' losses, so computing it in parts would train another model. "
    "If it compares samples, as a contrastive loss does, lower batch_size instead; if it is a sum, or a mean over "
    "tokens, return (mean loss, count)"
)
_TOLERANCE = 0.02
_TRIES_IF_RANDOM = 8


class AmbiguousBatchError(ValueError):
    """A list in it could hold samples as well as fields."""


def slice_batch(batch: Any, samples: int, start: int, stop: int, is_collated_by_job: bool = False) -> Any:
    """Cut every tensor, array and list that has one row for each sample."""

    def has_rows(node: Any) -> bool:
        if isinstance(node, Mapping):
            return bool(node) and all(map(has_rows, node.values()))
        if isinstance(node, list | tuple):
            return len(node) == samples or (bool(node) and all(map(has_rows, node)))
        return tuple(getattr(node, "shape", ())[:1]) == (samples,)

    def is_column(node: Any) -> bool:
        """A list of samples, such as strings or tensors of varying length, and not a pair like (x, y)."""
        if not isinstance(node, list | tuple) or hasattr(node, "_fields") or len(node) != samples:
            return False
        if not all(map(has_rows, node)):
            return True
        if is_collated_by_job and (node is not batch or all(isinstance(item, Mapping) for item in node)):
            raise AmbiguousBatchError(f"cannot tell whether a list of {samples} holds samples or fields")
        return False

    was_cut = False

    def cut(leaf: Any) -> Any:
        nonlocal was_cut
        if isinstance(leaf, PackedSequence):
            raise ValueError("cannot divide a PackedSequence: pad in collate(), and pack in transform() or the model")
        was_cut |= has_rows(leaf)
        return leaf[start:stop] if has_rows(leaf) else leaf

    part = map_leaves(batch, cut, lambda node: is_column(node) or isinstance(node, PackedSequence))
    if not was_cut:
        raise ValueError(f"cannot divide this batch: nothing in it has one row for each of its {samples} samples")
    return part


def couples_samples(job: Job, layout: Layout, device: torch.device, batch: Any, samples: int, most: int) -> bool:
    """Whether up to `most` samples score otherwise than their halves do. Eval mode keeps BatchNorm out of it."""
    model, count = layout.model, min(samples, max(2, most))

    def mean_loss(edges: tuple[int, ...], seed: int) -> float:
        seed_everything(seed, device)
        scores = [without_training(model, lambda: read(*span)) for span in itertools.pairwise(edges)]  # noqa: B023
        total = sum(weight for _, weight in scores)
        return sum(loss * weight for loss, weight in scores if weight) / total if total else 0.0

    def read(start: int, stop: int) -> tuple[float, float]:
        part = map_tensors(slice_batch(batch, samples, start, stop, job.collate is not None), torch.clone)
        return score(job, model, prepare(job, part, device, training=False), stop - start).read()[:2]

    buffers = [buffer.clone() for buffer in layout.tensors(layout.buffers)]
    try:
        with modes_kept(model):
            model.eval()
            tries = 1 if mean_loss((0, count), 0) == mean_loss((0, count), 1) else _TRIES_IF_RANDOM
            whole, halves = ([mean_loss(e, s) for s in range(tries)] for e in ((0, count), (0, count // 2, count)))
    finally:
        layout.reset_buffers(buffers)
    noise = 2 * (statistics.pstdev(whole) + statistics.pstdev(halves)) if all(x == x for x in whole + halves) else 0.0
    gap = abs(statistics.fmean(whole) - statistics.fmean(halves))
    return gap > noise + _TOLERANCE * abs(statistics.fmean(whole)) + 1e-6
