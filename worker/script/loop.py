"""The user's loop as a worker: its steps, its reports and its share of a dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.algorithms.scaling.optimizers import Scaler, unknown_among
from gradwire.core import clock
from gradwire.core.optimizers.building import check_holdings
from gradwire.core.optimizers.rates import Adaptation
from gradwire.core.plan import Scale
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol.messages import LARGEST, MARKED_STEPS, Finished, Lease, Offer, Validated
from gradwire.worker.client import Client
from gradwire.worker.offers import OwnModel
from gradwire.worker.script.data.randomness import OwnShuffles, reseed_copy
from gradwire.worker.script.data.reader import Reader, Share
from gradwire.worker.script.figures import StepFigures, validation_report
from gradwire.worker.script.joining import ScriptHooks
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.progress import Progress, WarmUp
from gradwire.worker.script.schedule import Schedule
from gradwire.worker.script.script_model import ScriptModel
from gradwire.worker.script.sharing import Sharing
from gradwire.worker.script.watching.length import EpochWatch
from gradwire.worker.script.watching.loop_length import loop_length
from gradwire.worker.script.watching.stepping import Step, StepWatch
from gradwire.worker.session import Session, Trained

log = logging.getLogger(__name__)

_MARKED_VALUES = 256  # of each tensor


class RunEnded(BaseException):
    """Takes the loop out of its block when the server has ended the run. No `except Exception` stops it."""


@dataclasses.dataclass(frozen=True)
class LoopShape:
    index: int | None
    batch_size: int
    length: int  # in steps; 0 if it is not known
    is_driven: bool  # by a framework, which calls `end_batch`, and stops by itself when the run has ended


class Loop:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        schedulers: Sequence[Any],
        settings: Settings,
        shape: LoopShape,
        stand_in: ScriptModel | None = None,
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._batch_size, self._length, self._is_driven = shape.batch_size, shape.length, shape.is_driven
        self._hooks = hooks = ScriptHooks(
            stand_in or ScriptModel(OwnModel(model), optimizers), optimizers, settings.server
        )
        self.client = Client(hooks, settings, hooks.device, shape.index)
        self._sharing = Sharing(self.client, hooks, self._optimizers)
        self.reader, self.schedule = Reader(self.client, self._wait_for), Schedule(schedulers)
        trained = [each for each in model.parameters() if each.requires_grad]  # a stand-in's have no gradients
        self._figures = StepFigures(lambda: trained if stand_in or not hooks.mirror else hooks.mirror.parameters)
        self._progress = Progress(shape.length)
        self._stepped: set[int] = set()  # the optimizers of the present step; one that comes again begins the next
        self._steps = self._shares = self._place = 0
        self._epochs, self._scaler, self._shuffles = EpochWatch(self._on_loader), Scaler(), OwnShuffles()
        self._warm_up, self._told_gaps = WarmUp(), list[int]()
        self._is_in_pass = False  # of shared data
        self._has_taken = False  # a share, in the present pass
        self._validated_at: int | None = None  # in its own steps
        self._stepped_in: Session | None = None  # in a driven loop, since the last `end_batch`
        self._in_hand: Share | None = None
        self._unstepped_samples, self._mark = 0, 0.0
        self._since = clock.now()

    @property
    def offer(self) -> Offer:
        assert self._hooks.offer
        return self._hooks.offer

    @property
    def index(self) -> int:
        return self.client.index or 0

    @property
    def has_ended(self) -> bool:
        return self.client.has_ended

    @property
    def total(self) -> int:
        """The loop's steps; 0 while they are not known."""
        return self._progress.total

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """From the run's start. However the block is left, the steps that it took go to the server."""
        steps = StepWatch(self._model, self._before_step, self._after_step).watching(self._optimizers.given)
        with self.client.connected(), self._hooks.sleep.watching():
            try:
                self._enter_run()
                self._since = clock.now()
                with (
                    steps,
                    self._epochs.watching(),
                    self._figures.seen.watching(),
                    self.schedule.following(),
                    self._shuffles,
                    contextlib.suppress(RunEnded),
                ):
                    yield
                # A loop that ends on a validation has judged that for the model which they all share.
                is_shared = self.reader.is_used and not self.reader.own and not self._is_driven
                self.finish(is_early=is_shared and self._validated_at == self._steps)
            finally:
                with contextlib.suppress(Exception):  # the loop's own error is the one to see
                    self._leave()

    def finish(self, is_early: bool = False, will_validate: bool = False) -> None:
        """Wait for the other loops. The model then holds the run's final weights."""
        self._sharing.finish(self._steps, Finished(is_early, will_validate))

    def report(self, figures: Mapping[str, float | Tensor]) -> None:
        if held_out := self._figures.add(figures):
            self.report_validation(held_out.pop("loss"), held_out)

    def report_validation(self, loss: Any, metrics: Mapping[str, Any]) -> None:
        self._validated_at = self._steps
        if (report := validation_report(loss, metrics)) and self._hooks.replica:
            self._send_validation(report)

    def meet(self) -> None:
        """Every rank of a group is at this place, so it can do what has waited for the others."""

    def shares(self) -> Generator[Share]:
        """This loop's steps of one epoch, of the data that its reader uses."""
        self._has_taken, reader = False, self.reader
        with contextlib.closing(reader.shares()) as shares:
            try:
                for share in shares:
                    self._begin(share)
                    if share.batches:
                        yield share
                    self._is_in_pass = False
                    self._count_batch_in_hand()  # if no step has, as under gradient accumulation
            finally:
                self._is_in_pass = self._has_taken = False
                self.schedule.end_pass(None)
        if not reader.own:
            self.schedule.end_pass(reader.position)
        with self._between_steps():
            self._sharing.share_edits(self._steps) if self._steps else None
            self._sharing.end_pass(self._steps)

    def end_batch(self, samples: int, figures: Callable[[], Mapping[str, float | Tensor]]) -> None:
        """However many optimizers stepped in it, it is one step, and the weights take in updates only now."""
        self._unstepped_samples += samples
        (session, self._stepped_in), replica = (self._stepped_in, None), self._hooks.replica
        if session and replica and not self.client.has_ended:
            self.report(figures())
            samples = self._take_samples()
            replica.stepped(samples, [])
            self._count_step(session, samples)
            with self._between_steps():
                self._sharing.share_edits(self._steps)
                self._keep_up_after_step(None)

    def reseed(self) -> None:
        reseed_copy(self.index, next(self._model.parameters()).device)

    def _enter_run(self) -> None:
        with self._optimizers.evaluating():
            self.client.wait_until(lambda session: session.may_step)  # no further, so that loops start alike
            self._sharing.land()
        if session := self.client.session:
            self._progress.joined_at, self._warm_up.is_late = session.welcome.progress, session.welcome.has_trained
            self._told_gaps = session.welcome.gaps

    def _leave(self) -> None:
        self.client.leave()

    def _send_validation(self, report: Validated) -> None:
        def weights() -> list[Chunk]:
            assert self._hooks.replica
            layout = self._hooks.replica.layout
            return layout.upload_of([*layout.trained, *layout.buffers])

        with self._between_steps():
            self._sharing.share_edits(self._steps)
            self.client.report_validation(report, weights)
            self._sharing.hold()

    def _on_loader(self, loader: Any) -> None:
        if self.client.index and not self.reader.is_used:
            self._shuffles.reseed(loader, self.client.index)

    def _wait_for(self, is_enough: Callable[[Session], bool]) -> Session | None:
        with self._between_steps():
            is_unseen = self._has_taken and not self._steps
            self._sharing.note_unseen() if is_unseen else self._sharing.share_edits(self._steps)
            session = self.client.keep_up(lambda session: session.may_step and is_enough(session))
            self._sharing.hold() if self._has_taken else self._sharing.land()  # a loop may fetch a batch in mid-step
        return session

    def _begin(self, share: Share) -> None:
        own = self.reader.own
        self._in_hand, self._is_in_pass, self._has_taken = share if share.leases else None, not own, True
        self._unstepped_samples += 0 if self._is_driven else share.samples
        self._shares, self._progress.skipped = self._shares + 1, own.start if own else 0
        self._follow_schedule(self._shares, share.position, turns=1)

    def _follow_schedule(self, number: int, position: int, turns: int) -> None:
        """Before a step. `turns` of the script's innermost loop make one."""
        progress = self._progress
        if number == 1:
            found = progress.total or loop_length(inspect.currentframe(), turns, False, self.reader.steps).steps
            progress.total = round(found or 0)
            self.schedule.assume([gap if self._is_in_pass or gap == 1 else 0 for gap in self._told_gaps])
        progress.total = progress.total or self.schedule.length
        before, self._place = (
            (position, position + 1) if self._is_in_pass else map(progress.place_of, (position, position + 1))
        )
        self.schedule.begin_step(number, before, self._place if self._is_in_pass or progress.is_late else None)

    def _before_step(self, step: Step) -> Adaptation | None:
        is_first = (
            self._stepped_in is None if self._is_driven else not self._stepped or id(step.optimizer) in self._stepped
        )
        if is_first and not self.reader.is_used:
            self._follow_schedule(self._steps + 1, self._steps, self._figures.seen.backward_passes)
        self._figures.seen.before_step()
        if self._optimizers.add(step.optimizer):
            check_holdings([step.optimizer], self._model, may_be_frozen=True)
            if name := unknown_among([step.optimizer]):
                log.warning("gradwire does not know how to scale %s to several workers, and leaves it alone", name)
            self._stepped.add(id(step.optimizer))  # so that its first step counts
        with self._between_steps(step):
            if self._sharing.share_edits(self._steps):
                self._sharing.land(step.moved)
        self._leave_if_ended()
        orders = self.client.session.orders if self.client.session else None
        is_scaled = orders and orders.scale and not self._is_being_marked(self._steps + 1)
        factor = self._warm_up.factor(step.optimizer, self._steps)
        return self._adaptation(orders.scale if orders and is_scaled else None, factor)

    def _adaptation(self, scale: Scale | None, factor: float) -> Adaptation | None:
        return self._scaler.adaptation(scale, factor) if scale or factor < 1 else None

    def _after_step(self, step: Step) -> None:
        self._figures.seen.after_step(step.optimizer if step.has_run else None)
        client, session, replica, mirror = self.client, self.client.session, self._hooks.replica, self._hooks.mirror
        if client.has_ended or not (session and session.orders and replica and mirror):
            return
        with self._optimizers.evaluating(step.optimizer):
            if not step.has_run and not mirror.changed():
                return
            is_new_step = self._stepped_in is None if self._is_driven else self._begins_step(step.optimizer)
            gradients = mirror.gradients(step.moved)
            if is_new_step:
                self._mark = _mark_of(gradients) if self._steps + 1 in MARKED_STEPS and not self._is_in_pass else 0.0
            replica.before_step(gradients, session.orders.plan.drift_decay * is_new_step)
            samples = self._take_samples() if is_new_step and not self._is_driven else 0
            replica.stepped(samples, gradients)
            if self._is_driven:
                self._stepped_in = session
                self._sharing.hold()
                return
            if is_new_step:
                self._count_step(session, samples)
            with self._off_the_clock():
                self._keep_up_after_step(step)
        self._leave_if_ended()

    def _begins_step(self, optimizer: Any) -> bool:
        is_new = not self._stepped or id(optimizer) in self._stepped
        self._stepped = {id(optimizer)} if is_new else self._stepped | {id(optimizer)}
        return is_new

    def _keep_up_after_step(self, step: Step | None) -> None:
        self.client.keep_up(lambda session: session.may_step and (self._is_in_pass or session.is_level))
        if self._is_being_marked(self._steps + 1) and not self.client.has_ended:
            self._sharing.hold()
        else:
            self._sharing.land(step.moved if step else None)

    def _is_being_marked(self, step: int) -> bool:
        """Up to there a loop trains as if alone, so that loops on the same data take the very same steps."""
        return step < MARKED_STEPS.stop and not self._is_in_pass

    def _leave_if_ended(self) -> None:
        if self.client.has_ended and not self._is_driven:
            raise RunEnded

    def _take_samples(self) -> int:
        samples, self._unstepped_samples = self._unstepped_samples or self._batch_size, 0
        return samples

    def _count_step(self, session: Session, samples: int) -> None:
        self._steps += 1
        if self._in_hand:
            self._count_batch_in_hand()
        elif not self._is_in_pass:
            found = 0 if self.client.own_steps.count else self.reader.steps or self._epochs.batches
            self._length = self._length or found or self.schedule.length
            self._count([(session, None, samples)])
        if self._steps == 1:  # not earlier: set-up must come out the same
            self.reseed()

    def _count_batch_in_hand(self) -> None:
        share, self._in_hand = self._in_hand, None
        if share:
            self._count(share.leases)

    def _count(self, batches: Sequence[tuple[Session, Lease | None, int]]) -> None:
        """Those of one step; a group has several."""
        now, session = clock.now(), self.client.session
        if session and (current := [(lease, samples) for held_in, lease, samples in batches if held_in is session]):
            metrics, seconds = self._figures.take(), max(0.0, now - self._since) / len(current)
            loss, progress = metrics.pop("loss", math.nan), self._progress.share_at(self._place)
            self.reader.remind(session)
            for lease, samples in current:
                scored = (loss, float(samples)) if abs(loss) < LARGEST else (0.0, 0.0)
                trained = Trained(
                    lease,
                    samples,
                    seconds,
                    *scored,
                    metrics,
                    is_filled=True,
                    progress=progress,
                    gaps=self.schedule.gaps,
                )
                if lease is None:
                    position = self.reader.own_position
                    trained = dataclasses.replace(trained, mark=self._mark, length=self._length, own_position=position)
                session.count_step(lease)
                session.note_trained(trained)
            session.watch_frozen()
        self._since = now

    @contextlib.contextmanager
    def _between_steps(self, step: Step | None = None) -> Iterator[None]:
        with self._optimizers.evaluating(step.optimizer if step else None), self._off_the_clock():
            yield

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """No part of the loop's own pace."""
        began = clock.now()
        yield
        self._since += clock.now() - began


def _mark_of(gradients: Sequence[Tensor | None]) -> float:
    """A projection, since clipping gives any two gradients the same norm."""
    starts = [each.flatten()[:_MARKED_VALUES].float() for each in gradients if each is not None and not each.is_sparse]
    if not starts:
        return 0.0
    values = torch.cat([each.to(starts[0].device) for each in starts])
    return float((values @ torch.arange(len(values), device=values.device).sin()).nan_to_num(0.0, 0.0, 0.0))
