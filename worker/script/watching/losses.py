"""The loss of a loop that reports none: the sum of what it differentiated for a step.

`Tensor.backward`, `autograd.backward` and `autograd.grad` all end in one function of torch's, however they were
imported. That one is wrapped, so the public ones stay those that torch.compile and tensor subclasses know.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.model.packed import is_sharded
from gradwire.core.tensors import transfer
from gradwire.worker.script.watching.hooks import ProcessHook

_ENGINE = "_engine_run_backward"
_SAMPLED_TENSORS, _SAMPLED_VALUES = 3, 64


class SeenLosses:
    """Nothing here reads a tensor's value, so a GPU never waits for it."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._thread: int | None = None
        self._pending: list[Tensor] = []  # whose gradients no step has used yet
        self._returned: list[Tensor] = []  # the same for `autograd.grad`; they count where there is no backward()
        self._used: list[Tensor] = []
        self._detached: Tensor | None = None  # a loss whose gradient has yet to be passed on to the weights
        self._scale: Tensor | None = None  # of a GradScaler, from its unscaling to the step
        self._stamps: list[tuple[int, int] | None] = []  # of the gradients, as the last backward() left them
        self._signs: list[tuple[Tensor, Tensor]] = []  # of a few of them, each with its parameter
        self._is_in_backward = self._is_in_step = self._is_repeating = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """This thread alone."""
        self._thread = threading.get_ident()
        with _HOOK.telling(self):
            yield

    def stop(self) -> None:
        """For a loop that reports its loss: one of another scale must not fill the gaps between its reports."""
        self._thread, self._used = None, []
        self._begin_anew()

    @property
    def backward_passes(self) -> int:
        """Since the last step."""
        return len(self._pending)

    def before_step(self) -> None:
        """A loop that has negated its gradients lowers the negated loss."""
        self._is_in_step = True
        pairs = [(signs, each.grad) for each, signs in self._signs if _is_sampled(each.grad)]
        if self._pending and pairs:
            products = torch.cat([(signs * _signs_of(now)).to(pairs[0][0].device) for signs, now in pairs])
            is_negated = (products.max() <= 0) & (products.min() < 0)
            self._pending = [loss.where(~transfer.to_device(is_negated, loss.device), -loss) for loss in self._pending]
        self._signs = []

    def after_step(self, optimizer: Any | None) -> None:
        """None if a wrapper skipped its optimizer, as Accelerate does while it accumulates."""
        self._is_in_step = self._is_repeating = False
        if optimizer is None:
            return
        is_ascent = all(group.get("maximize") for group in getattr(optimizer, "param_groups", None) or [{}])
        for loss in self._pending or self._returned:
            unscaled = loss if self._scale is None else loss / transfer.to_device(self._scale, loss.device)
            self._used.append(-unscaled if is_ascent else unscaled)
        self._begin_anew()

    def take(self) -> Tensor | None:
        """That of the steps since the last call. NaN if they differentiated something, but no loss."""
        losses, self._used = self._used, []
        if len(losses) < 2:
            return losses[0] if losses else None
        device = next((loss.device for loss in losses if not loss.is_cpu), transfer.CPU)
        values = torch.stack([transfer.to_device(loss, device) for loss in losses])
        return values.nansum().masked_fill(values.isnan().all(), math.nan)

    # What the wrappers in torch tell it

    @property
    def is_watching(self) -> bool:
        """Checkpointing runs one backward pass inside another."""
        return self._thread == threading.get_ident() and not self._is_in_backward

    def before_pass(self) -> None:
        """Gradients that were cleared unused are those of a skipped step, an attack, or a closure that runs again."""
        stamps, self._is_in_backward = self._stamp(), True
        are_kept = any(old and old == new for old, new in zip(self._stamps, stamps, strict=False))
        if self._scale is not None or (self._pending and not are_kept):
            self._is_repeating = self._is_in_step
            if not self._is_in_step:
                self._begin_anew()
        self._stamps = stamps

    def after_pass(self, roots: Sequence[Any], weights: Sequence[Any], inputs: Sequence[Any] | None) -> None:
        """`inputs` are those of `autograd.grad`. A gradient for the model's input alone is not the step's."""
        before, self._stamps, self._is_in_backward = self._stamps, self._stamp(), False
        for root, weight in zip(roots, weights, strict=False):
            if self._is_repeating or not _is_readable(root):
                continue
            if inputs is not None:
                if root.numel() == 1 and not set(map(id, inputs)).isdisjoint(map(id, self._parameters())):
                    self._returned.append(root.detach().float().sum())
            elif before != self._stamps:
                self._pending.append(self._loss_in(root, weight))
            elif root.numel() == 1:
                self._detached = self._loss_in(root, weight)
        if before != self._stamps and not self._is_in_step:
            last = (each for each in reversed(list(self._parameters())) if _is_sampled(each.grad))
            self._signs = [(each, _signs_of(each.grad)) for each in itertools.islice(last, _SAMPLED_TENSORS)]

    def note_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """`get_scale` would wait for the GPU."""
        if scaler.is_enabled() and (losses := self._pending or self._returned):
            self._scale = scaler.scale(torch.ones_like(losses[0]))

    def _loss_in(self, root: Tensor, weight: Tensor) -> Tensor:
        loss = (root.detach().float() * weight.detach().float()).sum()
        if root.numel() == 1:
            return loss
        # Weights of one sign weigh the samples' losses. Any others are the gradient of a loss further on.
        further, self._detached = self._detached, None
        is_weighted = (weight >= 0).all() | (weight <= 0).all()
        return loss.where(is_weighted, math.nan if further is None else transfer.to_device(further, loss.device))

    def _stamp(self) -> list[tuple[int, int] | None]:
        gradients = (parameter.grad for parameter in self._parameters())
        return [None if each is None else (id(each), each._version) for each in gradients]

    def _begin_anew(self) -> None:
        self._pending, self._returned, self._detached, self._scale = [], [], None, None


def _is_sampled(gradient: Tensor | None) -> bool:
    return gradient is not None and not is_sharded(gradient) and _is_readable(gradient) and gradient.numel() > 0


def _signs_of(gradient: Any) -> Tensor:
    signs: Tensor = gradient.detach().flatten()[:_SAMPLED_VALUES].sign()
    return signs


def _is_readable(root: Any) -> bool:
    """While a CUDA graph is captured, nothing is computed."""
    if not isinstance(root, Tensor) or not root.is_floating_point() or root.layout != torch.strided or root.is_nested:
        return False
    return not (root.is_cuda and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def _wrappers_in_torch() -> Iterator[None]:
    tell, watchers = torch.compiler.disable(_tell), torch.compiler.disable(_watchers)

    def around_engine(engine: Callable[..., Any]) -> Callable[..., Any]:
        def run(roots: Any, weights: Any, retains: Any, creates: Any, inputs: Any, *more: Any, **named: Any) -> Any:
            loops, done = watchers(), ()
            tell(loops, SeenLosses.before_pass)
            try:
                gradients = engine(roots, weights, retains, creates, inputs, *more, **named)
                done = roots
            finally:
                tell(loops, SeenLosses.after_pass, done, weights, None if named.get("accumulate_grad") else inputs)
            return gradients

        return run

    def around_scaler(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(scaler: torch.amp.GradScaler, *arguments: Any, **keywords: Any) -> Any:
            tell(watchers(), SeenLosses.note_scaler, scaler)
            return method(scaler, *arguments, **keywords)

        return call

    with contextlib.ExitStack() as wrappers:
        if hasattr(torch.autograd, _ENGINE):  # it is private, and training needs no loss
            wrappers.enter_context(_wrapped(torch.autograd, _ENGINE, around_engine))
        for name in ("unscale_", "step"):  # a fused optimizer unscales for itself
            wrappers.enter_context(_wrapped(torch.amp.GradScaler, name, around_scaler))
        yield


def _watchers() -> list[SeenLosses]:
    return [loop for loop in _HOOK.listeners if loop.is_watching]


def _tell(loops: Iterable[SeenLosses], method: Callable[..., None], *arguments: Any) -> None:
    for loop in loops:
        method(loop, *arguments)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, around: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """A compiled step leaves the wrapper alone. It stays if someone else has wrapped it meanwhile."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(torch.compiler.disable(around(original), recursive=False))
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


_HOOK = ProcessHook[SeenLosses](_wrappers_in_torch)
