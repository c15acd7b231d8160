"""Closer looks at a batch, taken only as often as their cost allows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core import clock
from gradwire.core.job.loss import prepare, without_training
from gradwire.core.job.user_code import describe_exception
from gradwire.core.model.modes import modes_kept
from gradwire.core.records import MAX_METRICS, Figures, weighted_metrics
from gradwire.core.tensors.norms import gradient_values
from gradwire.core.tensors.tree import map_tensors
from gradwire.protocol.messages import MAX_NORMS, Burst, Report
from gradwire.worker.job.built_job import BuiltJob
from gradwire.worker.job.engine import Result
from gradwire.worker.meter import memory_in_use

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.004  # for each kind of look
_LEAST_GAP_SECONDS = 1.0
_SUSPICIOUSLY_HIGH, _SUSPICIOUSLY_LOW = 5.0, 1e-4  # times the usual norm
_MAX_NAME_LENGTH = 200


class _Allowance:
    def __init__(self, share: float) -> None:
        self._share, self._next = share, 0.0

    @property
    def is_due(self) -> bool:
        return clock.now() >= self._next

    @contextlib.contextmanager
    def spending(self, least_gap: float) -> Iterator[None]:
        began = clock.now()
        try:
            yield
        finally:
            self._next = began + max(least_gap, (clock.now() - began) / self._share)


class Inspector:
    def __init__(self, built: BuiltJob) -> None:
        self._built = built
        self._routine, self._alarm, self._scoring, self._tracing = (_Allowance(_SHARE_OF_TIME) for _ in range(4))
        self._norms: list[float] = []
        self._usual_norm = self._sampled_norm = 0.0
        self._gradients = b""
        self._metrics: dict[str, tuple[float, float]] = {}
        self._epoch = 0
        self._can_score = True

    @property
    def is_full(self) -> bool:
        return len(self._norms) >= MAX_NORMS - 1  # a turn may add two

    @property
    def wants_a_look(self) -> bool:
        """Whether the next batch should be computed so that `observe` can see it."""
        return self._is_sample_due or self._is_score_due

    @property
    def _is_sample_due(self) -> bool:
        return self._routine.is_due and not self._gradients

    @property
    def _is_score_due(self) -> bool:
        return self._can_score and self._built.job.metrics is not None and self._scoring.is_due

    def note_norm(self, result: Result) -> bool:
        """Whether it is suspicious."""
        norm, usual = min(result.norm, 1e30), self._usual_norm
        self._norms.append(norm)
        self._usual_norm += (0.1 if usual else 1.0) * (norm - usual)
        is_high = usual > 0 and norm > _SUSPICIOUSLY_HIGH * max(usual, self._sampled_norm)
        return is_high or norm < _SUSPICIOUSLY_LOW * usual

    def observe(self, result: Result, batch: Any, epoch: int) -> None:
        """Before the step, which clips the gradients and fits the weights to this very batch."""
        if not result.weight:
            return
        if self.note_norm(result) and self._alarm.is_due:  # so that the parameter can be named
            with self._alarm.spending(0.0):
                self._sample(result)
        elif self._is_sample_due:
            with self._routine.spending(_LEAST_GAP_SECONDS):
                self._sample(result)
        if self._is_score_due:
            with self._scoring.spending(0.0):
                self._score(batch, result.weight, epoch)

    def report(self, figures: Figures, bursts: list[Burst]) -> Report:
        memory = memory_in_use(self._built.device)
        report = Report(figures, memory, self._norms, self._gradients, self._metrics, self._epoch, bursts)
        self._norms, self._gradients, self._metrics, self._sampled_norm = [], b"", {}, 0.0
        return report

    def find_non_finite(self, compute_again: Callable[[], object]) -> str | None:
        """The parameter nearest the loss whose gradient is not finite. The engine keeps no gradient when it fails."""
        if not self._tracing.is_due:
            return None
        replica, found = self._built.replica, list[str]()

        def note(name: str, gradient: Tensor) -> None:
            if not gradient_values(gradient).isfinite().all():
                found.append(name)

        with self._tracing.spending(0.0), contextlib.ExitStack() as hooks, contextlib.suppress(Exception):
            for entry, parameter in zip(replica.layout.trained, replica.weights.parameters, strict=True):
                hooks.enter_context(parameter.register_hook(functools.partial(note, entry.name)))
            compute_again()
        return found[0][:_MAX_NAME_LENGTH] if found else None

    def _sample(self, result: Result) -> None:
        self._sampled_norm = result.norm
        self._gradients = _describe(result.gradients, self._built.replica.weights.pieces)

    @torch.no_grad()
    def _score(self, batch: Any, weight: float, epoch: int) -> None:
        job, model, layout = self._built.job, self._built.model, self._built.replica.layout
        metrics = job.metrics
        assert metrics
        buffers = [buffer.clone() for buffer in layout.tensors(layout.buffers)]
        try:
            own_copy = map_tensors(batch, torch.clone)  # the job may change it in place, and the cache may hold it
            prepared = prepare(job, own_copy, self._built.device, training=False)
            with self._built.replica.frozen.excused(), modes_kept(model):
                model.eval()
                scored = weighted_metrics(without_training(model, lambda: metrics(model, prepared)), weight)
            self._metrics = {n[:_MAX_NAME_LENGTH]: pair for n, pair in itertools.islice(scored.items(), MAX_METRICS)}
            self._epoch = epoch
        except Exception as error:  # a figure is not worth a batch
            self._can_score = False
            log.warning("the job's metrics() failed, so training goes on without: %s", describe_exception(error))
        finally:
            layout.assign(layout.buffers, buffers)


@torch.no_grad()
def _describe(gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> bytes:
    """A row of float32 for each parameter, with the fields of `Gradient`."""
    rows = []
    for gradient, parameter in zip(gradients, parameters, strict=True):
        values = parameter.new_zeros(1) if gradient is None else gradient_values(gradient).to(parameter.device)
        values = values if values.numel() else parameter.new_zeros(1)
        norms = torch.linalg.vector_norm(values), torch.linalg.vector_norm(parameter)
        rows += [norms[0], values.sum(), norms[0], values.amin(), values.amax(), norms[1]]
    table = torch.stack(rows).cpu().double().view(len(parameters), -1)
    sizes = torch.tensor([max(1, parameter.numel()) for parameter in parameters])
    table[:, 1] /= sizes
    table[:, 2] = (table[:, 0].square() / sizes - table[:, 1].square()).clamp(min=0).sqrt()
    return table.float().numpy().astype("<f4").tobytes()
