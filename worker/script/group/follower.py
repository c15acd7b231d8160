"""The loop of every rank but the first. It pauses wherever the leader's does, and takes over what came of that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.core.errors import GradwireError
from gradwire.core.optimizers.rates import Adaptation
from gradwire.protocol.messages import Offer
from gradwire.worker.script.data.randomness import OwnShuffles, reseed_copy
from gradwire.worker.script.data.reader import Share
from gradwire.worker.script.figures import validation_report
from gradwire.worker.script.group.calls import Call
from gradwire.worker.script.group.ranks import Ranks
from gradwire.worker.script.group.reading import Load, RankReader
from gradwire.worker.script.group.standing import Assume, BeginStep, EndPass, Standing
from gradwire.worker.script.group.weights import Replicated
from gradwire.worker.script.loop import RunEnded
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.schedule import Schedule
from gradwire.worker.script.watching.length import EpochWatch
from gradwire.worker.script.watching.stepping import Step, StepWatch


class Follower:
    offer: Offer

    def __init__(
        self, model: nn.Module, optimizers: Optimizers, schedulers: Sequence[Any], ranks: Ranks, weights: Replicated
    ) -> None:
        self._model, self._optimizers, self._ranks, self._weights = model, optimizers, ranks, weights
        self.schedule, self.reader = Schedule(schedulers), RankReader(ranks)
        self.reader.has_share = lambda: self._pause().has_share
        self.index, self.has_ended, self._is_listening = 0, False, False
        self._steps, self._scaler, self._shuffles = 0, Scaler(), OwnShuffles()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        steps = StepWatch(self._model, self._before_step, self._after_step).watching(self._optimizers.given)
        try:
            self._pause()
            epochs = EpochWatch(self._on_loader).watching()
            with steps, epochs, self.schedule.following(), self._shuffles, contextlib.suppress(RunEnded):
                yield
            self.finish()
        finally:
            if (calls := self._weights.calls) and not self.has_ended and calls.all_leave(not self._is_listening):
                with contextlib.suppress(Exception):  # the loop's own error is the one to see
                    self._listen()

    def finish(self, is_early: bool = False, will_validate: bool = False) -> None:
        self._pause(is_last=True)

    def report(self, figures: Mapping[str, float | Tensor]) -> None:
        """The run hears the leader's."""

    def report_validation(self, loss: Any, metrics: Mapping[str, Any]) -> None:
        validation_report(loss, metrics)

    def meet(self) -> None:
        self._pause() if self._weights.calls else None

    def shares(self) -> Generator[Share]:
        try:
            while (standing := self._pause()).has_share:
                yield Share(self.reader.batches, 0, standing.share_position, standing.is_last_share)
        except GeneratorExit:  # the leader has no pause for that
            self.schedule.end_pass(None)
            raise
        finally:
            self.reader.rest()

    def end_batch(self, samples: int, figures: Callable[[], Mapping[str, float | Tensor]]) -> None:
        self._pause()

    def reseed(self) -> None:
        reseed_copy(self.index, next(self._model.parameters()).device)

    def _on_loader(self, loader: Any) -> None:
        if self.index and not self.reader.source:
            self._shuffles.reseed(loader, self.index)

    def _before_step(self, step: Step) -> Adaptation | None:
        self._optimizers.add(step.optimizer)
        standing = self._pause(step)
        scale, factor = standing.scale, standing.rate_factor
        return self._scaler.adaptation(scale, factor) if scale or factor < 1 else None

    def _after_step(self, step: Step) -> None:
        self._pause(step)

    def _pause(self, step: Step | None = None, is_last: bool = False) -> Standing:
        with self._optimizers.evaluating(step.optimizer if step else None):
            self._weights.collect(is_last)
            standing = self._listen()
            if standing.error:
                raise GradwireError(f"rank 0 has left the run: {standing.error}")
            self._weights.spread(standing.written)
            if standing.has_ended and standing.written:
                self._optimizers.settle_on(self._model.parameters())
        self._take_over(standing)
        if standing.leaves:
            raise RunEnded
        return standing

    def _listen(self) -> Standing:
        self._is_listening = True
        while not isinstance(heard := self._ranks.from_leader(None, Load | Call | Standing), Standing):
            if isinstance(heard, Load):
                self.reader.load(heard)
            elif self._weights.calls:
                self._weights.calls.follow(heard)
        self._is_listening = False
        return heard

    def _take_over(self, standing: Standing) -> None:
        if standing.offer:
            self.offer = standing.offer
        self.index, self.has_ended = standing.index, standing.has_ended
        self.reader.epoch, self.reader.position = standing.epoch, standing.position
        for call in standing.scheduled:
            match call:
                case Assume():
                    self.schedule.assume(call.gaps)
                case BeginStep():
                    self.schedule.begin_step(call.number, call.position, call.after)
                case EndPass():
                    self.schedule.end_pass(call.position)
        if (self._steps, standing.steps) == (0, 1):
            self.reseed()
        self._steps = standing.steps
