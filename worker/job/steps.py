"""Training on one leased batch. On a GPU its figures are read a step late, so that the GPU never waits for us."""

from __future__ import annotations

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from gradwire.core import clock
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.job.seeding import derive_seed
from gradwire.core.tensors.transfer import Moment
from gradwire.protocol import limits
from gradwire.protocol.messages import Changed, Failed, Lease, Orders
from gradwire.worker.job.built_job import BuiltJob
from gradwire.worker.job.engine import Result, TorchEngine, Unread
from gradwire.worker.job.inspector import Inspector

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Done:
    lease: Lease
    result: Result
    seconds: float
    optimizer_seconds: float
    kept: bool  # its samples are now in the cache


Outcome = Done | Failed | Changed  # the last if frozen weights had a gradient, which a push cannot carry


@dataclass(frozen=True)
class _Queued:
    lease: Lease
    unread: Unread
    began: Moment
    ended: Moment
    host_seconds: float
    kept: bool


class Steps:
    def __init__(self, built: BuiltJob, inspector: Inspector) -> None:
        self._built, self._replica, self._inspector = built, built.replica, inspector
        self._queued: _Queued | None = None
        self._weight_per_sample = 0.0  # of the last batch that was read
        self._must_read_at_once = True

    @property
    def has_queued(self) -> bool:
        return self._queued is not None

    def take(self, lease: Lease, body: memoryview, orders: Orders, has_unpushed: bool) -> list[Outcome]:
        """The batches whose figures are known by now, in their order."""
        began, plan = clock.now(), orders.plan
        outcomes: list[Outcome] = []
        batch = None
        try:
            batch, kept = self._built.samples.batch(lease, body)
            if plan.payload == "change" and (queued := self._start_unread(lease, batch, orders, kept, began)):
                outcomes, self._queued = self.read_queued(), queued
                return outcomes
            outcomes = self.read_queued()
            began = clock.now() if outcomes else began
            result = self._compute(lease, batch)
        except PeerError:
            raise
        except Exception as error:
            # Its own steps may be to blame for what is not finite.
            spoiled = isinstance(error, FloatingPointError) and has_unpushed and plan.payload == "change"
            return [*outcomes, self._fault(lease, error, batch, spoiled or isinstance(error, _StepError))]
        if plan.payload == "gradient" and (names := self._replica.frozen.thawed()):
            return [*outcomes, Changed(names)]
        seconds = clock.now() - began
        self._inspector.observe(result, batch, lease.epoch)
        began = clock.now()  # the inspector's time is no part of the worker's pace
        try:
            self._built.absorb(
                result, plan, self._built.scaler.adaptation(orders.scale, lease.rate_factor), lease.position
            )
        except UsageError as error:
            return [*outcomes, Failed(lease.generation, lease.number, str(error), spoiled=True, is_mistake=True)]
        except Exception:
            return [*outcomes, Failed(lease.generation, lease.number, _last_traceback(), spoiled=True)]
        stepping = clock.now() - began
        self._weight_per_sample, self._must_read_at_once = result.weight / max(1, lease.samples), not result.weight
        return [*outcomes, Done(lease, result, seconds + stepping, stepping, kept)]

    def read_queued(self) -> list[Outcome]:
        queued, self._queued = self._queued, None
        if queued is None:
            return []
        try:
            result = queued.unread.read()
        except Exception as error:
            self._must_read_at_once = True
            return [self._fault(queued.lease, error, None, spoiled=True)]  # its forward pass may be in the buffers
        self._must_read_at_once |= bool(result.weight) and self._inspector.note_norm(result)
        self._weight_per_sample = result.weight / max(1, queued.lease.samples) or self._weight_per_sample
        on_device = queued.began.seconds_until(queued.ended)
        stepping = max(0.0, on_device - result.forward_seconds - result.backward_seconds)
        return [Done(queued.lease, result, max(queued.host_seconds, on_device), stepping, queued.kept)]

    def forget(self) -> None:
        self._queued = None

    def _start_unread(self, lease: Lease, batch: Any, orders: Orders, kept: bool, since: float) -> _Queued | None:
        built = self._built
        if self._must_read_at_once or self._inspector.wants_a_look or not isinstance(built.engine, TorchEngine):
            return None
        began = Moment(built.device)
        if (unread := built.engine.start(batch, lease.samples, self._seed(lease))) is None:
            return None
        try:
            self._replica.layout.check_buffers()
            self._replica.before_step(unread.gradients, orders.plan.drift_decay)
            built.stepper.schedulers.advance_to(lease.position)
            built.stepper.step_unread(
                unread.gradients, self._built.scaler.adaptation(orders.scale, lease.rate_factor), unread.norm
            )
        except Exception as error:
            raise _StepError("the optimizer's step failed") from error
        self._replica.stepped(self._weight_per_sample * lease.samples, unread.gradients)
        unread.gradients = []  # or they would stay in the GPU's memory through the next backward pass
        return _Queued(lease, unread, began, Moment(built.device), clock.now() - since, kept)

    def _compute(self, lease: Lease, batch: Any) -> Result:
        return self._built.engine.compute(batch, lease.samples, self._seed(lease))

    def _seed(self, lease: Lease) -> int:
        return derive_seed(self._built.seed, "compute", lease.epoch, lease.index)

    def _fault(self, lease: Lease, error: Exception, batch: Any, spoiled: bool) -> Failed:
        log.warning("batch %d of epoch %d failed: %s: %s", lease.index, lease.epoch, type(error).__name__, error)
        reason, is_not_finite, name = _last_traceback(), isinstance(error, FloatingPointError), None
        if (
            is_not_finite
            and batch is not None
            and (name := self._inspector.find_non_finite(lambda: self._compute(lease, batch)))
        ):
            reason = f"{reason.rstrip()}; first not finite in {name}\n"
        self._replica.buffers.restore()
        if isinstance(mistake := error.__cause__ if isinstance(error, _StepError) else error, UsageError):
            return Failed(lease.generation, lease.number, str(mistake), spoiled, is_mistake=True)
        return Failed(lease.generation, lease.number, reason, spoiled, is_not_finite, name)


class _StepError(Exception):
    pass


def _last_traceback() -> str:
    return traceback.format_exc().encode(errors="replace").decode()[-limits.MAX_TEXT_LENGTH // 2 :]
