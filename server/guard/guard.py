"""The way of each push through the guard.

The clipper bounds it. The detector looks for signs against its sender. Where the server can run the batches itself,
a sign leads to audits and they decide. Elsewhere a sign that is proof enough decides alone.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gradwire.compression.delta import DenseDelta
from gradwire.core.records import Finding
from gradwire.core.tensors.spool import Chunk, bytes_in
from gradwire.server.guard.audits import Auditor, Recompute, Recomputed
from gradwire.server.guard.clipper import Clipper, Cuts, Sizes, cuts_for, distances, edit_norms
from gradwire.server.guard.detector import Detector, Observation, Strength
from gradwire.server.guard.directions import sketch_of
from gradwire.server.model.decoding import Contribution, decode_push
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.requests import MAJORITY, AddPush, PushAdded

_MOST_HELD = 8  # pushes of a round that wait for its end; each holds its decoded values
_MOST_CLAIMED_STEPS = 4  # times the plan's; steps on private data are the worker's own word, and widen its bounds


@dataclass(frozen=True)
class _Measured:
    request: AddPush
    push: Contribution
    sizes: Sizes


class _Held:
    """Pushes that wait for their round's end. A large model's wait on disk, and are decoded again one by one."""

    def __init__(self, model: GlobalModel) -> None:
        self._model, self._spool = model, model.new_spool()
        self._pushes: list[Callable[[], _Measured]] = []

    def __len__(self) -> int:
        return len(self._pushes)

    def __iter__(self) -> Iterator[_Measured]:
        return (read() for read in self._pushes)

    def add(self, measured: _Measured) -> None:
        if not self._model.is_large:
            self._pushes.append(lambda: measured)
            return
        body, bare = self._spool.put(measured.request.body), replace(measured.request, body=memoryview(b""))
        self._pushes.append(functools.partial(_read_back, self._model, bare, body, measured.sizes))


def _read_back(model: GlobalModel, bare: AddPush, body: Chunk, sizes: Sizes) -> _Measured:
    request = replace(bare, body=memoryview(bytes_in(body)))
    return _Measured(request, decode_push(request, model.layout, model.fragments, model.true.device), sizes)


class Guard:
    def __init__(self, model: GlobalModel, recompute: Recompute | None) -> None:
        self._model, self._clipper, self._detector = model, Clipper(), Detector()
        self._auditor = Auditor(recompute, self._detector, model.layout.size) if recompute else None
        self._held: dict[int, _Held] = defaultdict(lambda: _Held(model))  # by round
        self._steps: dict[str, Counter[int]] = defaultdict(Counter)  # by sender, since its last push of each fragment
        self._verdicts: dict[str, PushAdded] = {}

    @property
    def audit_seconds(self) -> float:
        return self._auditor.seconds if self._auditor else 0.0

    def admit(self, request: AddPush, push: Contribution) -> tuple[PushAdded, Contribution | None]:
        """The answer, and what is to be added now. A push that looks too large waits for the rest of its round."""
        if verdict := self._verdicts.get(push.sender):
            return verdict, None
        if absurdity := self._clipper.absurdity(push, request.push.is_final, request.is_believed):
            return PushAdded(absurdity, is_absurd=True), None
        self._detector.note_losses(push.sender, request.losses, request.is_on_shared_data, request.plan.payload)
        if request.workers < MAJORITY and not request.push.is_final:
            return PushAdded(), push
        measured = _Measured(request, push, self._sizes_of(request, push))
        cuts = self._cuts(measured)
        answer = self._judge(measured, bool(cuts)) if push.weight and not request.push.is_final else PushAdded()
        if answer.is_harmful:
            self._verdicts[push.sender] = answer
            return answer, None
        if cuts is not None and not cuts:
            return answer, push
        if len(self._held[request.round]) >= _MOST_HELD:
            return answer, self._clipped(measured)
        self._held[request.round].add(measured)
        return answer, None

    def release(self, round_id: int) -> Iterator[Contribution]:
        return map(self._clipped, self._held.pop(round_id, ()))

    def discard(self, round_id: int) -> None:
        self._held.pop(round_id, None)

    def forget(self, sender: str) -> None:
        self._clipper.forget(sender)
        self._detector.forget(sender)
        self._steps.pop(sender, None)
        self._verdicts.pop(sender, None)
        if self._auditor:
            self._auditor.forget(sender)

    def _judge(self, measured: _Measured, is_cut: bool) -> PushAdded:
        request, push, weights = measured.request, measured.push, self._model.true[measured.push.fragment.span]
        seen = Observation(
            sender=push.sender,
            extreme=self._clipper.note(push, measured.sizes),
            is_cut=is_cut,
            is_slow=request.is_slow,
            has_remainder=request.has_remainder,
            steps=len(request.push.batches) + request.push.own_batches,
            sketch=None if push.fragment.index else lambda: sketch_of(push.delta),
            sketch_weights=lambda: sketch_of(DenseDelta(len(weights), lambda: [weights], [weights])),
        )
        sign = self._detector.check(seen)
        if self._auditor and self._auditor.is_working and not (sign and sign.strength is Strength.CERTAIN):
            evidence = self._auditor.check(request, push, stands_out=sign is not None)
            return PushAdded(evidence, is_harmful=evidence is not None)
        if sign and sign.strength >= Strength.PROOF:
            return PushAdded(sign.text, is_harmful=True)
        is_told = sign and sign.strength is Strength.DOUBT
        return PushAdded(
            doubt=Finding(sign.kind, f"{push.sender} {sign.text}", push.sender) if sign and is_told else None
        )

    def _clipped(self, measured: _Measured) -> Contribution:
        """A batch may rightly have a huge gradient or weight, so the server first tries it for itself."""
        push, cuts = measured.push, self._cuts(measured)
        is_doubtful = self._clipper.dwarfs_the_other(push) if cuts is None else bool(cuts)
        if is_doubtful and self._auditor and (found := self._auditor.repeat(measured.request)):
            cuts = self._cuts(measured, self._sizes_found(found, measured.sizes))
            if not cuts:
                self._detector.excuse_size(push.sender)
        return cuts.apply(push, self._model.buffers) if cuts else push

    def _cuts(self, measured: _Measured, found: Sizes | None = None) -> Cuts | None:
        """None with nothing to go by."""
        usual = self._clipper.usual(measured.push)
        usual = usual.at_least(found) if usual and found else usual or found
        return cuts_for(measured.push, measured.sizes, usual, measured.request.push.is_final) if usual else None

    def _sizes_of(self, request: AddPush, push: Contribution) -> Sizes:
        steps, model = len(request.push.batches) + request.push.own_batches, self._model
        if push.fragment.index is not None:
            since = self._steps[push.sender]
            since.update(dict.fromkeys(range(request.fragments), steps))
            steps = min(since.pop(push.fragment.index, 0), _MOST_CLAIMED_STEPS * request.plan.local_steps)
        steps = max(1, steps)
        norms = push.delta.norms(push.fragment.shapes) if push.norms is None else push.norms
        moves = distances(push.buffers, model.buffers), edit_norms(push.edits, len(model.layout.trained))
        return Sizes(norms, *moves, push.weight / steps, push.samples / steps, steps)

    def _sizes_found(self, found: Recomputed, told: Sizes) -> Sizes:
        model, weight = self._model, math.fsum(weight for _, weight in found.figures)
        norms = np.array([float(part.double().norm()) for part in model.layout.split(found.gradient)])
        moves = distances(dict(enumerate(found.buffers)), model.buffers), edit_norms(found.edits, len(norms))
        return Sizes(norms, *moves, weight / told.steps, told.samples, told.steps)
