"""A payload that several ranks have made, each of its own part of the vector; and the part of a decoded vector."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import Tensor

from gradwire.compression import lossless
from gradwire.compression.codec import HEADER, Buffer, Reader, Shapes
from gradwire.compression.delta import Delta, DenseDelta, SparseDelta, chunk_size
from gradwire.core.errors import PeerError
from gradwire.core.tensors.runs import Runs

TAG = 255
_COUNT = struct.Struct("<H")
_SIZES = struct.Struct("<IIQ")  # of a shard's description, plain and packed; and of its payload
_MOST_DESCRIBED_BYTES = 2**24  # a million runs
_MISFIT = "the payload's shards do not make up the vector"

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
_Shape = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
_DESCRIPTION = msgspec.msgpack.Decoder(tuple[list[_Count], tuple[_Shape, ...]])  # the gaps and runs in turn; shapes

Decode = Callable[[Buffer, Shapes], Delta]


def encode_shard(runs: Runs, shapes: Shapes, payload: bytes) -> bytes:
    edges = np.stack([runs.starts, runs.stops], 1).reshape(-1)
    described = msgspec.msgpack.encode((np.diff(edges, prepend=0).tolist(), shapes))
    packed = lossless.pack(described, thorough=True)
    return b"".join([_SIZES.pack(len(described), len(packed), len(payload)), packed, payload])


def join_shards(shards: Sequence[bytes], size: int) -> bytes:
    return b"".join([HEADER.pack(TAG, size), _COUNT.pack(len(shards)), *shards])


def read_shards(reader: Reader, size: int, decode: Decode) -> Delta:
    """Raises PeerError unless each weight is in just one shard."""
    shards, room = [], _MOST_DESCRIBED_BYTES
    for _ in range(reader.fields(_COUNT)[0]):
        plain, packed, payload = reader.fields(_SIZES)
        if (room := room - plain) < 0:
            raise PeerError("the payload's shards are cut too finely")
        shards.append((*_described(lossless.unpack(reader.take(packed), plain), size), reader.take(payload)))
    starts = np.sort(np.concatenate([[size], *(runs.starts for runs, _, _ in shards)]))
    stops = np.sort(np.concatenate([[0], *(runs.stops for runs, _, _ in shards)]))
    if not shards or not np.array_equal(starts, stops):
        raise PeerError(_MISFIT)
    return _joined([(runs, decode(payload, shapes)) for runs, shapes, payload in shards], size)


def part_of(delta: Delta, runs: Runs) -> Delta:
    if isinstance(delta, SparseDelta):
        is_inside, indices = runs.find(delta.indices)
        return SparseDelta(runs.size, indices, delta.values[is_inside])
    assert isinstance(delta, DenseDelta)

    def pieces() -> Iterator[Tensor]:
        return filter(len, (runs.within(span).take(piece) for span, piece in delta.placed()))

    return DenseDelta(runs.size, pieces, delta.tensors)


def cut(delta: Delta, sizes: Sequence[int]) -> Iterator[Delta]:
    """Into stretches that follow each other. A dense one is expanded only once, and a stretch at a time."""
    if isinstance(delta, SparseDelta):
        starts = list(itertools.accumulate(sizes, initial=0))
        edges = itertools.pairwise(torch.searchsorted(delta.indices, delta.indices.new_tensor(starts)).tolist())
        for size, start, (low, high) in zip(sizes, starts, edges, strict=False):
            yield SparseDelta(size, delta.indices[low:high] - start, delta.values[low:high])
        return
    assert isinstance(delta, DenseDelta)
    pieces, rest = iter(delta.pieces()), torch.empty(0)
    for size in sizes:
        values, filled = torch.empty(size, dtype=torch.float32, device=delta.tensors[0].device), 0
        while filled < size:
            rest = rest if len(rest) else next(pieces)
            count = min(len(rest), size - filled)
            values[filled : filled + count], rest, filled = rest[:count], rest[count:], filled + count
        yield _dense(values)


def _described(description: memoryview, size: int) -> tuple[Runs, Shapes]:
    try:
        steps, shapes = _DESCRIPTION.decode(description)
    except msgspec.DecodeError:
        raise PeerError("a shard of the payload is malformed") from None
    if len(steps) % 2 or sum(steps) > size or not 0 < sum(steps[1::2]) == sum(map(math.prod, shapes)):
        raise PeerError(_MISFIT)
    edges = np.cumsum(steps, dtype=np.int64)
    return Runs(edges[::2], edges[1::2]), shapes


def _joined(shards: Sequence[tuple[Runs, Delta]], size: int) -> Delta:
    sparse = [(runs, delta) for runs, delta in shards if isinstance(delta, SparseDelta)]
    if len(sparse) == len(shards):
        indices, order = torch.cat([runs.in_whole(delta.indices) for runs, delta in sparse]).sort()
        return SparseDelta(size, indices, torch.cat([delta.values for _, delta in sparse])[order])
    whole = torch.empty(size, dtype=torch.float32, device=shards[0][1].tensors[0].device)
    for runs, delta in shards:
        delta.add_to(part := whole.new_zeros(runs.size))
        runs.put(part, whole)
    return _dense(whole)


def _dense(values: Tensor) -> DenseDelta:
    return DenseDelta(len(values), lambda: values.split(chunk_size(values)), [values])
