"""A worker's copy of the model: its own weights, the view, and the pushes between them.

Whoever trains calls `before_step` and `stepped` around each optimizer step, or `accumulate` in place of one.
`push` takes a snapshot and encodes it in the background. `commit` applies an update, between two steps.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gradwire.compression.codec import Codec
from gradwire.compression.delta import Delta
from gradwire.compression.registry import decode, parse_codec
from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.model.edits import DecodedEdit
from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.fragments import Fragment, Fragments
from gradwire.core.model.frozen import FrozenWatch
from gradwire.core.model.layout import Layout, read_tensors
from gradwire.core.model.weights import Weights
from gradwire.core.tensors import transfer
from gradwire.core.tensors.raw import DIGEST_BYTES, copy_into, differ, digest, digests
from gradwire.core.tensors.spool import is_large
from gradwire.protocol.messages import Bookmark, Pull, Push, Update
from gradwire.worker.sync.adding import add_all_to_parts
from gradwire.worker.sync.buffers import Buffers
from gradwire.worker.sync.gradients import GradientSum
from gradwire.worker.sync.task_queue import TaskQueue
from gradwire.worker.sync.view import View

_MOST_ROOMS = 3  # snapshots of a large model that wait to be encoded
_DECAY_AT_ONCE = 0.1  # so that its passes are made only every so many steps
_WEIGHTS_FOR_THREADS = 1 << 21  # on the CPU; below this, handing over costs about as much as the work


SendPush = Callable[[Push, tuple[bytes, bytes, bytes], float], None]  # with its body, and the seconds of encoding


@dataclass(frozen=True)
class Decoded:
    delta: Delta
    seconds: float


@dataclass(frozen=True)
class _InFlight:
    id: int
    fragment: Fragment
    sent: Future[Delta | None]
    own_steps: int


@dataclass(frozen=True)
class Unsent:
    """What a worker has trained that no push has taken."""

    layout: Layout
    change: Tensor
    weights: dict[int | None, float]  # by fragment


class Replica:
    def __init__(self, weights: Weights, defers_buffers: bool = False) -> None:
        """If it `defers_buffers`, they take their updates only in `merge_buffers`."""
        self._defers_buffers = defers_buffers
        self.weights, layout = weights, weights.layout
        self.layout, self.fragments = layout, Fragments(layout.shapes)
        self.buffers = Buffers(layout)
        self.frozen, self.extra = FrozenWatch(layout), ExtraState(layout.model)
        self.version: int | None = None
        self.bookmark: Bookmark | None = None  # of that version
        self.edited: dict[int, int] = {}  # trained tensors, and the step of the script that edited each last
        self.frozen_digest = layout.frozen_digest()
        self._device = device = weights.device
        has_threads = device.type == "cpu" and layout.size >= _WEIGHTS_FOR_THREADS
        self._coding = TaskQueue("codecs", has_threads or transfer.runs_ahead(device))
        self.view = View(weights.read(), TaskQueue("passes", has_threads))
        self._stream = transfer.SideStream(device)
        self._rooms: deque[Tensor] = deque()  # for snapshots; fresh memory would cost a page fault for each 4 kB
        self._snapshots: list[Future[Tensor]] = []
        self._gradients: GradientSum | None = None
        self._in_flight: list[_InFlight] = []
        self._touched: set[int] = set()
        self._unpushed = dict.fromkeys((None, *range(len(self.fragments.parts))), 0.0)  # weight, by fragment
        self._last_weight = self._decay_due = 0.0
        self.has_own_steps = self._is_noisy = False

    # Training

    def before_step(self, gradients: Sequence[Tensor | None], drift_decay: float) -> None:
        """Workers that hold much back drift apart, and then each corrects the same error. So they are drawn together.

        A weight with no gradient, such as a rare token's, keeps its remainder: nothing would teach it that again.
        """
        self.await_snapshots()
        self.weights.copy_from_model()
        self._decay_due += drift_decay
        if self._decay_due < _DECAY_AT_ONCE:
            return
        share, self._decay_due = self._decay_due, 0.0
        for own, shared, gradient in zip(
            self.weights.pieces, self.layout.split(self.view.flat), gradients, strict=True
        ):
            if gradient is not None:
                own.lerp_(shared, gradient.to_dense().sign().to(own).abs_().nan_to_num_().mul_(share))
        self.weights.copy_to_model()

    def await_snapshots(self) -> None:
        """A forward and backward pass may overlap a snapshot, and a change of the weights may not."""
        while self._snapshots:
            self._snapshots.pop().result()

    def stepped(self, weight: float, gradients: Sequence[Tensor | None]) -> None:
        self.has_own_steps, self._gradients, self._last_weight = True, None, weight or self._last_weight
        self._touched.update(index for index, gradient in enumerate(gradients) if gradient is not None)
        for index in range(len(self.fragments.parts)):
            self._unpushed[index] += weight

    def accumulate(self, gradients: Sequence[Tensor | None], weight: float) -> None:
        self.weights.copy_from_model()
        if not self._unpushed[None]:
            self._touched = set() if self._gradients is None or not self._gradients.has_remainder else self._touched
        self._gradient_sum().add(gradients, weight)
        self._touched.update(index for index, gradient in enumerate(gradients) if gradient is not None)
        self._unpushed[None] += weight
        self._last_weight = weight

    # Pushes

    @property
    def has_remainder(self) -> bool:
        return self.has_own_steps or (self._gradients is not None and self._gradients.has_remainder)

    @property
    def own_steps_in_flight(self) -> int:
        return sum(push.own_steps for push in self._in_flight)

    def pushes_in_flight(self, fragment: Fragment) -> int:
        return sum(push.fragment is fragment for push in self._in_flight)

    def push(self, header: Push, codec: Codec, send: SendPush) -> None:
        """For the whole model, the summed gradient; for a part, weights minus view. `send` may run on another thread.

        Nothing that is not finite is sent: this or a later `check_pushes` raises NonFiniteError.
        """
        fragment, is_final = self.fragments.named(header.fragment), header.is_final
        began, weight = clock.now(), self._unpushed[fragment.index]
        weight, self._unpushed[fragment.index] = weight or (self._last_weight if is_final else 0.0), 0.0
        is_gradient = fragment is self.fragments.whole
        self._is_noisy |= not (is_gradient or codec.is_fine or codec.density < 1)  # it may not keep zeros
        untouched = self._untouched() if is_gradient or self._is_noisy else []
        edited, edits = self._take_edits(codec) if is_gradient else ([], b"")
        changed = self.buffers.snapshot() if fragment.stop == self.layout.size else lambda: ([], b"")
        header = msgspec.structs.replace(header, weight=weight, untouched=untouched, edited=edited)

        def finish(payload: bytes, since: float) -> None:
            buffers, buffer_bytes = changed()
            whole = msgspec.structs.replace(header, payload_bytes=len(payload), buffers=buffers, edit_bytes=len(edits))
            send(whole, (payload, buffer_bytes, edits), clock.now() - since)

        sent: Future[Delta | None] = Future()
        if is_gradient:
            finish(self._gradient_sum().encode(codec, is_final), began)
            sent.set_result(None)
        else:
            sent = self._push_change(fragment, codec, bool(weight), finish)
        self._in_flight.append(_InFlight(header.id, fragment, sent, header.own_batches))

    def check_pushes(self, wait: bool = False) -> None:
        """With `wait`, every push has been sent on returning."""
        for push in self._in_flight:
            if wait or push.sent.done():
                push.sent.result()

    def _push_change(
        self, fragment: Fragment, codec: Codec, counts: bool, finish: Callable[[bytes, float], None]
    ) -> Future[Delta | None]:
        """What the codec drops stays in the worker's own weights, so it needs no residual."""
        encoding = [push.sent for push in self._in_flight if not push.sent.done()]
        if len(encoding) >= _MOST_ROOMS and is_large(self.layout.size):
            wait(encoding[: 1 - _MOST_ROOMS])
        room = self._rooms.pop() if self._rooms else self._new_room()
        earlier = [push.sent for push in self._in_flight if push.fragment is fragment]
        snapshot = self.view.subtract_from(self.weights.parts(fragment.span), fragment, room)
        self._snapshots.append(snapshot)
        taken = transfer.Moment(self._device)

        def encode() -> Delta:
            change = snapshot.result()
            with self._stream.after(taken):
                began = clock.now()
                for on_its_way in filter(None, map(Future.result, earlier)):
                    on_its_way.add_to(change, -1.0)
                payload, sent = codec.encode_with_delta(change if counts else change.zero_(), fragment.shapes)
                finish(payload, began)
            self._stream.hand_over(sent.tensors)
            self._rooms.append(room)
            return sent

        return self._coding.submit(encode)

    def _untouched(self) -> list[int]:
        """Trained tensors that had no gradient. With steps of its own, also no change by other means."""
        idle = [index for index in range(len(self.layout.shapes)) if index not in self._touched]
        self._touched.update(self._unlike_view(idle) if self.has_own_steps else ())
        return [index for index in idle if index not in self._touched]

    def _unlike_view(self, indices: Sequence[int]) -> list[int]:
        shared = self.layout.split(self.view.flat) if indices else []
        return list(itertools.compress(indices, differ([(self.weights.pieces[i], shared[i]) for i in indices])))

    def _take_edits(self, codec: Codec) -> tuple[list[int], bytes]:
        """What forward passes did to the weights, as a clamp or an EMA does. The update will bring it back."""
        if not (edited := self._unlike_view(range(len(self.layout.shapes)))):
            return [], b""
        shared = self.layout.split(self.view.flat)
        edits = torch.cat([(self.weights.pieces[index] - shared[index]).reshape(-1) for index in edited])
        self._return_to_view(edited)
        fine = codec if codec.is_fine else parse_codec("int8")
        return edited, fine.encode(edits, tuple(self.layout.shapes[index] for index in edited))

    def _return_to_view(self, indices: Sequence[int]) -> None:
        shared = self.layout.split(self.view.flat)
        for index in indices:
            self.weights.pieces[index].copy_(shared[index])
        self.weights.copy_to_model(indices)

    def _new_room(self) -> Tensor:
        return torch.empty(max(part.size for part in self.fragments.parts), dtype=torch.float32, device=self._device)

    def _gradient_sum(self) -> GradientSum:
        self._gradients = self._gradients or GradientSum(self.layout, self._device)
        return self._gradients

    # Updates

    def start_decoding(self, update: Update, body: memoryview) -> Future[Decoded] | None:
        """Safe from any thread. None where `commit` does as well by itself."""
        if update.is_echo or update.edit_step is not None or not self._coding.has_thread:
            return None

        def decode_aside() -> Decoded:
            with self._stream.after():
                decoded = self._decode(update, body)
            self._stream.hand_over(decoded.delta.tensors)
            return decoded

        return self._coding.submit(decode_aside)

    def commit(self, update: Update, body: memoryview, decoded: Decoded | None = None) -> None:
        """`view.agrees` tells later whether the view then has the server's checksum."""
        buffers = self.layout.read_buffers(update.buffers, body[update.payload_bytes :])
        if update.edit_step is None:
            self._commit_change(update, body, decoded)
        else:
            self.edited |= dict.fromkeys(self._commit_edit(update, body), update.edit_step)
        self.buffers.update_view(buffers)
        if not self._defers_buffers:
            self.merge_buffers()
        self.version, self.bookmark = update.version, update.bookmark

    def take_edited(self) -> dict[int, int]:
        edited, self.edited = self.edited, {}
        return edited

    def merge_buffers(self, held: Collection[int] = ()) -> None:
        if not any(push.fragment.stop == self.layout.size for push in self._in_flight):
            self.buffers.merge(held)

    def _commit_edit(self, update: Update, body: memoryview) -> list[int]:
        """The server adds the pushes in flight after the edit, so they are no part of what it changes here."""
        edit = DecodedEdit(body[: update.payload_bytes], self.layout)
        self.await_snapshots()
        self.view.change(lambda flat: edit.apply(self.layout.split(flat)), update.checksum)
        in_flight = self.layout.split(self._add_in_flight(torch.zeros_like(self.view.flat), 1.0))
        for index in edit.indices:
            self.weights.pieces[index].sub_(in_flight[index])
        edit.apply(self.weights.pieces)
        for index in edit.indices:
            self.weights.pieces[index].add_(in_flight[index])
        self.weights.copy_to_model(edit.indices)
        return edit.indices

    def _add_in_flight(self, vector: Tensor, sign: float) -> Tensor:
        for push in self._in_flight:
            if sent := push.sent.result():
                sent.add_to(vector[push.fragment.span], sign)
        return vector

    def _commit_change(self, update: Update, body: memoryview, decoded: Decoded | None) -> None:
        fragment = self.fragments.named(update.fragment)
        settled = [push for push in self._in_flight if push.fragment is fragment and push.id <= update.included]
        self._in_flight = [push for push in self._in_flight if push not in settled]
        sent = [delta for push in settled if (delta := push.sent.result())]
        if update.is_echo and sent and settled[-1].id == update.included:
            delta, terms = sent.pop(), []  # its own weights hold that change already
        else:
            delta = (decoded or self._decode(update, body)).delta
            terms = [(delta, 1.0)]
        untouched = self._untouched() if self._is_noisy and self.has_own_steps else []
        self.view.add(delta, fragment, update.checksum)
        if terms := terms + [(taken_back, -1.0) for taken_back in sent]:
            self.await_snapshots()
            add_all_to_parts(terms, self.weights.parts(fragment.span))
            self.weights.copy_to_model(self.weights.indices_in(fragment.span))
        if untouched:  # the server has left out the noise that the codec put there
            self.await_snapshots()
            self._return_to_view(untouched)
        if update.kept < 1 and self.has_own_steps:
            self._shrink_remainder(fragment, update.kept)

    def _shrink_remainder(self, fragment: Fragment, kept: float) -> None:
        self.await_snapshots()
        parts, sent = self.weights.parts(fragment.span), self.view.flat[fragment.span].clone()
        for push in self._in_flight:
            if push.fragment is fragment and (delta := push.sent.result()):
                delta.add_to(sent)
        for own, shared in zip(parts, sent.split([part.numel() for part in parts]), strict=True):
            own.lerp_(shared.view(own.shape).to(own), 1 - kept)
        self.weights.copy_to_model(self.weights.indices_in(fragment.span))

    def _decode(self, update: Update, body: memoryview) -> Decoded:
        if update.payload_bytes > len(body):
            raise PeerError("an update is shorter than it says")
        began, shapes = clock.now(), self.fragments.named(update.fragment).shapes
        return Decoded(decode(body[: update.payload_bytes], shapes, self._device), clock.now() - began)

    def last_digits(self) -> list[Tensor]:
        """For each fp64 tensor, after a flush: what it has beyond the fp32 sum of the view and the pushes."""
        wide = [index for index, entry in enumerate(self.layout.trained) if entry.dtype == "float64"]
        known = self.layout.split(self._add_in_flight(self.view.flat.clone(), 1.0)) if wide else []
        owned = [self.weights.parameters[index].data for index in wide]
        rests = [self.weights.pieces[index].double() - known[index] for index in wide]
        return [own - own.float() + rest.to(own.device) for own, rest in zip(owned, rests, strict=True)]

    # Starting over

    def take_version(self, version: int | None) -> None:
        """What the server says that the view is. None until a pull."""
        self.version = version

    def unsent(self) -> Unsent:
        change = self._add_in_flight(self.weights.read().sub_(self.view.flat), -1.0)
        return Unsent(self.layout, change, dict(self._unpushed))

    def take_up(self, unsent: Unsent) -> None:
        """After a restart, on whichever view there is by then."""
        self.weights.write(unsent.change.add_(self.view.flat))
        self._unpushed, self.has_own_steps = unsent.weights, bool(self._last_weight)

    def restart(self) -> None:
        """Back to the view."""
        wait([push.sent for push in self._in_flight])
        self.await_snapshots()
        self.weights.write(self.view.flat)
        self.buffers.restart()
        self._gradients, self._in_flight, self._touched, self.has_own_steps = None, [], set(), False
        self._unpushed = dict.fromkeys(self._unpushed, 0.0)

    def buffers_digest(self) -> str:
        return digest(self.buffers.view)

    def differing(self, contents: memoryview) -> list[int]:
        """The tensors to pull, given a digest of each."""
        if len(contents) != DIGEST_BYTES * len(self.layout.pulled):
            raise PeerError("a pull's contents do not fit the model's tensors")
        held = self._pulled_tensors()
        pairs = zip(held, digests(held.values()), strict=True)
        return [i for i, own in pairs if own != contents[i * DIGEST_BYTES : (i + 1) * DIGEST_BYTES]]

    @torch.no_grad()
    def load(self, pull: Pull, body: memoryview) -> bool:
        """False if that was the pull's last part, and the view does not have the server's checksum."""
        layout, held = self.layout, self._pulled_tensors()
        if not held.keys() >= set(pull.tensors):
            raise PeerError("a pull names a tensor that the model does not have")
        if len(body) != sum(layout.pulled[index].nbytes for index in pull.tensors):
            raise PeerError("a pull's size does not fit the model's tensors")
        for index in pull.tensors:  # one by one, since together they may fill the memory
            entry = layout.pulled[index]
            copy_into(held[index], read_tensors([entry], body[: entry.nbytes])[0])
            if entry.kind == "frozen":
                layout.note_written(entry)
                self.frozen_digest = ""
            body = body[entry.nbytes :]
        if pull.bytes_left:
            return True
        if not self.frozen_digest:
            self.frozen_digest = layout.frozen_digest()
            self.frozen.reset()
        self.restart()
        self.bookmark = None
        self.version = pull.version if self.view.checksum() == pull.checksum else None
        return self.version is not None

    def _pulled_tensors(self) -> dict[int, Tensor]:
        """By their place in the layout's `pulled`."""
        layout, following = self.layout, set(self.layout.following)
        tensors = [*layout.pieces_of(self.view.flat), *self.buffers.view, *layout.tensors(layout.frozen)]
        return {i: tensors[i] for i, entry in enumerate(layout.pulled) if entry.kind != "frozen" or entry in following}
