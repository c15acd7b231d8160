"""Keeps one faulty worker from spoiling the model: every push is bounded, and some are audited."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from gradwire.core.errors import PeerError
from gradwire.server.model.auditing import Auditor, Recomputed
from gradwire.server.model.bounds import Bounds, Cuts, Sizes, cuts_for, distances, edit_norms
from gradwire.server.model.checking import Contribution
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.requests import MAJORITY, AddPush
from gradwire.server.model.strays import Strays

_MOST_HELD = 8  # in a round, for the sake of memory


class HarmfulWorkerError(PeerError):
    """Its text is the evidence."""


@dataclass(frozen=True)
class _Measured:
    request: AddPush
    push: Contribution
    sizes: Sizes


class Guard:
    def __init__(self, model: GlobalModel, auditor: Auditor | None) -> None:
        """With no auditor, the workers are scripts, which can only be compared with each other."""
        self._model, self._auditor, self._bounds = model, auditor, Bounds()
        self._strays = Strays(lambda: model.true)
        self._held: dict[int, list[_Measured]] = defaultdict(list)  # by round
        self._steps: dict[str, Counter[int]] = defaultdict(Counter)  # by sender, since its last push of each fragment
        self._evidence: dict[str, str] = {}

    @property
    def audit_seconds(self) -> float:
        return self._auditor.seconds if self._auditor else 0.0

    def admit(self, request: AddPush, push: Contribution) -> Contribution | None:
        """None if it looks too large, or there is nothing to go by: it then waits for the rest of its round."""
        if push.sender in self._evidence:
            raise HarmfulWorkerError(self._evidence[push.sender])
        if request.workers < MAJORITY and not request.push.is_final:
            return push
        measured = _Measured(request, push, self._sizes_of(request, push))
        cuts = self._cuts(measured)
        if push.weight and not request.push.is_final:
            evidence = self._bounds.note(push, measured.sizes)
            if self._auditor:
                evidence = evidence or self._auditor.check(request, push, bool(cuts))
            else:
                evidence = evidence or self._strays.check(request, push)
            if evidence:
                self._evidence[push.sender] = evidence
                raise HarmfulWorkerError(evidence)
        if cuts is not None and not cuts:
            return push
        if len(self._held[request.round]) >= _MOST_HELD:
            return self._bounded(measured)
        self._held[request.round].append(measured)
        return None

    def take_doubt(self) -> str | None:
        """Against the sender of the push that was just admitted."""
        return self._strays.take_doubt()

    def release(self, round_id: int) -> list[Contribution]:
        return [self._bounded(measured) for measured in self._held.pop(round_id, ())]

    def discard(self, round_id: int) -> None:
        self._held.pop(round_id, None)

    def forget(self, sender: str) -> None:
        self._bounds.forget(sender)
        self._strays.forget(sender)
        self._steps.pop(sender, None)
        self._evidence.pop(sender, None)
        if self._auditor:
            self._auditor.forget(sender)

    def _bounded(self, measured: _Measured) -> Contribution:
        """A batch may rightly have a huge gradient or weight, so the server first tries it for itself."""
        push, cuts = measured.push, self._cuts(measured)
        is_doubtful = self._bounds.dwarfs_the_other(push) if cuts is None else bool(cuts)
        if is_doubtful and self._auditor and (found := self._auditor.repeat(measured.request)):
            cuts = self._cuts(measured, self._sizes_found(found, measured.sizes))
            if not cuts:
                self._bounds.excuse(push)
        return cuts.apply(push, self._model.buffers) if cuts else push

    def _cuts(self, measured: _Measured, found: Sizes | None = None) -> Cuts | None:
        usual = self._bounds.usual(measured.push)
        usual = usual.at_least(found) if usual and found else usual or found
        return cuts_for(measured.push, measured.sizes, usual, measured.request.push.is_final) if usual else None

    def _sizes_of(self, request: AddPush, push: Contribution) -> Sizes:
        steps, model = len(request.push.batches) + request.push.own_batches, self._model
        if push.fragment.index is not None:
            since = self._steps[push.sender]
            since.update(dict.fromkeys(range(request.fragments), steps))
            steps = min(since.pop(push.fragment.index, 0), 4 * request.plan.local_steps)  # a script's are its own word
        steps = max(1, steps)
        norms = push.delta.norms(push.fragment.shapes) if push.norms is None else push.norms
        moves = distances(push.buffers, model.buffers), edit_norms(push.edits, len(model.layout.trained))
        return Sizes(norms, *moves, push.weight / steps, push.samples / steps, steps)

    def _sizes_found(self, found: Recomputed, told: Sizes) -> Sizes:
        model, weight = self._model, math.fsum(weight for _, weight in found.figures)
        norms = np.array([float(part.double().norm()) for part in model.layout.split(found.gradient)])
        moves = distances(dict(enumerate(found.buffers)), model.buffers), edit_norms(found.edits, len(norms))
        return Sizes(norms, *moves, weight / told.steps, told.samples, told.steps)
