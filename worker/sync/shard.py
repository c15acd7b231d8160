"""The trained weights that one process holds, its view of them, and its pushes in flight.

A process holds them all, unless it is a rank under FSDP2. `layout` and `fragments` are the run's in either case.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.compression.codec import Codec
from gradwire.compression.delta import Delta
from gradwire.compression.registry import decode
from gradwire.core import clock
from gradwire.core.model.edits import DecodedEdit
from gradwire.core.model.fragments import Fragment, Fragments
from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import Weights
from gradwire.core.tensors import transfer
from gradwire.core.tensors.checksum import Checksum
from gradwire.core.tensors.devices import has_ample_room
from gradwire.core.tensors.heap import give_back_freed_memory
from gradwire.core.tensors.raw import Buffer, differ, from_raw_bytes
from gradwire.core.tensors.spool import Chunk, Spool, bytes_in, is_large, scratch_folder
from gradwire.core.tensors.vector import Vector, new_vector
from gradwire.worker.sync.adding import add_all_to_parts
from gradwire.worker.sync.task_queue import TaskQueue
from gradwire.worker.sync.view import View

_MOST_ROOMS = 2  # snapshots of a large model that wait to be encoded
_WEIGHTS_FOR_THREADS = 1 << 21  # on the CPU; below this, handing over costs about as much as the work
_UPDATES_TO_TIDY = 4
_READ_AT_ONCE = 1 << 20  # weights of a view that is on disk

Finish = Callable[[Chunk, float], None]  # gets a push's payload, and the time at which its encoding began


@dataclass(frozen=True)
class Decoded:
    delta: Delta
    seconds: float
    stream: transfer.SideStream  # the shard has another once it has moved


@dataclass(frozen=True)
class InFlight:
    id: int
    fragment: Fragment
    sent: Future[Callable[[], Delta] | None]  # what it has taken of this shard's change; a gradient takes nothing
    own_steps: int


class Shard:
    def __init__(self, weights: Weights, layout: Layout | None = None) -> None:
        """Give the run's `layout` if the weights are only a part of it. The ranks of a group work without threads."""
        self.weights, self.layout, device, size = weights, layout or weights.layout, weights.device, weights.layout.size
        self.fragments, self.in_flight = Fragments(self.layout.shapes), list[InFlight]()
        self._may_use_threads, self._checksum = not layout, Checksum(self.layout.size, device)
        self._parts = [self._own_fragment(part) for part in self.fragments.parts]
        passes = self._set_up(saves_memory=is_large(self.layout.size) and not has_ample_room(device, size))
        self.view = View(self._new_vector(), self._parts, self._sum_up, passes)
        for index, piece in enumerate(weights.pieces):
            self.view.write(weights.layout.span_of(index), piece.view(-1))
        self._snapshots: list[Future[Tensor]] = []
        self._unsent: Vector | None = None

    def _set_up(self, saves_memory: bool) -> TaskQueue:
        """For the weights' device. It gives the queue for the view's passes."""
        device, threads = self.weights.device, self._may_use_threads
        has_threads = threads and device.type == "cpu" and self.weights.layout.size >= _WEIGHTS_FOR_THREADS
        self._coding = TaskQueue("codecs", has_threads or (threads and transfer.runs_ahead(device)))
        self._saves_memory, self._stream = saves_memory, transfer.SideStream(device)
        self._rooms: deque[Tensor] = deque()  # for snapshots; fresh memory would cost a page fault for each 4 kB
        return TaskQueue("passes", has_threads)

    # Training

    def await_snapshots(self) -> None:
        """A forward and backward pass may overlap a snapshot, and a change of the weights may not."""
        while self._snapshots:
            self._snapshots.pop().result()

    def take_step(self, gradients: Sequence[Tensor | None], drawn: float) -> None:
        """Weights that have a gradient are also `drawn` towards the view, by that share."""
        self.await_snapshots()
        if not self.in_flight and self.weights.settle():
            passes = self._set_up(saves_memory=False)
            self.view.move(self._new_vector(), passes)
            self._checksum = self._checksum.moved_to(self.weights.device)
        self.weights.copy_from_model()
        if not drawn:
            return
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                flat = gradient.to_dense().reshape(-1)
                for span, own, shared in self._beside_view(index):
                    own.lerp_(shared, flat[span].sign().to(own).abs_().nan_to_num_().mul_(drawn))
        self.weights.copy_to_model()

    def unlike_view(self, indices: Sequence[int]) -> list[int]:
        return differ((index, own, shared) for index in indices for _, own, shared in self._beside_view(index))

    def change_of(self, indices: Iterable[int]) -> Tensor:
        return torch.cat([own - shared for index in indices for _, own, shared in self._beside_view(index)])

    def return_to_view(self, indices: Sequence[int]) -> None:
        self.await_snapshots()
        for index in indices:
            for _, own, shared in self._beside_view(index):
                own.copy_(shared)
        self.weights.copy_to_model(indices)

    # Pushes

    def push(self, number: int, fragment: Fragment, codec: Codec, counts: bool, own_steps: int, finish: Finish) -> None:
        """What the codec drops stays in the worker's own weights, so it needs no residual."""
        encoding = [push.sent for push in self.in_flight if not push.sent.done()]
        if len(encoding) >= _MOST_ROOMS and self._saves_memory:
            wait(encoding[: 1 - _MOST_ROOMS])
        room, own = self._rooms.pop() if self._rooms else self._new_room(), self._own_fragment(fragment)
        earlier = [push for push in self.in_flight if push.fragment is fragment]
        snapshot = self.view.subtract_from(self.weights.parts(own.span), own, room)
        self._snapshots.append(snapshot)
        taken = transfer.Moment(self.weights.device)

        def encode() -> Callable[[], Delta]:
            change = snapshot.result()
            with self._stream.after(taken):
                began = clock.now()
                for on_its_way in _sent_by(earlier):
                    on_its_way.add_to(change, -1.0)
                payload, sent = self._encode(change if counts else change.zero_(), fragment, codec)
                is_bulky = self._saves_memory and len(payload) > fragment.size // 4
                finish(kept := Spool(scratch_folder).put(payload) if is_bulky else payload, began)
            self._rooms.append(room)
            if self._saves_memory or sent is None:  # decoded, it is ten times as large
                return lambda: self._decode(bytes_in(kept), fragment)
            self._stream.hand_over(sent.tensors)
            return lambda: sent

        self.in_flight.append(InFlight(number, fragment, self._coding.submit(encode), own_steps))

    def note_gradient_push(self, number: int, own_steps: int) -> None:
        self.in_flight.append(push := InFlight(number, self.fragments.whole, Future(), own_steps))
        push.sent.set_result(None)

    # Updates

    def start_decoding(self, payload: Buffer, index: int | None) -> Future[Decoded] | None:
        """Safe from any thread. None where `commit` does as well by itself."""
        stream = self._stream

        def decode_aside() -> Decoded:
            with stream.after():
                began, delta = clock.now(), self._decode(payload, self.fragments.named(index))
                decoded = Decoded(delta, clock.now() - began, stream)
            stream.hand_over(delta.tensors)
            return decoded

        return self._coding.submit(decode_aside) if self._coding.has_thread else None

    def commit(
        self,
        payload: Buffer,
        index: int | None,
        included: int,
        is_echo: bool,
        sums: int,
        decoded: Decoded | None = None,
    ) -> None:
        """An update of one fragment, after which the view has the checksum `sums`."""
        fragment = self.fragments.named(index)
        settled = [push for push in self.in_flight if push.fragment is fragment and push.id <= included]
        self.in_flight = [push for push in self.in_flight if push not in settled]
        sent, own = list(_sent_by(settled)), self._own_fragment(fragment)
        if is_echo and sent and settled[-1].id == included:
            delta, terms = sent.pop(), []  # its own weights hold that change already
        else:
            delta = decoded.delta if decoded and decoded.stream is self._stream else self._decode(payload, fragment)
            terms = [(delta, 1.0)]
        self.view.add(delta, own, sums)
        if terms := terms + [(taken_back, -1.0) for taken_back in sent]:
            self.await_snapshots()
            add_all_to_parts(terms, self.weights.parts(own.span))
            self.weights.copy_to_model(self.layout.indices_in(fragment.span))
        if self._saves_memory and fragment.index is not None and not fragment.index % _UPDATES_TO_TIDY:
            give_back_freed_memory()

    def commit_edit(self, payload: Buffer, sums: int) -> list[int]:
        """The server adds the pushes in flight after the edit, so they are no part of what it changes here."""
        edit, spans = DecodedEdit(payload, self.layout), self.weights.layout.span_of
        changes = [(index, functools.partial(self._apply, edit, index)) for index in edit.indices]
        self.await_snapshots()
        self.view.change([(spans(index), change) for index, change in changes], sums)
        self._add_in_flight(edit.indices, -1.0)
        for index, change in changes:
            change(self.weights.pieces[index].view(-1))
        self._add_in_flight(edit.indices, 1.0)
        self.weights.copy_to_model(edit.indices)
        return edit.indices

    def shrink_remainder(self, index: int | None, kept: float) -> None:
        self.await_snapshots()
        fragment = self.fragments.named(index)
        for part in self._parts if index is None else [self._own_fragment(fragment)]:
            known = self._with_pushes(self.view.read(part.span).clone(), part, 1.0)
            for own, shared in self._beside(part, known):
                own.lerp_(shared, 1 - kept)
        self.weights.copy_to_model(self.layout.indices_in(fragment.span))

    def last_digits(self, index: int) -> Tensor:
        """Of an fp64 tensor, after a flush: what it has beyond the fp32 sum of the view and the pushes."""
        span, own = self.weights.layout.span_of(index), self.weights.parameters[index].data
        known = [
            self._with_pushes(self.view.read(part.span).clone(), part, 1.0)[inside]
            for part in self._parts
            for inside in self.weights.layout.spans_within([index], part.span)
        ]
        rest = self.weights.pieces[index].double() - torch.cat(known or [self.view.read(span)]).view(own.shape)
        return own - own.float() + rest.to(own.device)

    # Starting over

    def read_view(self, start: int, stop: int) -> Tensor:
        return self.view.read(slice(start, stop))

    def write_view(self, start: int, stop: int, data: Buffer) -> None:
        self.view.write(slice(start, stop), from_raw_bytes(data, torch.float32, [stop - start]))

    def checksum(self) -> int:
        return self.view.checksum()

    def keep_unsent(self) -> None:
        """What it has trained that no push has taken."""
        self._unsent = self._new_vector()
        for part in self._parts:
            change = torch.cat(self.weights.parts(part.span)).sub_(self.view.read(part.span))
            self._unsent.write(part.span, self._with_pushes(change, part, -1.0))

    def take_up_unsent(self) -> None:
        """After a restart, on whichever view there is by then."""
        unsent, self._unsent = self._unsent, None
        assert unsent
        self._set_weights(lambda span: unsent.read(span) + self.view.read(span))

    def restart(self) -> None:
        """Back to the view."""
        wait([push.sent for push in self.in_flight])
        self.await_snapshots()
        self._set_weights(self.view.read)
        self.in_flight = []

    # A rank under FSDP2 has its own way with these

    def _own_fragment(self, fragment: Fragment) -> Fragment:
        return fragment

    def _encode(self, change: Tensor, fragment: Fragment, codec: Codec) -> tuple[bytes, Delta | None]:
        return codec.encode_with_delta(change, fragment.shapes)

    def _decode(self, payload: Buffer, fragment: Fragment) -> Delta:
        return decode(payload, fragment.shapes, self.weights.device)

    def _sum_up(self, values: Tensor, part: Fragment) -> transfer.Readback:
        return self._checksum.refresh(values, part.start)

    def _apply(self, edit: DecodedEdit, index: int, values: Tensor) -> None:
        edit.apply_to(index, values)

    # Passes

    def _beside_view(self, index: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Spans of a trained tensor, each with its own values and the view's."""
        own, start = self.weights.pieces[index].view(-1), self.weights.layout.starts[index]
        for low in range(0, len(own), length := _READ_AT_ONCE if self._saves_memory else len(own) + 1):
            high = min(low + length, len(own))
            yield slice(low, high), own[low:high], self.view.read(slice(start + low, start + high))

    def _beside(self, part: Fragment, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        own = self.weights.parts(part.span)
        return zip(own, values.split([len(each) for each in own]), strict=True)

    def _set_weights(self, values_in: Callable[[slice], Tensor]) -> None:
        for part in self._parts:
            for own, values in self._beside(part, values_in(part.span)):
                own.copy_(values)
        self.weights.copy_to_model()

    def _with_pushes(self, values: Tensor, part: Fragment, sign: float) -> Tensor:
        for sent in _sent_by([push for push in self.in_flight if push.fragment.index == part.index]):
            sent.add_to(values, sign)
        return values

    def _add_in_flight(self, indices: Sequence[int], sign: float) -> None:
        """To these tensors alone."""
        for part in self._parts:
            if spans := self.weights.layout.spans_within(indices, part.span):
                sent = self._with_pushes(self.weights.pieces[0].new_zeros(part.size), part, 1.0)
                for span in spans:
                    (own,) = self.weights.parts(slice(part.start + span.start, part.start + span.stop))
                    own.add_(sent[span], alpha=sign)

    def _new_vector(self) -> Vector:
        return new_vector(self.weights.layout.size, self.weights.device, scratch_folder if self._saves_memory else None)

    def _new_room(self) -> Tensor:
        return torch.empty(max(part.size for part in self._parts), dtype=torch.float32, device=self.weights.device)


def _sent_by(pushes: Iterable[InFlight]) -> Iterator[Delta]:
    return (sent() for push in pushes if (sent := push.sent.result()))
