"""The user's loop as a worker: its steps, its reports and its share of a dataset."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.algorithms.scaling.optimizers import Scaler, unknown_among
from gradwire.core import clock
from gradwire.core.job.seeding import derive_seed, seed_everything
from gradwire.core.optimizers.building import check_holdings
from gradwire.core.optimizers.rates import Adaptation
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors import transfer
from gradwire.protocol.messages import EVERY_EPOCH, LARGEST, MARKED_STEPS, Lease, WantBatches
from gradwire.worker.client import Client
from gradwire.worker.script.joining import ScriptHooks
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.sharing import Sharing
from gradwire.worker.script.watching.length import EpochWatch
from gradwire.worker.script.watching.losses import SeenLosses
from gradwire.worker.script.watching.stepping import Step, StepWatch
from gradwire.worker.session import Session, Trained

log = logging.getLogger(__name__)

_MARKED_VALUES = 256  # of each tensor


class RunEnded(BaseException):
    """Takes the loop out of its block when the server has ended the run. No `except Exception` stops it."""


class Loop:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        settings: Settings,
        index: int | None,
        batch_size: int,
        length: int,
        is_driven: bool,
    ) -> None:
        """A framework's loop `is_driven`: it calls `end_batch`, and stops by itself when the run has ended.

        `length` is in steps, or in anything that all copies take as many times; 0 if it is not known.
        """
        self._model, self._optimizers = model, Optimizers(optimizers)
        self._batch_size, self._length, self._is_driven = batch_size, length, is_driven
        self._hooks = hooks = ScriptHooks(model, self._optimizers, settings.server)
        self.client = Client(hooks, settings, hooks.device, index)
        self._sharing = Sharing(self.client, hooks, self._optimizers)
        self._stepped: set[int] = set()  # the optimizers of the present step; one that comes again begins the next
        self._steps = self._passes = 0
        self._epochs, self._scaler = EpochWatch(), Scaler()
        self._is_in_pass = False
        self._stepped_in: Session | None = None  # in a driven loop, since the last `end_batch`
        self._in_hand: tuple[Session, Lease] | None = None
        self._unstepped_samples, self._mark = 0, 0.0
        self._since = clock.now()
        self._reported: dict[str, float | Tensor] = {}
        self._read_earlier: Callable[[], dict[str, float]] = dict
        self._seen = SeenLosses(lambda: hooks.mirror.parameters if hooks.mirror else ())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """From the run's start. However the block is left, the steps that it took go to the server."""
        steps = StepWatch(self._model, self._before_step, self._after_step).watching(self._optimizers.given)
        with self.client.connected(), self._hooks.sleep.watching():
            try:
                with self._optimizers.evaluating():
                    # No further, so that loops which start together start alike.
                    self.client.wait_until(lambda session: session.may_step)
                    self._sharing.land()
                self._since = clock.now()
                with steps, self._epochs.watching(), self._seen.watching(), contextlib.suppress(RunEnded):
                    yield
                self._sharing.finish(self._steps)
            finally:
                with contextlib.suppress(Exception):  # the loop's own error is the one to see
                    self.client.leave()

    def report(self, figures: Mapping[str, float | Tensor]) -> None:
        if "loss" in figures:
            self._seen.stop()
        self._reported |= {name: v.detach() if isinstance(v, Tensor) else float(v) for name, v in figures.items()}

    def indices(self, length: int, batch_size: int, drop_last: bool) -> Iterator[list[int]]:
        """This loop's batches of one epoch. It ends when all are in the model, since a lost loop's come back."""
        assert self._hooks.offer
        epochs, taken = EVERY_EPOCH if self._hooks.offer.sets_length else self._passes + 1, 0

        def is_answered(session: Session) -> bool:
            session.want(WantBatches(length, batch_size, drop_last, epochs))
            return session.has_lease or bool(session.orders and session.orders.epochs_done >= epochs)

        while True:
            with self._between_steps():
                self._sharing.note_unseen() if taken and not self._steps else self._sharing.share_edits(self._steps)
                session = self.client.keep_up(lambda session: session.may_step and is_answered(session))
                if not (session and session.has_lease):
                    self._sharing.end_pass(self._steps)
                    break
                self._sharing.hold() if taken else self._sharing.land()  # a loop may fetch a batch in mid-step
            lease, taken = session.take_lease()[0], taken + 1
            self._in_hand, self._is_in_pass = (session, lease), True
            self._unstepped_samples += lease.samples
            try:
                yield lease.indices
            finally:
                self._is_in_pass = False
            self._count_batch_in_hand()  # if no step has, as under gradient accumulation
        self._passes += 1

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
        """Copies of a seeded script would all draw the same batches."""
        if self.client.index:
            device = self._hooks.replica.weights.device if self._hooks.replica else None
            seed_everything(derive_seed(torch.initial_seed(), "loop", self.client.index), device)

    def _before_step(self, step: Step) -> Adaptation | None:
        self._seen.before_step()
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
        return self._scaler.adaptation(orders.scale) if orders and is_scaled else None

    def _after_step(self, step: Step) -> None:
        self._seen.after_step(step.optimizer if step.has_run else None)
        client, session, replica, mirror = self.client, self.client.session, self._hooks.replica, self._hooks.mirror
        if client.has_ended or not (session and session.orders and replica and mirror):
            return
        with self._optimizers.evaluating(step.optimizer):
            if not step.has_run and not mirror.changed():
                return
            is_new_step = self._stepped_in is None if self._is_driven else self._begins_step(step.optimizer)
            gradients = [each.grad if id(each) in step.moved else None for each in mirror.parameters]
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
            self._length = self._length or (0 if self.client.own_steps.count else self._epochs.batches)
            self._count(session, None, samples)
        if self._steps == 1:  # not earlier: set-up must come out the same
            self.reseed()

    def _count_batch_in_hand(self) -> None:
        if self._in_hand:
            (session, lease), self._in_hand = self._in_hand, None
            self._count(session, lease, lease.samples)

    def _count(self, session: Session, lease: Lease | None, samples: int) -> None:
        now = clock.now()
        if session is self.client.session:
            metrics, seconds = self._take_figures(), max(0.0, now - self._since)
            loss = metrics.pop("loss", math.nan)
            scored = (loss, float(samples)) if abs(loss) < LARGEST else (0.0, 0.0)
            own = (0.0, 0) if lease else (self._mark, self._length)
            session.count_step(lease)
            session.note_trained(Trained(lease, samples, seconds, *scored, metrics, False, *own))
            session.watch_frozen()
        self._since = now

    def _take_figures(self) -> dict[str, float]:
        """Those on a GPU are read a step late, so that it never waits for us."""
        reported, self._reported = self._reported, {}
        if (loss := self._seen.take()) is not None:
            reported["loss"] = loss
        if not any(isinstance(value, Tensor) and transfer.runs_ahead(value.device) for value in reported.values()):
            return {name: float(value) for name, value in reported.items()}
        read = transfer.read_numbers([float(v) if isinstance(v, Tensor) and v.is_cpu else v for v in reported.values()])
        earlier, self._read_earlier = self._read_earlier, lambda: dict(zip(reported, read(), strict=True))
        return earlier()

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
    values = torch.cat(starts)
    return float((values @ torch.arange(len(values), device=values.device).sin()).nan_to_num(0.0, 0.0, 0.0))
