"""The true weights, the view that every worker knows, and the steps that move them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwire.algorithms.merging.merge import Merge, Zeros
from gradwire.algorithms.merging.rules import start_merge
from gradwire.algorithms.modes.local_steps import OuterStep
from gradwire.compression.codec import NonFiniteError
from gradwire.compression.delta import Delta, SparseDelta
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.job.user_code import user_code
from gradwire.core.model.edits import DecodedEdit
from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.fragments import Fragment, Fragments
from gradwire.core.model.layout import Layout, read_tensors
from gradwire.core.optimizers.rates import Adaptation
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.plan import Plan
from gradwire.core.tensors.checksum import Checksum, checksum_value
from gradwire.core.tensors.heap import give_back_freed_memory
from gradwire.core.tensors.raw import digest, digests, raw_bytes
from gradwire.core.tensors.spool import Chunk, Spool, bytes_in, is_large
from gradwire.server.model.decoding import Contribution
from gradwire.server.model.requests import ApplyEdit, CloseRound, Publication, ViewCopy
from gradwire.server.model.side_effects import SideEffects
from gradwire.server.model.true_weights import TrueWeights

DIVERGED = "training diverged: the weights are no longer finite; lower the learning rate"
_ECHO_SLACK = 1.25  # a push may be this much larger than the update that it would save encoding
_PUSHES_TO_TIDY = 12  # of a large model's fragments; each time costs the next ones some page faults
_LOG_FILE_SHARE = 1 / 8  # of a large model's bytes


@dataclass(frozen=True)
class _Sole:
    """A round's only push."""

    payload: Chunk | None
    delta: Delta | None  # None while it waits on disk
    is_sparse: bool


@dataclass
class Gathered:
    """What one round has gathered."""

    fragment: Fragment
    merge: Merge
    untouched: frozenset[int] = frozenset()
    only: _Sole | None = None  # if it has any weight
    count: int = 0
    buffer_sums: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    edits: list[tuple[dict[int, Tensor], float]] = field(default_factory=list)  # and their weight

    @property
    def nbytes(self) -> int:
        return self.merge.nbytes + (len(self.only.payload or b"") if self.only and self.only.delta else 0)

    def park(self, spool: Spool) -> None:
        self.merge.park(spool)
        if (only := self.only) and only.delta:
            self.only = replace(only, payload=only.payload and spool.put(bytes_in(only.payload)), delta=None)


@dataclass(frozen=True)
class ModelValues:
    """All that makes a model of this layout the run's own, as it is to be scored and saved."""

    trained: Tensor
    buffers: list[Tensor]
    extra: dict[str, Any]
    attributes: dict[str, Any]
    digits: Sequence[dict[str, Tensor]] = ()  # each script's, of the fp64 tensors, beyond what fp32 holds

    def write_into(self, layout: Layout, extra: ExtraState) -> None:
        layout.assign(layout.trained, layout.split(self.trained))
        for entry, tensor in zip(layout.trained, layout.tensors(layout.trained), strict=True):
            if told := [each[entry.name] for each in self.digits if entry.name in each]:
                tensor.data.add_(torch.stack(told).mean(0).to(tensor.device) * (tensor.data != 0))  # pruned stays so
        layout.reset_buffers(self.buffers)
        extra.write(self.extra)
        extra.set_attributes(
            {place: value for place, value in self.attributes.items() if not place.endswith(":requires_grad")}
        )


class GlobalModel:
    def __init__(self, weights: TrueWeights, stepper: Stepper | None, folder: Callable[[], Path] | None = None) -> None:
        """With no `stepper`, only workers step. A large model keeps in `folder` what would be further copies."""
        layout = weights.layout
        self.layout, self.fragments = layout, Fragments(layout.shapes)
        self.weights, self.stepper, self._folder = weights, stepper, folder
        self.is_large = is_large(layout.size) and weights.flat.is_cpu
        self.extra: dict[str, Any] = {}  # these two are replaced, never changed in place
        self.attributes: dict[str, Any] = {}
        self._digits: dict[str, dict[str, Tensor]] = {}  # by worker
        self.extra_state = ExtraState(layout.model)
        self.side_effects = SideEffects(layout, self.extra_state) if stepper and not stepper.is_plain else None
        self.frozen_digest = layout.frozen_digest()
        self.true = weights.flat
        give_back_freed_memory() if self.is_large else None  # of the parameters as they were built
        self.view = self.true.clone()
        self.buffers = [buffer.detach().to("cpu", copy=True) for buffer in layout.tensors(layout.buffers)]
        self._published_buffers = list(self.buffers)  # buffers are replaced, never changed in place
        self._frozen = [tensor.detach() for tensor in layout.tensors(layout.frozen)]
        self._outer, self._logged = OuterStep(), self.new_spool()
        self._zeros, self._pushes = Zeros(self.true.device), 0
        self._difference = self.true.new_empty(0)
        self._checksum = Checksum(layout.size, self.view.device)
        self.view_checksum = checksum_value(self._checksum.refresh(self.view))
        self._lagging: set[int | None] = set()  # the fragments in which the view may differ from the true weights

    def gather(self, gathered: Gathered | None, contribution: Contribution, plan: Plan) -> Gathered:
        fragment = contribution.fragment
        gathered = gathered or Gathered(fragment, start_merge(plan, fragment.size, self._zeros))
        sole = _Sole(contribution.payload, contribution.delta, isinstance(contribution.delta, SparseDelta))
        gathered.only = sole if contribution.weight and not gathered.count else None
        gathered.count, self._pushes = gathered.count + 1, self._pushes + 1
        if self.is_large and not self._pushes % _PUSHES_TO_TIDY:
            give_back_freed_memory()
        if contribution.weight:
            untouched = contribution.untouched
            gathered.untouched = gathered.untouched & untouched if gathered.merge.weights else untouched
            gathered.merge.add(contribution.delta, contribution.weight, contribution.sender)
            gathered.edits += [(contribution.edits, contribution.weight)] if contribution.edits else []
        for index, value in contribution.buffers.items():
            total, samples = gathered.buffer_sums.get(index, (None, 0))
            if self.layout.buffers[index].is_averaged:
                weighted = value.double() * contribution.samples
                total = weighted if total is None else total + weighted
                gathered.buffer_sums[index] = (total, samples + contribution.samples)
            elif contribution.samples > samples:  # the busiest worker's stands
                gathered.buffer_sums[index] = (value, contribution.samples)
        return gathered

    def step(self, gathered: Gathered, request: CloseRound, adaptation: Adaptation) -> Publication | None:
        """With a codec, also publish."""
        fragment, codec, leaving = gathered.fragment, request.codec, request.leaving
        echo = self._echo_of(gathered, codec) if leaving.share == 1 else None
        for index, (total, samples) in gathered.buffer_sums.items():
            mean = total / samples if self.layout.buffers[index].is_averaged else total
            self.buffers[index] = mean.to(self.buffers[index].dtype)
        if gathered.merge.weights:
            is_gradient = fragment is self.fragments.whole
            self._step_on_gradient(gathered, adaptation) if is_gradient else self._step_on_change(gathered, request)
        gathered.merge.release()
        if echo and echo.payload:
            payload = bytes(bytes_in(echo.payload))
            delta = echo.delta or decode(payload, fragment.shapes, self.true.device)
            return self._move_view(fragment, payload, delta, is_echo=True)
        self._lagging.add(fragment.index)
        return replace(self.publish(fragment, codec), kept=leaving.kept) if codec else None

    def publish(self, fragment: Fragment, codec: str) -> Publication:
        """Move the view towards the true weights. What the codec drops stays in their difference for later."""
        if len(self._difference) < fragment.size:
            self._difference = self.true.new_empty(fragment.size)
        span = fragment.span
        difference = torch.sub(self.true[span], self.view[span], out=self._difference[: fragment.size])
        try:
            payload, delta = parse_codec(codec).encode_with_delta(difference, fragment.shapes)
        except NonFiniteError:
            raise GradwireError(DIVERGED) from None
        return self._move_view(fragment, payload, delta)

    def apply_edit(self, request: ApplyEdit) -> Publication:
        """To the true weights and the view alike. Raises PeerError before it changes anything."""
        payload, layout = request.body[: request.edit.payload_bytes], self.layout
        edit = DecodedEdit(payload, layout)
        buffers = layout.read_buffers(request.edit.buffers, request.body[request.edit.payload_bytes :])
        if not all(value.float().isfinite().all() for value in buffers.values() if value.is_floating_point()):
            raise PeerError("its buffers are not finite")
        self.buffers = [buffers.get(index, buffer) for index, buffer in enumerate(self.buffers)]
        for index in edit.indices:
            for vector in (self.true, self.view):
                edit.apply_to(index, vector[layout.span_of(index)])
        return replace(self._publication(self.fragments.whole, bytes(payload)), edit_step=request.edit.steps)

    def take_view(self, body: memoryview) -> None:
        """A script's, in place of weights that are older. Raises PeerError before it changes anything."""
        layout = self.layout
        tensors = read_tensors(layout.view_pieces + layout.buffers, body)
        pieces, buffers = tensors[: len(layout.view_pieces)], tensors[len(layout.view_pieces) :]
        if not all(piece.isfinite().all() for piece in pieces):
            raise PeerError("its view is not finite")
        view = torch.cat([piece.view(-1) for piece in pieces])
        self.load_state_dict(self.state_dict() | {"true": view, "view": view, "buffers": buffers})

    def is_finite(self) -> bool:
        return all(math.isfinite(extreme) for extreme in self.true.aminmax())

    def buffers_digest(self) -> str:
        return digest(self._published_buffers)

    def copy_view(self) -> ViewCopy:
        pieces, spool = self.layout.pieces_of(self.view.cpu()), self.new_spool()
        hashes = b"".join(digests([*pieces, *self._published_buffers]) + self._frozen_digests)
        unchanging = map(raw_bytes, self._published_buffers + self._frozen)
        return ViewCopy(self.view_checksum, hashes, [*(spool.put(raw_bytes(each)) for each in pieces), *unchanging])

    def new_spool(self) -> Spool:
        return Spool(self._folder if self.is_large else None)

    def values(self, copy: bool = True) -> ModelValues:
        if self.stepper and self.stepper.has_eval_mode:
            with self.stepper.evaluating():
                trained = self.true.clone()
        else:
            trained = self.true.clone() if copy else self.true
        return ModelValues(trained, list(self.buffers), self.extra, self.attributes, list(self._digits.values()))

    def note_digits(self, sender: str, body: memoryview) -> None:
        """Raises PeerError."""
        entries = [entry for entry in self.layout.trained if entry.dtype == "float64"]
        digits = dict(zip((entry.name for entry in entries), read_tensors(entries, body), strict=True))
        if not all(each.isfinite().all() for each in digits.values()):
            raise PeerError("its weights are not finite")
        self._digits = self._digits | {sender: digits}

    def take_extra(self, extra: dict[str, Any]) -> None:
        """Safe from the serving thread."""
        self.extra = extra

    def return_to_view(self) -> None:
        self.true.copy_(self.view)
        self.weights.copy_to_model()

    def training_also(self, changed: Mapping[str, Tensor | None]) -> GlobalModel:
        """Its successor, in which these frozen weights count as trained, with these values if any."""
        layout = self.layout
        self.weights.copy_to_model()
        layout.assign(layout.buffers, self.buffers)
        given = {entry: value for entry in layout.untrained if (value := changed.get(entry.name)) is not None}
        layout.assign(given, given.values())
        weights = TrueWeights(layout.training_also(changed), self.true.device)
        if self.stepper:
            self.stepper.train_also(weights)
        following = GlobalModel(weights, self.stepper, self._folder)
        following.extra, following.attributes = self.extra, self.attributes
        return following

    def drop_lag(self) -> None:
        """For a last checkpoint. A resumed run then starts its workers on the true weights."""
        self.view.copy_(self.true)

    def state_dict(self) -> dict[str, Any]:
        """Live tensors: copy them before the next step."""
        return {
            "true": self.true,
            "view": self.view,
            "buffers": list(self.buffers),
            "momentum": self._outer.momentum,
            "optimizer": self.stepper.state_dict() if self.stepper else {"optimizers": [], "schedulers": []},
            "extra": self.extra,
            "knobs": self.attributes,  # the key of format 2
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.true.copy_(state["true"])
        self.view.copy_(state["view"])
        self.view_checksum = checksum_value(self._checksum.refresh(self.view))
        self.buffers, self._published_buffers = list(state["buffers"]), list(state["buffers"])
        self._outer.restore(None if state["momentum"] is None else state["momentum"].to(self.true.device))
        self.extra, self.attributes = state.get("extra", {}), state.get("knobs", {})
        self.extra_state.set_attributes(self.attributes)
        if self.stepper:
            with user_code("restoring the optimizer"):
                self.stepper.load_state_dict(state["optimizer"])
        self._lagging = set() if torch.equal(self.true, self.view) else {None}

    @functools.cached_property
    def _frozen_digests(self) -> list[bytes]:
        return digests(self._frozen)

    def _echo_of(self, gathered: Gathered, codec: str | None) -> _Sole | None:
        """A lone push that is all that the view lacks serves as the update, which spares both ends a codec."""
        only, fragment = gathered.only, gathered.fragment
        if not only or not only.payload or not codec:
            return None
        if fragment.index is None or self._lagging & {None, fragment.index}:
            return None
        allowed = _ECHO_SLACK * parse_codec(codec).bytes_per_weight(fragment.shapes) * fragment.size
        return only if len(only.payload) <= allowed + 64 and not self._noisy_spans(gathered) else None

    def _noisy_spans(self, gathered: Gathered) -> list[slice]:
        """A dense codec leaves noise in tensors that no worker has trained."""
        if gathered.only and gathered.only.is_sparse:
            return []
        return self.layout.spans_within(gathered.untouched, gathered.fragment.span)

    def _move_view(self, fragment: Fragment, payload: bytes, delta: Delta, is_echo: bool = False) -> Publication:
        delta.add_to(self.view[fragment.span])
        return self._publication(fragment, payload, is_echo)

    def _publication(self, fragment: Fragment, payload: bytes, is_echo: bool = False) -> Publication:
        self.view_checksum = checksum_value(self._checksum.refresh(self.view[fragment.span], fragment.start))
        changed = [index for index, buffer in enumerate(self.buffers) if buffer is not self._published_buffers[index]]
        self._published_buffers = list(self.buffers)
        buffer_bytes = b"".join(raw_bytes(self.buffers[index]) for index in changed)
        if self._logged.size > _LOG_FILE_SHARE * self.true.nbytes:  # the old file goes once the log has moved on
            self._logged = self.new_spool()
        kept = self._logged.put(payload)
        return Publication(fragment.index, kept, changed, buffer_bytes, self.view_checksum, is_echo)

    def _step_on_gradient(self, gathered: Gathered, adaptation: Adaptation) -> None:
        assert self.stepper
        means = self.layout.split(gathered.merge.as_vector())
        gradients = [None if index in gathered.untouched else mean for index, mean in enumerate(means)]
        total = sum(gathered.merge.weights)
        for edits, weight in gathered.edits:  # they came before the step
            for index, edit in edits.items():
                self.weights.pieces[index].view(-1).add_(edit, alpha=weight / total)
        effects = self.side_effects
        with (
            user_code("the optimizer's step", GradwireError),
            effects.watching(self.buffers) if effects else contextlib.nullcontext(),
        ):
            self.stepper.step(gradients, adaptation)
        self.attributes = self.attributes | effects.set_by_step if effects and effects.set_by_step else self.attributes

    def _step_on_change(self, gathered: Gathered, request: CloseRound) -> None:
        true = self.true[gathered.fragment.span]
        kept = [(span, true[span].clone()) for span in self._noisy_spans(gathered)]
        self._outer.take(self.true, gathered.fragment.span, gathered.merge, request.plan, request.leaving.share)
        for span, values in kept:
            true[span] = values
