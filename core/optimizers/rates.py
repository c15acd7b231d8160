"""An optimizer's settings: overriding them for one step, and the torch schedulers that set its rates."""

import contextlib
import functools
import gc
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwire.core.errors import UsageError

Group = dict[str, Any]
Override = tuple[Group, str, Any]  # a key of one of `param_groups`, and its value for one step
Adaptation = Callable[[Any], Iterable[Override]]  # of an optimizer


def is_adaptive(optimizers: Sequence[Optimizer]) -> bool:
    """Whether a step is its rate times a size that the gradient's scale does not change, as in Adam and unlike SGD."""
    inner = map(innermost, optimizers)
    return not any(isinstance(each, torch.optim.SGD | torch.optim.ASGD) or searches_line(each) for each in inner)


def searches_line(optimizer: Any) -> bool:
    """Whether it needs the loss inside each step, as L-BFGS does, and so picks the step's length by itself."""
    kind: Any = type(optimizer)
    return _needs_closure(kind)


@functools.cache
def _needs_closure(kind: Any) -> bool:
    closure = inspect.signature(getattr(kind, "step", lambda: None)).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def is_optimizer(candidate: Any) -> bool:
    """Wrappers often do not derive from torch's class."""
    return callable(getattr(candidate, "step", None)) and hasattr(candidate, "param_groups")


def wrapped_by(optimizer: Any) -> list[Any]:
    """Itself, the optimizer that it wraps, and so on."""
    found = [optimizer]
    for each in found:
        held = (value for value in vars(each).values() if not isinstance(value, type) and is_optimizer(value))
        found += [value for value in held if all(value is not known for known in found)]
    return found


def innermost(optimizer: Any) -> Any:
    return wrapped_by(optimizer)[-1]


def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[Override]:
    for group in optimizer.param_groups if factor != 1 else ():
        if group.get("lr") is not None:
            yield group, "lr", group["lr"] * factor


@contextlib.contextmanager
def overridden(optimizer: Optimizer, overrides: Iterable[Override]) -> Iterator[None]:
    """For one step. The values are the user's again before their hooks run, since one may step a scheduler."""
    changed: list[tuple[Group, str, Any, Any]] = []

    def restore(*_: Any) -> None:
        while changed:
            group, key, own, ours = changed.pop()
            group[key] = own if group[key] is ours else group[key]

    for group, key, value in overrides:  # one by one, so that a later one builds on those before
        changed.append((group, key, group[key], value))
        group[key] = value
    with contextlib.ExitStack() as stack:
        stack.callback(restore)
        if changed and (hooks := getattr(optimizer, "_optimizer_step_post_hooks", None)):
            handle = stack.enter_context(optimizer.register_step_post_hook(restore))
            hooks.move_to_end(handle.id, last=False)
        yield


class Schedulers:
    """Those that optimizer() returns count the run's batches, so every worker has the same rate, whenever it joined."""

    def __init__(self, optimizers: Sequence[Optimizer], returned: Sequence[LRScheduler]) -> None:
        self.returned, self._position = returned, 0
        scheduled = [each for each in optimizers if any("initial_lr" in group for group in each.param_groups)]
        others = [each for each in scheduled if not self.drives(each)]
        # Their own hooks step these. They are found only so that a checkpoint can hold them.
        found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler)) if others else ()
        self.hidden = sorted((s for s in found if getattr(s, "optimizer", None) in others), key=_identity)
        for optimizer in others:
            is_set = any(group["lr"] != group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
            if is_set and not any(each.optimizer is optimizer for each in self.hidden):
                raise UsageError(
                    "the job's optimizer() builds a scheduler that nothing steps, so the rate would stay at "
                    f"{float(optimizer.param_groups[0]['lr']):g}: end it with `return optimizer, scheduler`"
                )

    def drives(self, optimizer: Optimizer) -> bool:
        return any(each.optimizer.param_groups is optimizer.param_groups for each in self.returned)

    def advance_to(self, batches: int) -> None:
        if not self.returned or batches <= self._position:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like")  # a joiner's optimizer has not stepped yet
            for scheduler in self.returned:
                last = min(batches, getattr(scheduler, "total_steps", batches + 1) - 1)  # OneCycleLR ends there
                for _ in range(getattr(scheduler, "last_epoch", self._position), last):
                    scheduler.step()
        self._position = batches


def _identity(scheduler: LRScheduler) -> str:
    numbers = {key: value for key, value in vars(scheduler).items() if isinstance(value, int | float)}
    return f"{type(scheduler).__name__}{numbers}"
