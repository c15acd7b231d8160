"""Any bytes give a valid result or PeerError, in bounded memory and time.

For a longer search, set FUZZ_ROUNDS and FUZZ_SEED.
"""

import collections
import contextlib
import os
import random
import time
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from gradwire.compression.lossless import pack, unpack
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.job.datasets import Fingerprint
from gradwire.core.model.layout import Entry
from gradwire.core.plan import Plan
from gradwire.core.records import Figures
from gradwire.protocol import limits, messages
from gradwire.protocol.batches import check_batch_size, decode_batch, encode_batch
from gradwire.protocol.messages import Lane
from gradwire.protocol.stream import MAX_FRAME_BYTES, Frame, Stream, frame
from gradwire.protocol.tokens import Token

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 4000))
FUZZ_SEED = int(os.environ.get("FUZZ_SEED", 0))
SHAPES = ((20, 30), (7,), ())
Pair = collections.namedtuple("Pair", "left right")
BATCH = {
    "ids": torch.arange(6).view(2, 3),
    "pair": Pair(np.ones(2), ["a", b"b", None, 1.5]),
    "on": torch.tensor([True]),
}
BATCHES = [BATCH, [torch.zeros(0, 3), torch.ones(2).bfloat16()], pack_sequence([torch.ones(2), torch.ones(1)])]
PLAN = Plan(mode="local", payload="change", closing="deadline", up="none", down="int8")
FROM_WORKER = [
    messages.Join("id", "name", "f", "f", 3, 7),
    messages.Computed(0, 1, 0.5, 10, 0.1, {"accuracy": 1.0}),
    messages.Push("one", 0, 1, 2, [3, 4], 1.0, [0], 9, [1]),
    messages.Report(Figures(compute_seconds=1)),
]
FROM_SERVER = [
    messages.Offer(
        "run",
        [Entry("w", "trained", "float32", (2, 2))],
        messages.JobOffer("job", "", {"a": "b"}, 0, Fingerprint(1, 1, "")),
    ),
    messages.Orders(PLAN, 1, 2, 3),
    messages.Lease(0, 1, 2, 3, 4, 0.5, 10, [1, 2]),
]


def wire(message):
    return b"".join(messages.encode(message, [b"body"]))


def through_a_stream(data):
    stream = Stream(size_limit=10_000, now=0)
    stream.receive(frame(Frame.START, (100).to_bytes(8, "little"), lane=Lane.MODEL), 0)
    stream.receive(data, 1)
    return list(stream.frames_to_send())


def frames_of_a_session():
    sender = Stream(10_000, 0)
    sender.ping(1.0)
    sender.acknowledge()
    for lane, size, now in [(Lane.CONTROL, 9, None), (Lane.DATA, 600, 2.0), (Lane.PROBE, 4100, 3.0)]:
        sender.queue(lane, [bytes(size)], now)
    return list(sender.frames_to_send())


def finite_payload(data):
    assert decode(data, SHAPES).dense().isfinite().all()


VECTOR = torch.randn(608, generator=torch.Generator().manual_seed(0))
CODECS = ("none", "fp16", "bf16", "int8", "int4", "sign", "topk:0.1", "lowrank:2")
DECODERS = {
    "from a worker": (messages.FROM_WORKER.decode, list(map(wire, FROM_WORKER))),
    "from the server": (messages.FROM_SERVER.decode, list(map(wire, FROM_SERVER))),
    "batch": (decode_batch, list(map(encode_batch, BATCHES))),
    "frame": (through_a_stream, [frame(kind, bytes(8), lane=Lane.MODEL) for kind in Frame]),
    "packing": (
        lambda data: unpack(data, 3000),
        [pack(bytes(range(100)) * 30, thorough) for thorough in (False, True)],
    ),
    "payload": (finite_payload, [parse_codec(spec).encode(VECTOR, SHAPES) for spec in CODECS]),
}


def mutated(data, pick):
    data = bytearray(data)
    for _ in range(pick.choice([1, 1, 2, 5])):
        place, kind = pick.randrange(len(data) + 1), pick.random()
        if kind < 0.6:
            data[place : place + 1] = pick.randbytes(1)
        elif kind < 0.8:
            data[place : place + 5] = pick.choice([b"\xdd", b"\xdf", b"\xdb", b"\xce", b"\xff"]) + b"\x7f\xff\xff\xff"
        else:
            data[place : place + pick.randrange(20)] = pick.randbytes(pick.randrange(4))
    return bytes(data)


ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**63, 0.5, "", "t", "l", "d", "PackedSequence", b"", [], [0], ["t", 0]]
ODD_VALUES += ["bool", "uint8", "int64", "bfloat16", "complex128", "float8_e5m2", "uint1", [0, 2**31, 2**31, 2**31]]


def regrafted(data, pick):
    """Still MessagePack, so that it gets past the first check."""
    end = 4 + int.from_bytes(data[:4], "little")
    lists = [tree := msgspec.msgpack.decode(data[4:end])]
    for each in lists:
        lists += [item for item in each if isinstance(item, list) and item]
    for _ in range(pick.choice([1, 1, 2])):
        place = pick.choice(lists)
        graft = pick.choice(pick.choice([ODD_VALUES, lists]))
        place[pick.randrange(len(place))] = msgspec.msgpack.decode(msgspec.msgpack.encode(graft))
    header = msgspec.msgpack.encode(tree)
    return len(header).to_bytes(4, "little") + header + data[end:]


@contextlib.contextmanager
def memory_cap():
    """tracemalloc does not see what torch allocates."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def fuzz(parse, make_input, known=PeerError, rounds=FUZZ_ROUNDS):
    pick, outcomes = random.Random(FUZZ_SEED), collections.Counter()
    tracemalloc.start()
    try:
        with memory_cap():
            for _ in range(rounds):
                data, began = make_input(pick), time.thread_time()
                try:
                    parse(data)
                    outcomes["result"] += 1
                except known as error:
                    assert "allocate" not in str(error), data
                    outcomes["error"] += 1
                assert time.thread_time() - began < 2, data
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outcomes["result"] and outcomes["error"]
    assert peak < 20e6


@pytest.mark.parametrize("name", DECODERS)
def test_fuzzing_gives_one_known_error_or_a_result(name):
    decoder, seeds = DECODERS[name]
    fuzz(decoder, lambda pick: mutated(pick.choice(seeds), pick))


@pytest.mark.parametrize("name", ["batch", "from a worker", "from the server"])
def test_fuzzing_the_structure(name):
    decoder, seeds = DECODERS[name]
    fuzz(decoder, lambda pick: regrafted(pick.choice(seeds), pick), rounds=FUZZ_ROUNDS // 2)


def test_fuzzing_a_session_of_frames():
    def receive(frames):
        stream = Stream(size_limit=10_000, now=0)
        for now, data in enumerate(frames):
            stream.receive(data, 20.0 * now)
            assert stream.partial_bytes <= 10_000 * len(Lane)
        msgspec.convert(stream.traffic.arrivals.take_bursts(), list[messages.Burst])  # fit to be reported

    def damaged(pick):
        frames = list(session)
        place = pick.randrange(len(frames))
        frames[place] = mutated(frames[place][:24], pick) + frames[place][24:]
        frames.insert(pick.randrange(len(frames)), pick.choice(frames))
        return frames

    session = frames_of_a_session()
    fuzz(receive, damaged, rounds=FUZZ_ROUNDS // 2)


def test_fuzzing_a_token_never_gives_another():
    token = Token(b"a" * 40, b"b" * 40)

    def read(data):
        Path("token").write_bytes(data)
        given = data.decode(errors="surrogateescape")
        assert Token.read(given if given.startswith("gw1") else "token") == token

    seeds = [f"{token.text()}\n".encode(encoding) for encoding in ("ascii", "utf-16", "utf-8-sig")]
    fuzz(read, lambda pick: mutated(pick.choice(seeds), pick), UsageError, FUZZ_ROUNDS // 2)


@pytest.mark.parametrize("vast", [torch.ones(1).expand(550_000_000), np.broadcast_to(np.float32(1), 550_000_000)])
def test_a_batch_past_the_limit_is_refused_without_a_copy(vast):
    for check in (check_batch_size, encode_batch):
        with memory_cap(), pytest.raises(UsageError, match=r"holds 2\.2 GB.*lower batch_size"):
            check({"images": [vast], "label": 3})


def test_a_batch_is_measured_as_it_travels(monkeypatch):
    monkeypatch.setattr("gradwire.protocol.batches.MAX_BATCH_BYTES", 1000)
    check_batch_size([torch.arange(200), np.arange(200), object()])
    with pytest.raises(UsageError, match="holds 1 kB"):
        check_batch_size(torch.arange(500))


@pytest.mark.parametrize("name", DECODERS)
@given(data=st.binary(max_size=200))
def test_any_bytes_raise_nothing_but_peer_error(name, data):
    with contextlib.suppress(PeerError):
        DECODERS[name][0](data)


@pytest.mark.parametrize("message", FROM_WORKER + FROM_SERVER, ids=lambda message: type(message).__name__)
def test_messages_come_back_as_they_were_and_only_from_their_own_side(message):
    own, other = (messages.FROM_WORKER, messages.FROM_SERVER)[:: 1 if message in FROM_WORKER else -1]
    assert own.decode(wire(message)) == (message, b"body")
    with pytest.raises(PeerError):
        other.decode(wire(message))


def test_a_batch_nested_too_deep_is_refused():
    skeleton = b"\x92" + b"\x92\xa1l\x91" * 5000 + b"\xc0\x90"
    with pytest.raises(PeerError):
        decode_batch(len(skeleton).to_bytes(4, "little") + skeleton)


@given(sizes=st.lists(st.lists(st.sampled_from([0, 1, 4096, limits.PIECE_BYTES, 3_000_001]), max_size=3), max_size=4))
def test_messages_of_any_size_cross_in_pieces_within_the_window(sizes):
    sender, receiver = Stream(2**30, 0), Stream(2**30, 0)
    sent = [(Lane(n % len(Lane)), [bytes([n + i]) * size for i, size in enumerate(m)]) for n, m in enumerate(sizes)]
    for lane, chunks in sent:
        sender.queue(lane, chunks)
    received = []
    while frames := list(sender.frames_to_send()):
        assert max(map(len, frames)) <= MAX_FRAME_BYTES
        assert sum(map(len, frames)) <= limits.WINDOW_BYTES + MAX_FRAME_BYTES
        received += filter(None, (receiver.receive(data, 1) for data in frames))
        receiver.acknowledge()
        sender.receive(next(receiver.frames_to_send()), 1)
    assert sorted((lane, bytes(data)) for lane, data in received) == [(lane, b"".join(chunks)) for lane, chunks in sent]


@given(peers=st.lists(st.sampled_from([1, 8, 40, 4096]), min_size=1, max_size=5), is_pull=st.booleans())
def test_a_message_crosses_within_a_window_that_changes(peers, is_pull):
    server, worker = Stream(2**30, 0), Stream(2**30, 0)
    (sender, receiver), body = (server, worker) if is_pull else (worker, server), bytes(range(256)) * 50_000
    windows, received = [limits.window_bytes(2**24, count) for count in peers], []
    sender.queue(Lane.MODEL, [body])
    for turn in range(200):
        server.set_window(windows[turn]) if turn < len(windows) else None
        receiver.acknowledge() if receiver.owes_ack else None
        assert not any(sender.receive(data, 1) for data in receiver.frames_to_send())
        frames = list(sender.frames_to_send())
        assert sum(map(len, frames)) <= server.window + MAX_FRAME_BYTES
        received += filter(None, (receiver.receive(data, 1) for data in frames))
    assert [bytes(data) for _, data in received] == [body]
    assert all(
        count * window <= max(2**25, count * limits.LEAST_WINDOW_BYTES)
        for count, window in zip(peers, windows, strict=True)
    )
