"""Seeing every step that moves a script's model, however the script gets to it.

Torch's global hooks see any of its optimizers: one inside a wrapper, one made later, a `step` that was bound earlier.
The given optimizers' own `step` is wrapped too, since wrappers such as Lookahead have no hooks and do more in theirs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwire.core.optimizers.rates import Adaptation, innermost, overridden
from gradwire.worker.script.optimizers import weights_of
from gradwire.worker.script.watching.hooks import ProcessHook, replaced

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Step:
    """An outermost call of `step`. A wrapper may skip its optimizer's, as Accelerate does while it accumulates."""

    optimizer: Any
    has_run: bool = False  # an optimizer that wraps no other
    moved: set[int] = field(default_factory=set)  # the ids of the weights that had a gradient
    frame: types.FrameType | None = None  # of torch's hooks, if they began it
    depth: int = 0
    rates: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def note_gradients(self) -> None:
        """Both before and after, since a closure may make them and a wrapper may clear them."""
        self.moved.update(id(weight) for weight in weights_of(self.optimizer) if weight.grad is not None)


class StepWatch:
    def __init__(
        self, model: nn.Module, before: Callable[[Step], Adaptation | None], after: Callable[[Step], None]
    ) -> None:
        """`before` says how the optimizer is to be adapted for the step."""
        self._model, self._own = model, set(map(id, model.parameters()))
        self._before, self._after = torch.compiler.disable(before), torch.compiler.disable(after)
        self._open: Step | None = None

    @contextlib.contextmanager
    def watching(self, given: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(_HOOKS.telling(self))
            for optimizer in given:
                stack.enter_context(self._wrapping(optimizer))
            yield

    def entering(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call | None:
        if not self._is_ours(optimizer):
            return None
        frames = list(_frames_of_hooks())
        if self._open and self._open.frame and self._open.frame not in frames:  # no hook tells of an exception
            self._close()
        if self._open:
            self._open.depth += 1
            return None
        rest, keywords = self._begin(Step(optimizer, frame=next(iter(frames), None)), arguments[1:], keywords)
        return (optimizer, *rest), keywords

    def leaving(self, optimizer: Any) -> None:
        if not (step := self._open) or not self._is_ours(optimizer):
            return
        step.has_run |= innermost(optimizer) is optimizer
        step.note_gradients()
        if step.depth:
            step.depth -= 1
        else:
            self._end(step)

    def _is_ours(self, optimizer: Any) -> bool:
        if self._own.isdisjoint(map(id, weights_of(optimizer))):  # the script may have replaced a layer
            self._own = set(map(id, self._model.parameters()))
        return not self._own.isdisjoint(map(id, weights_of(optimizer)))

    @contextlib.contextmanager
    def _wrapping(self, optimizer: Any) -> Iterator[None]:
        own_step, is_on = optimizer.step, True

        @functools.wraps(getattr(own_step, "__func__", type(optimizer).step))
        def wrapped(_: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._open and self._open.frame and self._open.frame not in _frames_of_hooks():
                self._close()
            if not is_on or self._open:
                return own_step(*arguments, **keywords)
            step = Step(optimizer, has_run=innermost(optimizer) is optimizer)
            arguments, keywords = self._begin(step, arguments, keywords)
            try:
                result = own_step(*arguments, **keywords)
            finally:
                self._close()
            self._end(step)
            return result

        vars(wrapped).update(getattr(own_step, "__dict__", {}))  # a scheduler looks for its mark there
        try:
            with replaced(optimizer, "step", types.MethodType(wrapped, optimizer)):
                yield
        finally:
            is_on = False  # a scheduler that was built meanwhile has wrapped ours, which then stays

    def _begin(self, step: Step, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        step.note_gradients()
        adaptation = self._before(step)
        self._open = step

        def adapt() -> None:
            if adaptation:
                step.rates.enter_context(overridden(step.optimizer, adaptation(step.optimizer)))

        adapt()

        def at_own_rates(closure: Any) -> Any:
            """Lightning runs the whole training step in the closure, which may read or set the rates."""

            def call(*given: Any, **named: Any) -> Any:
                step.rates.close()
                loss = closure(*given, **named)
                adapt()
                return loss

            return call if adaptation and callable(closure) else closure

        if "closure" in keywords:
            return arguments, keywords | {"closure": at_own_rates(keywords["closure"])}
        if arguments and inspect.isroutine(arguments[0]):
            return (at_own_rates(arguments[0]), *arguments[1:]), keywords
        return arguments, keywords

    def _end(self, step: Step) -> None:
        self._close()
        step.note_gradients()
        self._after(step)

    def _close(self) -> None:
        step, self._open = self._open, None
        if step:
            step.rates.close()


def _frames_of_hooks() -> Iterator[types.FrameType]:
    """The calls of `step` that are under way, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            yield frame


@contextlib.contextmanager
def _hooks_in_torch() -> Iterator[None]:
    def before(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call | None:
        return next(filter(None, (watch.entering(optimizer, arguments, keywords) for watch in _HOOKS.listeners)), None)

    def after(optimizer: Any, *_: Any) -> None:
        for watch in _HOOKS.listeners:
            watch.leaving(optimizer)

    with (
        register_optimizer_step_pre_hook(torch.compiler.disable(before)),
        register_optimizer_step_post_hook(torch.compiler.disable(after)),
    ):
        yield


_HOOKS = ProcessHook[StepWatch](_hooks_in_torch)
