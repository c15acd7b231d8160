"""The job's optimizers, schedulers and hook, acting on the model's own parameters."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.core.job.definition import Job
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.building import build_optimizers, check_holdings
from gradwire.core.optimizers.rates import Adaptation, Schedulers, is_adaptive, overridden
from gradwire.core.optimizers.state import OptimizerState
from gradwire.core.tensors.norms import total_norm

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class Stepper:
    def __init__(self, job: Job, model: nn.Module, weights: Weights) -> None:
        self.weights = weights
        self._model, self._clip, self._after_step, self._exports = model, job.clip, job.after_step, job.export
        with weights.in_fp32():
            self.optimizers, schedulers = build_optimizers(job, model)
            self._switch("train")
        check_holdings(self.optimizers, model)
        self.schedulers = Schedulers(self.optimizers, schedulers)
        self._states = [OptimizerState(optimizer) for optimizer in self.optimizers]
        sparse = (optimizer for optimizer in self.optimizers if isinstance(optimizer, torch.optim.SparseAdam))
        self._sparse = {id(p) for optimizer in sparse for group in optimizer.param_groups for p in group["params"]}
        self.is_adaptive = is_adaptive(self.optimizers)
        self.has_stepped = False
        for optimizer in self.optimizers:
            # On CUDA the fused kernel wants its step counts on the device, and earlier state has them on the host.
            if weights.device.type == "cpu" or (weights.device.type == "cuda" and not _state_of(optimizer)):
                fuse(optimizer)

    @property
    def kind(self) -> str:
        return "+".join(type(optimizer).__name__ for optimizer in self.optimizers)

    @property
    def rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    @property
    def hooks(self) -> list[Callable[..., Any]]:
        found = [hook for each in self.optimizers for kind in _HOOKS for hook in getattr(each, kind, {}).values()]
        return [*found, *filter(None, [self._after_step])]

    @property
    def is_plain(self) -> bool:
        """Whether a step is known to touch nothing but the trained weights."""
        return self.is_torchs and not self.hooks

    @property
    def is_torchs(self) -> bool:
        return all(type(each).__module__.startswith("torch.") for each in self.optimizers)

    @property
    def has_eval_mode(self) -> bool:
        return any(callable(getattr(optimizer, "eval", None)) for optimizer in self.optimizers)

    def train_also(self, weights: Weights) -> None:
        """These are the same model's, now with some that were frozen."""
        self.weights = weights

    def why_on_server(self) -> str | None:
        """What the saved model would lack if workers took the steps."""
        if self.has_eval_mode:
            return f"{self.kind} keeps the weights to be saved in its state, for eval()"
        own = set(map(id, self._model.modules()))
        for hook in filter(inspect.isfunction, self.hooks if self._exports else ()):
            scope = inspect.getclosurevars(hook)
            for name, value in {**scope.globals, **scope.nonlocals}.items():
                if isinstance(value, nn.Module) and id(value) not in own and next(value.parameters(), None) is not None:
                    return f"a step hook uses `{name}`, a module outside the model, which export() may need"
        return None

    def step(self, gradients: Sequence[Tensor | None], adaptation: Adaptation, norm: float | None = None) -> None:
        """`None` marks a tensor that had no gradient: it stays where it is, weight decay included."""
        present = [gradient for gradient in gradients if gradient is not None]
        if self._clip is not None:
            scale = self._clip / ((total_norm(present) if norm is None else norm) + 1e-6)
            if scale < 1:
                for gradient in present:
                    gradient.mul_(scale)
        self._apply(gradients, adaptation)

    def step_unread(self, gradients: Sequence[Tensor | None], adaptation: Adaptation, norm: Tensor) -> None:
        """`step` for a norm that is still on the device. If that is not finite, the gradients count for nothing."""
        is_bad, (optimizer, *others) = ~norm.isfinite(), self.optimizers
        divisor = None if self._clip is None else ((norm + 1e-6) / self._clip).clamp_(min=1)
        is_fused = type(optimizer) in _FUSABLE and all(group["fused"] for group in optimizer.param_groups)
        if is_fused and not others and not self.hooks:
            # How GradScaler tells a fused kernel to divide the gradients, or to skip the step.
            vars(optimizer).update(grad_scale=divisor, found_inf=is_bad.float())
            try:
                self._apply(gradients, adaptation)
            finally:
                del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
            return
        for gradient in (gradient for gradient in gradients if gradient is not None):
            values = gradient._values() if gradient.is_sparse else gradient
            (values if divisor is None else values.div_(divisor)).masked_fill_(is_bad, 0.0)
        self._apply(gradients, adaptation)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the weights are those to score and save. Schedule-free optimizers train on others."""
        if not self.has_eval_mode:
            yield
            return
        trained = self.weights.read()
        with self.weights.in_fp32():
            self._switch("eval")
        try:
            yield
        finally:
            with self.weights.in_fp32():
                self._switch("train")
                self.weights.write(trained)  # the way back rounds

    def is_finite(self) -> bool:
        states = (state for each in self.optimizers for state in _state_of(each).values() if isinstance(state, dict))
        return all(value.isfinite().all() for state in states for value in state.values() if isinstance(value, Tensor))

    def state_dict(self) -> dict[str, Any]:
        with self._without_frozen_state():
            optimizers = [state.save() for state in self._states]
        # A scheduler's settings come from the job; these two are its place.
        places = [[getattr(s, "last_epoch", None), getattr(s, "_step_count", None)] for s in self.schedulers.hidden]
        return {"optimizers": optimizers, "schedulers": places}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        with self.weights.in_fp32(), self._without_frozen_state():
            if "optimizers" not in state:
                self._load_format_1(state)
                return
            for optimizer, own, saved in zip(self.optimizers, self._states, state["optimizers"], strict=True):
                own.load(saved, kept=("lr",) if self.schedulers.drives(optimizer) else ())
        for scheduler, (epoch, count) in zip(self.schedulers.hidden, state["schedulers"], strict=False):
            vars(scheduler).update({} if epoch is None else {"last_epoch": epoch, "_step_count": count})

    def _load_format_1(self, state: dict[int, Any]) -> None:
        """It has one optimizer's `state`, and numbers the trained weights alone."""
        optimizer, trained = self.optimizers[0], set(map(id, self.weights.parameters))
        held = (weight for group in optimizer.param_groups for weight in group["params"])
        places = [place for place, weight in enumerate(held) if id(weight) in trained]
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {places[i]: each for i, each in state.items()}})

    @contextlib.contextmanager
    def _without_frozen_state(self) -> Iterator[None]:
        """Adagrad makes its state at once, and that of a frozen base would fill every checkpoint."""
        layout = self.weights.layout
        frozen = layout.tensors(layout.untrained)
        taken = [(each, p, each.state.pop(p)) for each in self.optimizers for p in frozen if p in _state_of(each)]
        try:
            yield
        finally:
            for optimizer, weight, state in taken:
                optimizer.state[weight] = state

    def _apply(self, gradients: Sequence[Tensor | None], adaptation: Adaptation) -> None:
        with self.weights.in_fp32():
            for parameter, gradient in zip(self.weights.parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else self._in_expected_form(parameter, gradient)
            for optimizer in self.optimizers:
                with overridden(optimizer, adaptation(optimizer)):
                    optimizer.step()
        if not self.has_stepped and not self.is_torchs:
            self.state_dict()  # so that what cannot be stored is told now, and not at the first checkpoint
        self.has_stepped = True
        if self._after_step:
            with torch.no_grad():
                self._after_step(self._model)
            self.weights.copy_from_model()

    def _switch(self, mode: str) -> None:
        for optimizer in self.optimizers:
            if callable(switch := getattr(optimizer, mode, None)):
                switch()

    def _in_expected_form(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if id(parameter) in self._sparse:
            return gradient.float() if gradient.is_sparse else gradient.float().to_sparse(1)
        return gradient.to_dense().float().contiguous()


def _state_of(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    return getattr(optimizer, "state", {})


def fuse(optimizer: torch.optim.Optimizer) -> None:
    """Torch's default Adam makes some ten passes over the weights. Its fused kernel does the same in one."""
    for group in optimizer.param_groups if type(optimizer) in _FUSABLE else ():
        is_left_open = group["fused"] is None and group["foreach"] is None
        if is_left_open and not group["differentiable"] and not group["capturable"]:
            group["fused"] = True
