"""Running some of a push's batches again on the server: on suspicion, and now and then without any."""

from __future__ import annotations

import logging
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from gradwire.core import clock
from gradwire.server.guard.detector import Detector
from gradwire.server.guard.evidence import Audit, Compared, evidence_against, is_cleared
from gradwire.server.model.decoding import Contribution
from gradwire.server.model.requests import AddPush, PushedBatch

log = logging.getLogger(__name__)

# Rounds wait for an audit, so audits get only these shares of the run's time.
_ROUTINE_SHARE, _MOST_SHARE = 0.003, 0.01
_ADVANCE_SECONDS = 60.0  # on top, so that a suspect at the start need not wait
_GUESSED_SECONDS, _GUESSED_SECONDS_PER_WEIGHT = 0.05, 5e-8  # of the first audit, which builds a model
_BATCHES = {"gradient": 4, "change": 3}  # of a push; a change's later batches were computed far from the view
_STEPS_BEFORE_ROUTINE = {"gradient": 200, "change": 900}  # a hundred for each batch that clears an honest worker
_FRESH_ROUNDS = 3  # a push that is older may rightly point elsewhere than the server's gradient
_MOST_FAILURES = 3  # in a row; one damaged batch does not end the audits
_MOST_AUDITS = 32  # of a suspect; what they leave in doubt is dropped
_WITNESSES = 4  # a verdict takes two, and one of them may be slow to push
_FIRST_RESPITE, _LONGEST_RESPITE = 8, 1024  # pushes; it doubles, since some honest workers always stand out


@dataclass(frozen=True)
class Recomputed:
    """What some batches give at the view."""

    figures: list[tuple[float, float]]  # each one's loss and weight
    gradient: Tensor  # their mean, flat
    buffers: list[Tensor]
    edits: dict[int, Tensor]


class Recompute(Protocol):
    def __call__(self, batches: Sequence[PushedBatch], as_worker: bool) -> Recomputed:
        """`as_worker` draws the random numbers that a worker on a like device does. It may raise anything."""


@dataclass(eq=False)
class _Record:
    audits: deque[Audit] = field(default_factory=lambda: deque(maxlen=_MOST_AUDITS))  # as a suspect or a witness
    is_suspect: bool = False
    respite: int = 0  # pushes for which it may stand out without being audited again
    next_respite: int = _FIRST_RESPITE
    version: int = 0  # these two as of its last push
    others_loss: float | None = None


class Auditor:
    def __init__(self, recompute: Recompute, detector: Detector, weights: int) -> None:
        self._recompute, self._detector, self._began = recompute, detector, clock.now()
        self._records: dict[str, _Record] = {}
        self._suspects: list[_Record] = []
        self._steps, self._lots = 0.0, random.Random(0)  # of a worker so far; for routine audits
        self.seconds, self._cost = 0.0, _GUESSED_SECONDS + _GUESSED_SECONDS_PER_WEIGHT * weights
        self._failures, self._payload = 0, ""

    @property
    def is_working(self) -> bool:
        return self._failures < _MOST_FAILURES

    def check(self, request: AddPush, push: Contribution, stands_out: bool) -> str | None:
        """The evidence, if the sender is to be set aside."""
        if request.plan.payload != self._payload:
            self._payload = request.plan.payload
            self._forget_audits()
        if push.sender not in self._records:
            self._records[push.sender] = _Record(others_loss=self._detector.first_loss)
        own = self._records[push.sender]
        last_version, last_loss = own.version, own.others_loss
        own.version, own.others_loss = request.version, self._detector.others_loss(push.sender)
        if (stands_out and not own.respite) or self._is_drawn(request):
            self._suspect(own)
        own.respite = max(0, own.respite - 1)
        if not request.batches or not self._wants(own) or not self._has_time(_MOST_SHARE, _ADVANCE_SECONDS):
            return None
        fresh = _FRESH_ROUNDS * (request.workers if request.plan.closing == "push" else request.fragments)
        is_stale = request.plan.closing != "batches" and request.version - last_version > fresh
        drift = 2 * abs(last_loss - own.others_loss) if last_loss is not None and own.others_loss is not None else 0.0
        audit = self._audit(request, push, drift if is_stale else None)
        return self._judge(own, audit) if audit else None

    def repeat(self, request: AddPush) -> Recomputed | None:
        """All of a gradient's batches. A run without codecs must equal dense training, whatever that costs."""
        plan = request.plan
        is_exact = plan.closing == "batches" and plan.up == "none"
        is_affordable = is_exact or self._has_time(_MOST_SHARE, _ADVANCE_SECONDS / 2)
        if plan.payload != "gradient" or not request.batches or not is_affordable:
            return None
        return self._run(request.batches, as_worker=True)

    def forget(self, sender: str) -> None:
        if own := self._records.pop(sender, None):
            self._clear(own)

    def _is_drawn(self, request: AddPush) -> bool:
        """By lot, for a fault that shows no sign."""
        self._steps += len(request.batches) / request.workers
        is_due = self._steps >= _STEPS_BEFORE_ROUTINE[self._payload] and self._has_time(_ROUTINE_SHARE)
        return is_due and not self._suspects and self._lots.random() < 0.5 / request.workers

    def _suspect(self, own: _Record) -> None:
        if not own.is_suspect:
            own.is_suspect = True
            own.audits.clear()
            self._suspects.append(own)

    def _wants(self, own: _Record) -> bool:
        """A witness is audited only while a suspect is failing, and no more often than that one."""
        if own.is_suspect or not self._suspects:
            return own.is_suspect
        witnesses = sum(bool(each.audits) and not each.is_suspect for each in self._records.values())
        most = max(len(suspect.audits) for suspect in self._suspects)
        # Would one stay a suspect, if its next audits went as those so far did?
        is_failing = any(suspect.audits and not is_cleared([*suspect.audits] * 3) for suspect in self._suspects)
        return (bool(own.audits) or witnesses < _WITNESSES) and len(own.audits) <= most and is_failing

    def _judge(self, own: _Record, audit: Audit) -> str | None:
        own.audits.append(audit)
        if not own.is_suspect:
            return None
        found = [evidence_against(own.audits, o.audits) for o in self._records.values() if o is not own and o.audits]
        if len(agreeing := list(filter(None, found))) >= max(2, (len(found) + 1) // 2):
            return agreeing[0]
        if is_cleared(own.audits) or len(own.audits) == _MOST_AUDITS:
            own.respite, own.next_respite = own.next_respite, min(_LONGEST_RESPITE, 2 * own.next_respite)
            self._clear(own)
        return None

    def _clear(self, own: _Record) -> None:
        own.is_suspect, self._suspects = False, [suspect for suspect in self._suspects if suspect is not own]
        if not self._suspects:
            self._forget_audits()

    def _forget_audits(self) -> None:
        for record in self._records.values():
            record.audits.clear()

    def _has_time(self, share: float, advance: float = 0.0) -> bool:
        return self.seconds + self._cost <= advance + share * (clock.now() - self._began)

    def _audit(self, request: AddPush, push: Contribution, drift: float | None) -> Audit | None:
        """With random numbers of the server's own, so that a worker on another kind of device is no further off.

        A stale push has a `drift`: how far its sender's loss may rightly be from the server's.
        """
        batches, first_loss = request.batches[: _BATCHES[self._payload]], self._detector.first_loss
        if (found := self._run(batches, as_worker=False)) is None:
            return None
        compared = [
            Compared(batch.told[0], loss, first_loss, drift or 0.0)
            for batch, (loss, weight) in zip(batches, found.figures, strict=True)
            if batch.told and weight
        ]
        gradient = found.gradient[push.fragment.span]
        if drift is not None or not (norm := float(gradient.double().norm())):
            return Audit(compared, None, 1.0)
        cosine = push.delta.dot(gradient / norm) / push.norm if push.norm else 0.0
        return Audit(compared, cosine if self._payload == "gradient" else -cosine, push.fragment.size**-0.5)

    def _run(self, batches: Sequence[PushedBatch], as_worker: bool) -> Recomputed | None:
        if not self.is_working:
            return None
        began, found = clock.now(), None
        try:
            found, self._failures = self._recompute(batches, as_worker), 0
        except Exception as error:  # training is worth more than its audit
            self._failures += _MOST_FAILURES if isinstance(error, MemoryError | TimeoutError) else 1
            if not self.is_working:
                log.warning("pushes are bounded but no longer audited, since the server cannot run a batch: %s", error)
        self._cost = clock.now() - began
        self.seconds += self._cost
        return found
