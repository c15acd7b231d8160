"""Rank 0's loop. It is that of a script with one process, and tells the other ranks what came of each pause."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradwire.core.job.user_code import describe_exception
from gradwire.core.model.fingerprints import Fingerprint, fingerprint_of, is_same
from gradwire.core.optimizers.rates import Adaptation
from gradwire.core.plan import Scale
from gradwire.core.settings.declared import Settings
from gradwire.protocol.messages import Validated
from gradwire.worker.script.data.reader import Share
from gradwire.worker.script.group.ranks import Ranks
from gradwire.worker.script.group.reading import LeadingReader
from gradwire.worker.script.group.standing import Assume, BeginStep, EndPass, Standing
from gradwire.worker.script.group.weights import Replicated
from gradwire.worker.script.loop import Loop, LoopShape, RunEnded
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.schedule import Schedule
from gradwire.worker.script.watching.stepping import Step

log = logging.getLogger(__name__)


class _ToldSchedule(Schedule):
    """Inside a pause, it notes its calls for the other ranks' schedules."""

    calls: list[Assume | BeginStep | EndPass] | None = None

    def assume(self, gaps: Sequence[int]) -> None:
        self._note(Assume(list(gaps)))
        super().assume(gaps)

    def begin_step(self, number: int, position: int, after: int | None) -> None:
        self._note(BeginStep(number, position, after))
        super().begin_step(number, position, after)

    def end_pass(self, position: int | None) -> None:
        self._note(EndPass(position))
        super().end_pass(position)

    def _note(self, call: Assume | BeginStep | EndPass) -> None:
        if self.calls is not None:
            self.calls.append(call)


class Leader(Loop):
    """Reports are its own, so a script may make those on one rank alone. All else is a pause of every rank."""

    schedule: _ToldSchedule
    reader: LeadingReader  # type: ignore[assignment]

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        schedulers: Sequence[Any],
        settings: Settings,
        shape: LoopShape,
        ranks: Ranks,
        weights: Replicated,
    ) -> None:
        super().__init__(model, optimizers, schedulers, settings, shape, weights.script_model)
        self._ranks, self._weights, self._batch_size = ranks, weights, shape.batch_size * ranks.count
        self.schedule, self.reader = _ToldSchedule(schedulers), LeadingReader(ranks, self.client, self._wait_for)
        self.reader.has_share = self._has_share
        self._standing: Standing | None = None  # inside a pause
        self._has_told_of_end = False
        self._validations: list[tuple[Validated, list[Fingerprint]]] = []  # that wait for the next pause

    @property
    def has_ended(self) -> bool:
        """As the other ranks know it."""
        return self._has_told_of_end

    def finish(self, is_early: bool = False, will_validate: bool = False) -> None:
        with self._pause(is_last=True):
            super().finish(is_early, will_validate)

    def meet(self) -> None:
        if self._weights.calls:
            with self._pause():
                pass

    def shares(self) -> Generator[Share]:
        with contextlib.closing(super().shares()) as shares:
            while True:
                with self._pause() as standing:
                    if share := next(shares, None):
                        standing.has_share, standing.is_last_share = True, share.is_last
                        standing.share_position = share.position
                if share is None:
                    return
                yield share

    def end_batch(self, samples: int, figures: Callable[[], Mapping[str, float | Tensor]]) -> None:
        with self._pause():
            super().end_batch(samples * self._ranks.count, figures)

    def _send_validation(self, report: Validated) -> None:
        """The best weights are with all ranks, and a script may report on the first alone."""
        if self._weights.calls and self._standing is None:
            self._validations.append((report, self._own_fingerprints()))
        else:
            super()._send_validation(report)

    def _send_waiting_validations(self) -> None:
        waiting, self._validations = self._validations, []
        for report, then in waiting:
            if all(is_same(*pair, size=1) for pair in zip(then, self._own_fingerprints(), strict=True)):
                super()._send_validation(report)
            else:
                log.warning("the run does not hear of a validation, since the sharded weights changed right after it")

    def _own_fingerprints(self) -> list[Fingerprint]:
        assert self._hooks.mirror
        with self._between_steps():
            self._hooks.mirror.find_parameters()
            return [fingerprint_of(each.data) for each in self._hooks.mirror.parameters]

    def _leave(self) -> None:
        """Shards can be pushed only if all ranks leave the block together."""
        if not (calls := self._weights.calls) or self.has_ended:
            super()._leave()
        elif calls.all_leave(not calls.is_cut_off):
            try:
                super()._leave()
            finally:
                self._tell_of(Standing())
        else:
            self.client.leave(with_push=False)

    def _has_share(self) -> bool:
        with self._pause() as standing:
            standing.has_share = self.reader.awaits_share()
        return standing.has_share

    def _enter_run(self) -> None:
        with self._pause() as standing:
            super()._enter_run()
            standing.offer = self._hooks.offer

    def _before_step(self, step: Step) -> Adaptation | None:
        with self._pause(step):
            return super()._before_step(step)

    def _adaptation(self, scale: Scale | None, factor: float) -> Adaptation | None:
        assert self._standing
        self._standing.scale, self._standing.rate_factor = scale, factor
        return super()._adaptation(scale, factor)

    def _after_step(self, step: Step) -> None:
        with self._pause(step):
            super()._after_step(step)

    @contextlib.contextmanager
    def _pause(self, step: Step | None = None, is_last: bool = False) -> Iterator[Standing]:
        standing = self._standing = Standing()
        with self._optimizers.evaluating(step.optimizer if step else None):
            self._weights.collect(is_last)
            self.schedule.calls = standing.scheduled
            try:
                self._send_waiting_validations()
                yield standing
            except RunEnded:
                standing.leaves = True
            except BaseException as error:
                self._tell_of(Standing(error=describe_exception(error)))
                raise
            finally:
                self._standing = self.schedule.calls = None
            self._tell(standing)
        if standing.leaves:
            raise RunEnded

    def _tell_of(self, end: Standing) -> None:
        if not (self._weights.calls and self._weights.calls.is_cut_off):
            with contextlib.suppress(RuntimeError):  # the error may be that another rank has gone
                self._ranks.from_leader(end, Standing)

    def _tell(self, standing: Standing) -> None:
        standing.index, standing.steps = self.index, self._steps
        standing.has_ended = self._has_told_of_end = self.client.has_ended
        standing.epoch, standing.position = self.reader.epoch, self.reader.position
        standing.written = self._hooks.replica.layout.take_written() if self._hooks.replica else []
        self._ranks.from_leader(standing, Standing)
        self._weights.spread(standing.written)
        if standing.has_ended and standing.written:
            self._optimizers.settle_on(self._model.parameters())
