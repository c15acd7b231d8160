"""Running some of a push's batches again on the server: on suspicion, and now and then without any."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gradwire.core import clock
from gradwire.server.model.cases import Cases
from gradwire.server.model.checking import Contribution
from gradwire.server.model.evidence import Audit, Compared
from gradwire.server.model.requests import AddPush, Batch
from gradwire.server.model.suspicion import Suspicion

log = logging.getLogger(__name__)

# Rounds wait for an audit. These are shares of the run's time.
_ROUTINE_SHARE, _MOST_SHARE = 0.003, 0.01
_ADVANCE_SECONDS = 60.0  # on top, so that a suspect at the start need not wait
_GUESSED_SECONDS, _GUESSED_SECONDS_PER_WEIGHT = 0.05, 5e-8  # of the first audit, which builds a model
_BATCHES_OF_A_CHANGE, _BATCHES_OF_A_GRADIENT = 3, 4
_STEPS_BEFORE_ROUTINE = {"gradient": 200, "change": 900}  # a hundred for each batch that clears an honest worker
_FRESH_ROUNDS = 3
_MOST_FAILURES = 3


@dataclass(frozen=True)
class Recomputed:
    """What some batches give at the view."""

    figures: list[tuple[float, float]]  # each one's loss and weight
    gradient: Tensor  # their mean, flat
    buffers: list[Tensor]
    edits: dict[int, Tensor]


class Recompute(Protocol):
    def __call__(self, batches: Sequence[Batch], as_worker: bool) -> Recomputed:
        """`as_worker` draws the random numbers that a worker on a like device does. It may raise anything."""


@dataclass
class _LastPush:
    round: int = 0
    others_loss: float | None = None


class Auditor:
    def __init__(self, recompute: Recompute, weights: int, now: Callable[[], float] = clock.now) -> None:
        self._recompute, self._clock, self._began = recompute, now, now()
        self._suspicion, self._cases = Suspicion(), Cases()
        self._last: dict[str, _LastPush] = {}
        self._steps, self._lots = 0.0, random.Random(0)  # of a worker so far; for routine audits
        self.seconds, self._cost = 0.0, _GUESSED_SECONDS + _GUESSED_SECONDS_PER_WEIGHT * weights
        self._failures, self._payload = 0, ""

    def check(self, request: AddPush, push: Contribution, is_outsized: bool) -> str | None:
        """The evidence, if the sender is to be set aside."""
        if self._failures >= _MOST_FAILURES:
            return None
        sender, cases = push.sender, self._cases
        if request.plan.payload != self._payload:
            self._payload = request.plan.payload
            self._suspicion.forget_directions()
            cases.forget_audits()
        losses = [batch.told[0] for batch in request.batches if batch.told and batch.told[1]]
        # While the rate warms up, a first change grows with the square of its steps. It is cut, but is no sign.
        cases.note_push(sender, self._suspicion.note(push, losses) or (is_outsized and sender in self._last))
        last = self._last.get(sender) or _LastPush(others_loss=self._suspicion.first_loss)
        self._last[sender] = _LastPush(request.version, self._suspicion.others_loss(sender))
        self._steps += len(request.batches) / request.workers
        is_due = self._steps >= _STEPS_BEFORE_ROUTINE[self._payload] and self._has_time(_ROUTINE_SHARE)
        if is_due and not cases.is_any_open and self._lots.random() < 0.5 / request.workers:
            cases.open(sender)
        if not request.batches or not cases.wants(sender) or not self._has_time(_MOST_SHARE, _ADVANCE_SECONDS):
            return None
        audit = self._audit(request, push, last)
        return cases.judge(sender, audit) if audit else None

    def repeat(self, request: AddPush) -> Recomputed | None:
        """All of a gradient's batches. A run without codecs must equal dense training, whatever that costs."""
        plan = request.plan
        is_exact = plan.closing == "batches" and plan.up == "none"
        is_affordable = is_exact or self._has_time(_MOST_SHARE, _ADVANCE_SECONDS / 2)
        if plan.payload != "gradient" or not request.batches or not is_affordable:
            return None
        return self._run(request.batches, as_worker=True)

    def forget(self, sender: str) -> None:
        self._suspicion.forget(sender)
        self._cases.forget(sender)
        self._last.pop(sender, None)

    def _has_time(self, share: float, advance: float = 0.0) -> bool:
        return self.seconds + self._cost <= advance + share * (self._clock() - self._began)

    def _audit(self, request: AddPush, push: Contribution, last: _LastPush) -> Audit | None:
        """With random numbers of the server's own, so that a worker on another kind of device is no further off."""
        plan, is_gradient = request.plan, push.fragment.index is None
        batches = request.batches[: _BATCHES_OF_A_GRADIENT if is_gradient else _BATCHES_OF_A_CHANGE]
        if (found := self._run(batches, as_worker=False)) is None:
            return None
        then, now = last.others_loss, self._last[push.sender].others_loss
        fresh = _FRESH_ROUNDS * (request.workers if plan.closing == "push" else request.fragments)
        is_stale = plan.closing != "batches" and request.version - last.round > fresh
        drift = 0.0 if not is_stale or then is None or now is None else 2 * abs(then - now)
        compared = [
            Compared(batch.told[0], loss, batch.told[1], weight, self._suspicion.first_loss, drift)
            for batch, (loss, weight) in zip(batches, found.figures, strict=True)
            if batch.told and weight
        ]
        gradient = found.gradient[push.fragment.span]
        norm, own_norm = float(gradient.double().norm()), push.delta.norm()
        if is_stale or not norm:
            return Audit(compared, None, 1.0, None)
        cosine = push.delta.dot(gradient / norm) / own_norm if own_norm else 0.0
        ratio = own_norm / norm if is_gradient else None
        return Audit(compared, cosine if is_gradient else -cosine, push.fragment.size**-0.5, ratio)

    def _run(self, batches: Sequence[Batch], as_worker: bool) -> Recomputed | None:
        if self._failures >= _MOST_FAILURES:
            return None
        began, found = self._clock(), None
        try:
            found, self._failures = self._recompute(batches, as_worker), 0
        except Exception as error:  # training is worth more than its audit
            self._failures += _MOST_FAILURES if isinstance(error, MemoryError | TimeoutError) else 1
            if self._failures >= _MOST_FAILURES:
                log.warning("pushes are bounded but no longer audited, since the server cannot run a batch: %s", error)
        self._cost = self._clock() - began
        self.seconds += self._cost
        return found
