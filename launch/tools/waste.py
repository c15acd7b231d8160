"""What one batch shows of traffic and work that a job could do without."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.job.definition import Job
from gradwire.core.model.layout import Layout
from gradwire.core.tensors.tree import flatten
from gradwire.protocol.batches import encode_batch

_LEAST_NOTABLE_VALUES = 2048
_LEAST_IMAGE_SIDE = 8
_BYTE_LEVELS = 3 * 256  # each colour may be normalised differently
_MOST_PADDING = 0.5


def find_waste(job: Job, layout: Layout, batch: Any, again: Any, gradients: Sequence[Tensor | None]) -> Iterator[str]:
    """`again` is the same batch as the next epoch would read it, or None for a stream."""
    for tensor in flatten(batch)[1]:
        if tensor.is_floating_point() and tensor.numel() >= _LEAST_NOTABLE_VALUES:
            yield from _of_floats(tensor)
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if isinstance(mask, Tensor) and mask.ndim == 2 and (padding := float((mask == 0).float().mean())) > _MOST_PADDING:
        yield f"{padding:.0%} of the batch is padding: pad to the longest item in collate(), or pack the texts"
    if again is not None:
        repeats = encode_batch(again) == encode_batch(batch)
        if job.static and not repeats:
            yield "static=True, but the items differ from read to read: workers would reuse their first augmentation"
        elif repeats and not job.static and not job.collate:
            yield "the items are the same on each read: with static=True, workers keep them for later epochs"
    idle = [entry.name for entry, gradient in zip(layout.trained, gradients, strict=True) if gradient is None]
    if idle:
        names = ", ".join(idle[:3]) + (f" and {len(idle) - 3} more" if len(idle) > 3 else "")
        yield f"no gradient reached {names}: if that is always so, requires_grad_(False) saves their traffic"


def _of_floats(tensor: Tensor) -> Iterator[str]:
    form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    is_image = sum(side >= _LEAST_IMAGE_SIDE for side in tensor.shape[1:]) >= 2 and tensor.ndim >= 4
    if is_image or len(tensor.unique()) <= min(_BYTE_LEVELS, tensor.numel() // 8):
        what = "images" if tensor.ndim >= 3 else "values with few levels"
        yield (
            f"{form} looks like {what} sent as floats: keep them as uint8, 1/{tensor.element_size()} of the raw bytes, "
            "and convert them in the job's transform()"
        )
    elif tensor.dtype == torch.float64:
        yield f"{form} travels in double precision: float32 is half the bytes"
