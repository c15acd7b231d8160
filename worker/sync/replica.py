"""A worker's copy of the model: what each push says, and what each update and pull changes.

Whoever trains calls `before_step` and `stepped` around each optimizer step, or `accumulate` in place of one.
`push` takes a snapshot and encodes it in the background. `commit` applies an update, between two steps.
The arithmetic on the trained weights is the shard's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from gradwire.compression.codec import Codec
from gradwire.compression.registry import parse_codec
from gradwire.core import clock
from gradwire.core.errors import PeerError
from gradwire.core.model.extra_state import ExtraState
from gradwire.core.model.fragments import Fragment
from gradwire.core.model.frozen import FrozenWatch
from gradwire.core.model.layout import Layout, read_tensors
from gradwire.core.tensors.raw import DIGEST_BYTES, copy_into, digest, digests
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol.messages import Bookmark, Pull, Push, Update
from gradwire.worker.sync.buffers import Buffers
from gradwire.worker.sync.gradients import GradientSum
from gradwire.worker.sync.shard import Decoded, Shard

_DECAY_AT_ONCE = 0.1  # so that its passes are made only every so many steps

SendPush = Callable[[Push, tuple[Chunk, bytes, bytes], float], None]  # with its body, and the seconds of encoding


@dataclass(frozen=True)
class Unsent:
    """What a worker has trained that no push has taken. Its shard keeps the change itself."""

    layout: Layout
    weights: dict[int | None, float]  # by fragment


class Replica:
    def __init__(self, shard: Shard, defers_buffers: bool = False) -> None:
        """If it `defers_buffers`, they take their updates only in `merge_buffers`."""
        self._defers_buffers = defers_buffers
        self.shard, self.weights, layout = shard, shard.weights, shard.layout
        self.layout, self.fragments = layout, shard.fragments
        self.buffers = Buffers(layout)
        self.frozen, self.extra = FrozenWatch(layout), ExtraState(layout.model)
        self.version: int | None = None
        self.bookmark: Bookmark | None = None  # of that version
        self.edited: dict[int, int] = {}  # trained tensors, and the step of the script that edited each last
        self.frozen_digest = layout.frozen_digest()
        self._gradients: GradientSum | None = None
        self._touched: set[int] = set()
        self._unpushed = dict.fromkeys((None, *range(len(self.fragments.parts))), 0.0)  # weight, by fragment
        self._last_weight = self._decay_due = 0.0
        self._piece_edges = list(itertools.accumulate((entry.size for entry in layout.view_pieces), initial=0))
        self.has_own_steps = self._is_noisy = False

    # Training

    def before_step(self, gradients: Sequence[Tensor | None], drift_decay: float) -> None:
        """Workers that hold much back drift apart, and then each corrects the same error. So they are drawn together.

        A weight with no gradient, such as a rare token's, keeps its remainder: nothing would teach it that again.
        """
        due = self._decay_due + drift_decay
        drawn, self._decay_due = (0.0, due) if due < _DECAY_AT_ONCE else (due, 0.0)
        self.shard.take_step(gradients, drawn)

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
        return sum(push.own_steps for push in self.shard.in_flight)

    def pushes_in_flight(self, fragment: Fragment) -> int:
        return sum(push.fragment is fragment for push in self.shard.in_flight)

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

        def finish(payload: Chunk, since: float) -> None:
            buffers, buffer_bytes = changed()
            whole = msgspec.structs.replace(header, payload_bytes=len(payload), buffers=buffers, edit_bytes=len(edits))
            send(whole, (payload, buffer_bytes, edits), clock.now() - since)

        if is_gradient:
            finish(self._gradient_sum().encode(codec, is_final), began)
            self.shard.note_gradient_push(header.id, header.own_batches)
        else:
            self.shard.push(header.id, fragment, codec, bool(weight), header.own_batches, finish)

    def check_pushes(self, wait: bool = False) -> None:
        """With `wait`, every push has been sent on returning."""
        for push in self.shard.in_flight:
            if wait or push.sent.done():
                push.sent.result()

    def last_digits(self) -> list[Tensor]:
        return [self.shard.last_digits(i) for i, entry in enumerate(self.layout.trained) if entry.dtype == "float64"]

    def _untouched(self) -> list[int]:
        """Trained tensors that had no gradient. With steps of its own, also no change by other means."""
        idle = [index for index in range(len(self.layout.shapes)) if index not in self._touched]
        self._touched.update(self.shard.unlike_view(idle) if idle and self.has_own_steps else ())
        return [index for index in idle if index not in self._touched]

    def _take_edits(self, codec: Codec) -> tuple[list[int], bytes]:
        """What forward passes did to the weights, as a clamp or an EMA does. The update will bring it back."""
        if not (edited := self.shard.unlike_view(range(len(self.layout.shapes)))):
            return [], b""
        edits = self.shard.change_of(edited)
        self.shard.return_to_view(edited)
        fine = codec if codec.is_fine else parse_codec("int8")
        return edited, fine.encode(edits, tuple(self.layout.shapes[index] for index in edited))

    def _gradient_sum(self) -> GradientSum:
        self._gradients = self._gradients or GradientSum(self.layout, self.weights.device)
        return self._gradients

    # Updates

    def start_decoding(self, update: Update, body: memoryview) -> Future[Decoded] | None:
        """Safe from any thread. None where `commit` does as well by itself."""
        if update.is_echo or update.edit_step is not None:
            return None
        return self.shard.start_decoding(body[: update.payload_bytes], update.fragment)

    def commit(self, update: Update, body: memoryview, decoded: Decoded | None = None) -> None:
        """The view's `agrees` tells later whether it then has the server's checksum."""
        payload = body[: update.payload_bytes]
        buffers = self.layout.read_buffers(update.buffers, body[update.payload_bytes :])
        if update.edit_step is None:
            self._commit_change(update, payload, decoded)
        else:
            self.edited |= dict.fromkeys(self.shard.commit_edit(payload, update.checksum), update.edit_step)
        self.buffers.update_view(buffers)
        if not self._defers_buffers:
            self.merge_buffers()
        self.version, self.bookmark = update.version, update.bookmark

    def take_edited(self) -> dict[int, int]:
        edited, self.edited = self.edited, {}
        return edited

    def merge_buffers(self, held: Collection[int] = ()) -> None:
        if not any(push.fragment.stop == self.layout.size for push in self.shard.in_flight):
            self.buffers.merge(held)

    def _commit_change(self, update: Update, payload: memoryview, decoded: Decoded | None) -> None:
        untouched = self._untouched() if self._is_noisy and self.has_own_steps else []
        self.shard.commit(payload, update.fragment, update.included, update.is_echo, update.checksum, decoded=decoded)
        if untouched:  # the server has left out the noise that the codec put there
            self.shard.return_to_view(untouched)
        if update.kept < 1 and self.has_own_steps:
            self.shard.shrink_remainder(update.fragment, update.kept)

    # Starting over

    def take_version(self, version: int | None) -> None:
        """What the server says that the view is. None until a pull."""
        self.version = version

    def unsent(self) -> Unsent:
        self.shard.keep_unsent()
        return Unsent(self.layout, dict(self._unpushed))

    def take_up(self, unsent: Unsent) -> None:
        """After a restart, on whichever view there is by then."""
        self.shard.take_up_unsent()
        self._unpushed, self.has_own_steps = unsent.weights, bool(self._last_weight)

    def restart(self) -> None:
        """Back to the view."""
        self.shard.restart()
        self.buffers.restart()
        self._gradients, self._touched, self.has_own_steps = None, set(), False
        self._unpushed = dict.fromkeys(self._unpushed, 0.0)

    def view_pieces(self) -> Iterator[Tensor]:
        """One for each of the layout's, read when its turn comes."""
        return itertools.starmap(self.shard.read_view, itertools.pairwise(self._piece_edges))

    def buffers_digest(self) -> str:
        return digest(self.buffers.view)

    def differing(self, contents: memoryview) -> list[int]:
        """The tensors to pull, given a digest of each."""
        if len(contents) != DIGEST_BYTES * len(self.layout.pulled):
            raise PeerError("a pull's contents do not fit the model's tensors")
        others = self._pulled_beside_view()
        pairs = [*enumerate(digests(self.view_pieces())), *zip(others, digests(others.values()), strict=True)]
        return [i for i, own in pairs if own != contents[i * DIGEST_BYTES : (i + 1) * DIGEST_BYTES]]

    @torch.no_grad()
    def load(self, pull: Pull, body: memoryview) -> bool:
        """False if that was the pull's last part, and the view does not have the server's checksum."""
        layout, others, edges = self.layout, self._pulled_beside_view(), self._piece_edges
        if not all(index < len(layout.view_pieces) or index in others for index in pull.tensors):
            raise PeerError("a pull names a tensor that the model does not have")
        if len(body) != sum(layout.pulled[index].nbytes for index in pull.tensors):
            raise PeerError("a pull's size does not fit the model's tensors")
        for index in pull.tensors:  # one by one, since together they may fill the memory
            entry = layout.pulled[index]
            data, body = body[: entry.nbytes], body[entry.nbytes :]
            if index not in others:
                self.shard.write_view(edges[index], edges[index + 1], data)
                continue
            copy_into(others[index], read_tensors([entry], data)[0])
            if entry.kind == "frozen":
                layout.note_written(entry)
                self.frozen_digest = ""
        if pull.bytes_left:
            return True
        if not self.frozen_digest:
            self.frozen_digest = layout.frozen_digest()
            self.frozen.reset()
        self.restart()
        self.bookmark = None
        self.version = pull.version if self.shard.checksum() == pull.checksum else None
        return self.version is not None

    def _pulled_beside_view(self) -> dict[int, Tensor]:
        """By their place in the layout's `pulled`."""
        layout, following = self.layout, set(self.layout.following)
        tensors = zip(layout.buffers + layout.frozen, self.buffers.view + layout.tensors(layout.frozen), strict=True)
        return {
            index: tensor
            for index, (entry, tensor) in enumerate(tensors, len(layout.view_pieces))
            if entry.kind != "frozen" or entry in following
        }
