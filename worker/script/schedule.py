"""Keeping schedulers that are sized for one machine at the whole run's position."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.protocol.messages import MAX_SCHEDULERS


class Schedule:
    """The script steps its schedulers as it does alone. How often it does shows what each of them counts."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self.schedulers = schedulers
        self._followers = [_Follower(each) for each in schedulers]

    @property
    def gaps(self) -> list[int]:
        """For each, the loop's steps from one of its steps to the next; 0 if that is not known."""
        return [each.gap for each in self._followers][:MAX_SCHEDULERS]

    @property
    def length(self) -> int:
        """The loop's steps in all, if a scheduler tells them."""
        return max((each.length * each.gap // each.stride for each in self._followers), default=0)

    def assume(self, gaps: Sequence[int]) -> None:
        """What a framework or another copy knows."""
        for follower, gap in zip(self._followers, gaps, strict=False):
            follower.assumed_gap = follower.assumed_gap or gap

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for follower in self._followers:
                stack.enter_context(follower.intercepting())
            yield

    def begin_step(self, number: int, position: int, after: int | None) -> None:
        """The loop's own `number` of steps, and the run's before and after this one. With no `after`, it only looks."""
        for follower in self._followers:
            follower.begin_step(number, position, after)

    def end_pass(self, position: int | None) -> None:
        """A step that the script makes now is that of an epoch, and every copy makes it."""
        for follower in self._followers:
            follower.end_pass(position)


def checked_schedulers(given: Any) -> list[Any]:
    """Without Accelerate's wrappers, which pass on only the steps that count."""
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for each in listed:
        if not callable(getattr(each, "step", None)) or hasattr(each, "param_groups"):
            raise UsageError(f"scheduler= takes a scheduler or a list of them, not a {type(each).__name__}")
    return [each.scheduler if hasattr(each, "step_with_optimizer") else each for each in listed]


class _Follower:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._own_step = scheduler, scheduler.step
        self.assumed_gap = 0
        self._seen_gaps = Counter[int]()
        self._number = self._steps = self._began_at = 0
        self._calls, self.stride = 0, 1  # in this step, and in any; Accelerate makes one for each rank
        self._called_at: int | None = None
        self._after: int | None = None
        self._is_in_step = False
        self._first: tuple[int, int] | None = None  # its count and the run's position, when the loop began
        parameters = inspect.signature(scheduler.step).parameters.values()
        self._needs_figure = any(
            each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters
        )

    @property
    def gap(self) -> int:
        """The most common one: a skipped step or the end of an epoch makes others."""
        (seen, times), *_ = self._seen_gaps.most_common(1) or [(0, 0)]
        return 0 if self._needs_figure else seen if times > 2 else self.assumed_gap or seen

    @property
    def length(self) -> int:
        return int(getattr(self._scheduler, "total_steps", 0) or getattr(self._scheduler, "T_max", 0))

    @property
    def _count(self) -> int:
        count = getattr(self._scheduler, "last_epoch", None)  # which a loaded state sets too
        return count if isinstance(count, int) else self._steps

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """By its class, since its state dict is whatever the object itself holds."""

        def step(_: Any, *arguments: Any, **keywords: Any) -> Any:
            return self._own_step(*arguments, **keywords) if arguments or keywords else self._on_call()

        kind = type(self._scheduler)
        self._scheduler.__class__ = type(kind.__name__, (kind,), {"step": step, "__module__": kind.__module__})
        try:
            yield
        finally:
            self._scheduler.__class__ = kind

    def begin_step(self, number: int, position: int, after: int | None) -> None:
        self._began_at = self._began_at if self._is_in_step else number
        self._number, self._after, self._is_in_step, self._calls = number, after, True, 0
        self._first = self._first or (self._count, position)
        if after is not None:
            self._advance(position, is_for_a_step=True)

    def end_pass(self, position: int | None) -> None:
        if self._called_at in (self._began_at, self._number):  # such a call may be the one of its epoch
            self._called_at = None
        self._is_in_step = False
        if position is not None:
            self._first = self._first or (self._count, position)
            self._advance(position)

    def _on_call(self) -> None:
        if self._is_in_step:
            if self._called_at is not None and self._number > self._called_at:
                self._seen_gaps[self._number - self._called_at] += 1
            self._called_at, self._calls = self._number, self._calls + 1
            self.stride = max(self.stride, self._calls)
        if self._is_in_step and self._after is not None and self.gap:
            self._advance(self._after)
        else:
            self._step()

    def _advance(self, position: int, is_for_a_step: bool = False) -> None:
        if not (gap := self.gap) or self._first is None:
            return
        head_start = max(
            0, self._first[0] - self._first[1] * self.stride // gap
        )  # of a state that the script has restored
        target = head_start + position * self.stride // gap
        if end := getattr(self._scheduler, "total_steps", None):  # OneCycleLR has no rate from there on
            target = min(target, end - is_for_a_step)
        if (missing := target - self._count) > 0:
            with warnings.catch_warnings() if not self._steps else contextlib.nullcontext():
                if not self._steps:  # a joiner's optimizer has not stepped yet
                    warnings.filterwarnings("ignore", "Detected call of|Seems like")
                for _ in range(missing):
                    self._step()

    def _step(self) -> None:
        self._steps += 1
        self._own_step()
