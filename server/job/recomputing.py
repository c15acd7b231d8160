"""Running workers' batches on the server for an audit, on a copy of the model and within limits of time and memory."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from gradwire.core import clock
from gradwire.core.job.datasets import seeded
from gradwire.core.job.loss import prepare, score
from gradwire.core.job.seeding import derive_seed, load_seed, seed_everything
from gradwire.core.tensors.transfer import on_gpu
from gradwire.core.tensors.tree import map_tensors
from gradwire.server.guard.audits import Recomputed
from gradwire.server.job.model_copy import ModelCopy
from gradwire.server.job.served_job import ServedJob
from gradwire.server.model.global_model import GlobalModel, ModelValues
from gradwire.server.model.requests import PushedBatch

_FORWARD_SECONDS = 5.0
_MEMORY_SHARE = 0.25  # of what is free, once for the copy and once for activations
_COPIES = 4  # weights, gradients, their sum and a temporary


class Recomputer:
    """Call it on the model's thread. The copy is built on first use, which a short run never comes to."""

    def __init__(self, job: ServedJob, model: GlobalModel, seed: int) -> None:
        self._job, self._model, self._seed = job, model, seed
        self._copy: ModelCopy | None = None

    def __call__(self, batches: Sequence[PushedBatch], as_worker: bool) -> Recomputed:
        job, model = self._job, self._model
        with on_gpu(job.device), _own_random_state(job.device):
            copy = self._copy = self._copy or self._build()
            copy.load(ModelValues(model.view, model.buffers, model.extra, model.attributes))
            parameters, figures = copy.layout.tensors(copy.layout.trained), list[tuple[float, float]]()
            total = torch.zeros_like(model.view)
            for batch in batches:
                try:
                    figures.append(self._backward(copy, batch, as_worker))
                    share = figures[-1][1] / (sum(weight for _, weight in figures) or 1.0)
                    for part, parameter in zip(model.layout.split(total.mul_(1 - share)), parameters, strict=True):
                        if parameter.grad is not None:
                            part.add_(parameter.grad.to_dense().to(part), alpha=share)
                finally:
                    copy.model.zero_grad()
        if not math.isfinite(float(total.sum()) + sum(loss for loss, _ in figures)):
            raise FloatingPointError("the loss or its gradient is not finite")
        pairs = enumerate(zip(parameters, model.layout.split(model.view), strict=True))
        edits = {i: own.detach().to(view) - view for i, (own, view) in pairs if as_worker and _differs(own, view)}
        return Recomputed(figures, total, [each.detach() for each in copy.layout.tensors(copy.layout.buffers)], edits)

    def _build(self) -> ModelCopy:
        job, layout = self._job, self._model.layout
        needed = _COPIES * 4 * layout.size + layout.whole_bytes
        if needed > _MEMORY_SHARE * min(map(_free_bytes, (job.device, torch.device("cpu")))):
            raise MemoryError("there is no room for another copy of the model")
        return ModelCopy(job.definition, self._seed, layout, job.device)

    def _backward(self, copy: ModelCopy, batch: PushedBatch, as_worker: bool) -> tuple[float, float]:
        job, seed, place = self._job, self._seed, (batch.epoch, batch.index)
        if batch.indices is None:
            raw = batch.content
        else:
            raw = job.train.batch(batch.indices.tolist(), load_seed(seed, *place))
        seed_everything(derive_seed(seed, "compute" if as_worker else "audit", *place), copy.device)
        with torch.enable_grad(), _within_limits(copy):
            ready = prepare(job.definition, map_tensors(raw, torch.clone), copy.device, training=True)
            scored = score(job.definition, copy.model, ready, batch.samples)
        loss, weight, _ = scored.read()
        if not weight:
            return 0.0, 0.0
        scored.loss.backward()
        return loss, weight


def _differs(own: Tensor, view: Tensor) -> bool:
    return not torch.equal(own.detach(), view.to(own))


def _free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available)


@contextlib.contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """Seeded loading waits meanwhile, and an optimizer that draws random numbers gets those that it would have."""
    python, numpy, on_host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    with seeded(0):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(on_host)
            if on_device is not None:
                torch.cuda.set_rng_state(on_device, device)


def _within_limits(copy: ModelCopy) -> contextlib.AbstractContextManager[None]:
    """The server may be a far smaller machine than its workers. It gives up in the middle of the forward pass."""
    room, deadline = _MEMORY_SHARE * _free_bytes(copy.device), clock.now() + _FORWARD_SECONDS

    def keep(tensor: Tensor) -> Tensor:
        nonlocal room
        room -= 0 if tensor.is_leaf and tensor.requires_grad else tensor.numel() * tensor.element_size()
        if room < 0:
            raise MemoryError("it needs too much memory")
        if clock.now() > deadline:
            raise TimeoutError(f"its forward pass takes more than {_FORWARD_SECONDS:g} s")
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
