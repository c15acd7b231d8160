"""Ranks each encode their own part of a vector, and each takes its own part of an update."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradwire.compression import shards
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import PeerError
from gradwire.core.tensors.checksum import BLOCK, Checksum, checksum_value
from gradwire.core.tensors.runs import Runs
from gradwire.core.tensors.transfer import CPU

owners = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40)), min_size=1, max_size=12).map(
    lambda runs: np.concatenate([np.full(length, rank) for rank, length in runs])
)
codecs = st.sampled_from(["none", "fp16", "int8", "sign", "topk:0.3", "lowrank:1"]).map(parse_codec)


def runs_at(is_held):
    places = np.flatnonzero(is_held)
    return Runs(places, places + 1)


def values(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(size))


def shard_of(vector, is_held, codec):
    shapes = ((int(is_held.sum()),),)
    return shards.encode_shard(runs_at(is_held), shapes, codec.encode(vector[is_held], shapes))


@given(owners, st.data())
def test_runs_are_the_places_of_a_mask(owner, data):
    is_held, whole = torch.from_numpy(owner == 0), values(len(owner))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(owner))] * 2)))
    runs, span, places = runs_at(is_held), slice(start, stop), is_held.nonzero().view(-1)
    assert torch.equal(runs.take(whole), whole[is_held])
    assert torch.equal(runs.put(whole[is_held], torch.zeros_like(whole)), whole * is_held)
    assert torch.equal(runs.within(span).take(whole[span]), whole[span][is_held[span]])
    assert torch.equal(whole[is_held][runs.span_in_part(span)], whole[span][is_held[span]])
    is_inside, found = runs.find(torch.arange(len(owner)))
    assert torch.equal(is_inside, is_held) and torch.equal(runs.in_whole(found), places)


@given(owners, st.lists(codecs, min_size=3, max_size=3) | codecs.map(lambda codec: [codec] * 3))
def test_a_payload_of_shards_decodes_to_what_each_rank_has_sent(owner, by_rank):
    whole, ranks = values(len(owner)), np.unique(owner)
    payload = shards.join_shards([shard_of(whole, owner == rank, by_rank[rank]) for rank in ranks], len(whole))
    delta = decode(payload, (whole.shape,))
    for rank in ranks:
        own = whole[owner == rank]
        sent = by_rank[rank].encode_with_delta(own, (own.shape,))[1].dense()
        assert torch.equal(delta.dense()[owner == rank], sent)
        assert torch.equal(shards.part_of(delta, runs_at(owner == rank)).dense(), sent)
    assert delta.norms(((1,), (len(whole) - 1,)))[0] == pytest.approx(abs(float(delta.dense()[0])))


@given(st.lists(st.integers(0, 50_000), min_size=1, max_size=5).filter(sum), codecs)
def test_a_delta_is_cut_without_loss(sizes, codec):
    delta = codec.encode_with_delta(values(sum(sizes)), ((sum(sizes),),))[1]
    assert torch.equal(torch.cat([part.dense() for part in shards.cut(delta, sizes)]), delta.dense())


def test_the_ranks_sums_add_up_to_the_checksum():
    whole = values(2 * BLOCK + 5)
    owner, checksum = torch.arange(len(whole)) // 7 % 3, Checksum(len(whole), CPU)
    sums = sum(checksum.block_sums(torch.where(owner == rank, whole, 0.0)) for rank in range(3))
    assert checksum_value(checksum.note(sums, 0)) == checksum_value(Checksum(len(whole), CPU).refresh(whole))


@pytest.mark.parametrize("spans", [[], [(0, 5)], [(0, 6), (5, 10)], [(0, 4), (5, 10)], [(0, 10), (0, 10)], [(0, 11)]])
def test_shards_with_a_gap_or_an_overlap_are_refused(spans):
    places = np.arange(11)
    parts = [shard_of(values(11), (low <= places) & (places < high), parse_codec("none")) for low, high in spans]
    with pytest.raises(PeerError, match="do not make up the vector"):
        decode(shards.join_shards(parts, 10), ((10,),))


def test_a_shard_holds_no_shards():
    is_held = np.ones(4, bool)
    inner = shards.join_shards([shard_of(values(4), is_held, parse_codec("none"))], 4)
    with pytest.raises(PeerError, match="unknown codec"):
        decode(shards.join_shards([shards.encode_shard(runs_at(is_held), ((4,),), inner)], 4), ((4,),))


@pytest.mark.parametrize("codec", ["int8", "topk:0.3"])
def test_a_spoiled_payload_is_refused_or_finite(codec):
    owner = np.arange(60) // 7 % 2
    payload = shards.join_shards([shard_of(values(60), owner == rank, parse_codec(codec)) for rank in (0, 1)], 60)
    for at in range(len(payload)):
        with pytest.raises(PeerError):
            decode(payload[:at], ((60,),))
        for byte in (0, 1, 0x7F, 0x91, 0xCF, 0xFF):
            with contextlib.suppress(PeerError):
                assert decode(payload[:at] + bytes([byte]) + payload[at + 1 :], ((60,),)).dense().isfinite().all()
