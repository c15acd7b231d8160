"""Under FSDP2, each rank has a mirror and a view of its own shard, and compresses that. The leader directs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import msgspec
import torch
from torch import Tensor, nn

from gradwire.compression import shards
from gradwire.compression.codec import Codec, NonFiniteError
from gradwire.compression.delta import Delta
from gradwire.compression.registry import parse_codec
from gradwire.core.model.edits import DecodedEdit
from gradwire.core.model.fragments import Fragment, shapes_within
from gradwire.core.model.layout import Layout
from gradwire.core.model.stand_in import stand_in
from gradwire.core.tensors.checksum import BLOCK
from gradwire.core.tensors.raw import Buffer, from_raw_bytes
from gradwire.core.tensors.transfer import Readback
from gradwire.worker.script.group.calls import Calls, on_every_rank
from gradwire.worker.script.group.placement import Placement, local
from gradwire.worker.script.group.ranks import reshard
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.sync.shard import Finish, Shard

_SUMMED_AT_ONCE = 64 * BLOCK


class RankMirror(Mirror):
    """Its parameters are plain tensors that share the memory of this rank's shards."""

    role = "mirror"

    def __init__(
        self, model: nn.Module, run: Layout, sharded: Sequence[Tensor], optimizers: Optimizers, calls: Calls
    ) -> None:
        self.calls, self.sharded, self.placement = calls, sharded, Placement(run, sharded, calls.ranks)
        self._model, self._run, parts = model, run, list(map(local, sharded))
        entries = [
            msgspec.structs.replace(entry, kind="frozen", shape=tuple(part.shape))
            for entry, part in zip(run.trained, parts, strict=True)
        ]
        own = Layout(stand_in(entries, parts), {entry.name: True for entry in entries}, may_be_empty=True)
        super().__init__(own, optimizers)
        calls.add(self)

    take = on_every_rank(Mirror.take)
    overrule = on_every_rank(Mirror.overrule)

    def land(self, held: Collection[int] = ()) -> None:
        self.land_shards(held) if self.has_updates else None

    @on_every_rank
    def land_shards(self, held: Collection[int]) -> None:
        reshard(self._model)
        self.find_parameters()
        super().land(held)

    @on_every_rank
    def changed(self) -> list[int]:
        own = set(super().changed())
        counts = self.calls.ranks.sum([int(index in own) for index in range(len(self.pieces))])
        return [index for index, count in enumerate(counts) if count]

    @on_every_rank
    def then_and_now(self, index: int) -> tuple[Tensor, Tensor]:
        then, now = (self.whole(index, each) for each in super().then_and_now(index))
        return then, now

    def whole(self, index: int, own: Tensor) -> Tensor:
        return self.placement.gather(own, self._run.span_of(index)).view(self._run.shapes[index])

    def gradients(self, moved: Collection[int]) -> list[Tensor | None]:
        return [local(each.grad) if id(each) in moved and each.grad is not None else None for each in self.sharded]

    def find_parameters(self) -> None:
        """FSDP2 moves a shard when it pads it anew, as after a load."""
        for parameter, sharded in zip(self.parameters, self.sharded, strict=True):
            parameter.data = local(sharded)

    def _is_hidden(self, index: int) -> bool:
        return self._optimizers.hides(self.sharded[index])

    def _copies_of(self, index: int) -> list[Tensor]:
        return list(map(local, self._optimizers.copies_of(self.sharded[index])))


class RankShard(Shard):
    role = "shard"

    def __init__(self, mirror: RankMirror, run: Layout) -> None:
        self.calls, self._mirror, self._placement = mirror.calls, mirror, mirror.placement
        super().__init__(mirror, run)
        self.calls.add(self)

    return_to_view = on_every_rank(Shard.return_to_view)
    commit = on_every_rank(Shard.commit)
    commit_edit = on_every_rank(Shard.commit_edit)
    shrink_remainder = on_every_rank(Shard.shrink_remainder)
    checksum = on_every_rank(Shard.checksum)
    keep_unsent = on_every_rank(Shard.keep_unsent)
    take_up_unsent = on_every_rank(Shard.take_up_unsent)
    restart = on_every_rank(Shard.restart)

    def take_step(self, gradients: Sequence[Tensor | None], drawn: float) -> None:
        self.take_shards_step([index for index, each in enumerate(gradients) if drawn and each is not None], drawn)

    @on_every_rank
    def take_shards_step(self, moved: list[int], drawn: float) -> None:
        super().take_step(self._mirror.gradients({id(self._mirror.sharded[index]) for index in moved}), drawn)
        if not self.calls.ranks.is_leader:  # which has the same checksums, and acts on them
            self.view.agrees()

    @on_every_rank
    def unlike_view(self, indices: Sequence[int]) -> list[int]:
        own = set(super().unlike_view(indices))
        counts = self.calls.ranks.sum([int(index in own) for index in indices])
        return [index for index, count in zip(indices, counts, strict=True) if count]

    def push(self, number: int, fragment: Fragment, codec: Codec, counts: bool, own_steps: int, finish: Finish) -> None:
        self.push_shards(number, fragment.index, codec.spec, counts, own_steps, finish=finish)

    @on_every_rank
    def push_shards(
        self, number: int, index: int | None, codec: str, counts: bool, own_steps: int, finish: Finish = lambda *_: None
    ) -> None:
        super().push(number, self.fragments.named(index), parse_codec(codec), counts, own_steps, finish)

    @on_every_rank
    def last_digits(self, index: int) -> Tensor:
        return self._mirror.whole(index, super().last_digits(index))

    @on_every_rank
    def read_view(self, start: int, stop: int) -> Tensor:
        span = slice(start, stop)
        return self._placement.gather(self.view.read(self._placement.held.span_in_part(span)), span)

    @on_every_rank
    def write_view(self, start: int, stop: int, data: Buffer) -> None:
        span, held = slice(start, stop), self._placement.held
        values = held.within(span).take(from_raw_bytes(data, torch.float32, [stop - start]))
        self.view.write(held.span_in_part(span), values)

    def _own_fragment(self, fragment: Fragment) -> Fragment:
        span = self._placement.held.span_in_part(fragment.span)
        return Fragment(fragment.index, span.start, span.stop, ())

    def _encode(self, change: Tensor, fragment: Fragment, codec: Codec) -> tuple[bytes, Delta | None]:
        placement, span = self._placement, fragment.span
        own, values = placement.spoken.span_in_part(span), placement.spoken_part(change, span)
        shapes, shard = shapes_within(placement.spoken_shapes, own.start, own.stop), b""
        try:
            if len(values):
                shard = shards.encode_shard(placement.spoken.within(span), shapes, codec.encode(values, shapes))
            is_finite = True
        except NonFiniteError:
            is_finite = False
        if self.calls.ranks.sum([int(not is_finite)])[0]:
            raise NonFiniteError
        return shards.join_shards(list(filter(None, self.calls.ranks.from_all(shard))), fragment.size), None

    def _decode(self, payload: Buffer, fragment: Fragment) -> Delta:
        return shards.part_of(super()._decode(payload, fragment), self._placement.held.within(fragment.span))

    def _sum_up(self, values: Tensor, part: Fragment) -> Readback:
        """A block's sums add up over the ranks."""
        whole, placement = self.fragments.named(part.index), self._placement
        sums = self._checksum.no_sums(whole.size)
        for start in range(whole.start, whole.stop, _SUMMED_AT_ONCE):
            span = slice(start, min(start + _SUMMED_AT_ONCE, whole.stop))
            if (own := placement.held.span_in_part(span)).start < own.stop:
                padded = placement.padded(values[own.start - part.start : own.stop - part.start], span)
                found, first = self._checksum.block_sums(padded), (start - whole.start) // BLOCK
                sums[first : first + len(found)] = found
        return self._checksum.note(self.calls.ranks.add_up(sums.cpu()).to(sums.device), whole.start)

    def _apply(self, edit: DecodedEdit, index: int, values: Tensor) -> None:
        held = self._placement.held.within(self.layout.span_of(index))
        edit.apply_to(index, whole := held.put(values, values.new_zeros(self.layout.trained[index].size)))
        values.copy_(held.take(whole))
