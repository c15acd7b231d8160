"""Properties of every codec, of error feedback and of lossless packing."""

import contextlib
import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.compression import delta as deltas
from gradwire.compression import rice, selection
from gradwire.compression.codec import HEADER, NonFiniteError, Reader, total_size
from gradwire.compression.feedback import ErrorFeedback
from gradwire.compression.lossless import BLOCK, pack, unpack
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import PeerError, UsageError

LOSSY = ["fp16", "bf16", "int8", "int4", "sign", "topk:0.002", "topk:0.05", "topk:0.5", "topk:1", "lowrank:2"]
every_codec = pytest.mark.parametrize("spec", ["none", *LOSSY])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)

HUGE = torch.finfo(torch.float32).max
MODEL = ((24, 30), (24,), (), (0, 3), (10, 4, 3, 3))
LARGE = ((500, 401), (77,))  # several chunks, and a short last block
PATTERNS = {
    "normal": lambda rng, size: rng.standard_normal(size),
    "constant": lambda rng, size: np.full(size, -1.0),
    "ties": lambda rng, size: rng.integers(-2, 3, size),
    "heavy": lambda rng, size: rng.standard_cauchy(size),
    "sparse": lambda rng, size: rng.standard_normal(size) * (rng.random(size) < 0.01),
    "periodic": lambda rng, size: rng.standard_normal(size) * np.where(np.arange(size) % 64, 1, 100),
    "rising": lambda rng, size: np.arange(size),
    "wide": lambda rng, size: rng.standard_normal(size) * 10 ** rng.uniform(-30, 30, size),
}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["host", "device"])
def device_path(request, monkeypatch):
    """Also without the CPU's shortcuts, which is the code that a GPU runs."""
    if request.param == "device":
        monkeypatch.setattr(deltas, "is_on_host", lambda tensor: False)


def make(shapes, pattern="normal", scale=1.0, seed=0):
    values = PATTERNS[pattern](np.random.default_rng(seed), total_size(shapes)) * scale
    return torch.from_numpy(values.clip(-HUGE, HUGE).astype(np.float32))


@st.composite
def vectors(draw, scales=(1e-44, 1e-38, 1e-30, 1e-3, 1.0, 1e25, HUGE)):
    shape = st.lists(st.sampled_from([0, 1, 3, 17, 40]), max_size=3).map(tuple)
    shapes = tuple(draw(st.lists(shape | st.just((40, 33)), max_size=4)))
    pattern, scale = draw(st.sampled_from(list(PATTERNS))), draw(st.sampled_from(scales))
    return make(shapes, pattern, scale, draw(st.integers(0, 99))), shapes


def round_trip(spec, vector, shapes=None):
    shapes = (tuple(vector.shape),) if shapes is None else shapes
    return decode(parse_codec(spec).encode(vector, shapes), shapes).dense()


def same_bits(left, right):
    return torch.equal(left.view(torch.int32), right.view(torch.int32))


def norm(vector):
    return float(vector.double().norm())


@every_codec
@seeded
@given(case=vectors())
def test_round_trip_is_finite_contractive_and_repeatable(spec, case):
    vector, shapes = case
    before, codec = vector.clone(), parse_codec(spec)
    payload, delta = codec.encode_with_delta(vector, shapes)
    decoded = decode(payload, shapes).dense()
    assert same_bits(vector, before)
    assert payload == codec.encode(vector, shapes)
    assert same_bits(decoded, delta.dense())
    assert delta.size == len(decoded) == len(vector)
    assert decoded.isfinite().all()
    assert delta.norm() == pytest.approx(norm(decoded), rel=1e-3, abs=0)
    error = norm(vector.double() - decoded.double())
    assert error < norm(vector) if norm(vector) > 1e-33 else error <= norm(vector)
    assert not codec.lossless or same_bits(decoded, vector)


@pytest.mark.parametrize(
    ("spec", "block", "bound"),
    [("fp16", 1024, 2**-11), ("bf16", 1024, 2**-8), ("int8", 256, 1 / 254), ("int4", 128, 1 / 14)],
)
@seeded
@given(case=vectors(scales=(1e-30, 1.0, 1e5)))
def test_error_is_a_share_of_the_blocks_peak(spec, block, bound, case):
    vector, shapes = case
    errors = (vector - round_trip(spec, vector, shapes)).abs()
    for values, error in zip(vector.split(block), errors.split(block), strict=True):
        assert not len(values) or error.max() <= 1.001 * bound * values.abs().max() + 2**-126


@every_codec
@pytest.mark.parametrize("shapes", [(), ((),), ((0,), (3, 0)), MODEL, LARGE])
def test_zeros_and_constants(spec, shapes):
    assert not round_trip(spec, make(shapes, scale=0.0), shapes).any()
    decoded = round_trip(spec, make(shapes, "constant", 0.3), shapes)
    sent = decoded[decoded != 0] if spec.startswith("topk") else decoded
    assert torch.allclose(sent, torch.tensor(-0.3), rtol=0.004)


@every_codec
def test_large_payloads_decode_from_any_buffer_and_match_the_estimate(spec, device_path):
    vector, codec = make(LARGE), parse_codec(spec)
    payload, delta = codec.encode_with_delta(vector, LARGE)
    assert len(payload) / len(vector) == pytest.approx(codec.bytes_per_weight(LARGE), rel=0.25)
    expected = delta.dense()
    assert norm(vector - expected) < norm(vector)
    unaligned = bytearray(b"." + payload)
    others = [decode(memoryview(unaligned)[1:], LARGE), decode(memoryview(unaligned).toreadonly()[1:], LARGE)]
    unaligned[:] = bytes(len(unaligned))
    vector.zero_()
    delta.dense().zero_()
    assert all(same_bits(each.dense(), expected) for each in [delta, *others])


@every_codec
@pytest.mark.parametrize("alpha", [1.0, -1.0, 0.25])
def test_add_to_is_a_plain_addition(spec, alpha, device_path):
    _, delta = parse_codec(spec).encode_with_delta(make(MODEL), MODEL)
    target = make(MODEL, seed=1)
    expected = target.numpy() + np.float32(alpha) * delta.dense().numpy()
    delta.add_to(target, alpha)
    assert same_bits(target, torch.from_numpy(expected))
    with pytest.raises(ValueError, match="flat fp32"):
        delta.add_to(target[1:])


@every_codec
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [0, 70_001, -1, slice(None)])
def test_non_finite_input_is_refused(spec, bad, where):
    vector = make(LARGE, "constant")
    vector[where] = bad
    with pytest.raises(NonFiniteError):
        parse_codec(spec).encode(vector, LARGE)


@every_codec
def test_global_generators_are_left_alone(spec):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    round_trip(spec, make(LARGE), LARGE)
    assert torch.equal(torch_state, torch.get_rng_state())
    assert all(map(np.array_equal, numpy_state, np.random.get_state()))


@every_codec
def test_wrong_lengths_are_refused(spec):
    payload = parse_codec(spec).encode(make(MODEL, "heavy"), MODEL)
    for length in {*range(min(80, len(payload))), *range(0, len(payload), 37), len(payload) - 1}:
        with pytest.raises(PeerError):
            decode(payload[:length], MODEL)
    with pytest.raises(PeerError, match="past its end"):
        decode(payload + b"\0", MODEL)
    with pytest.raises(PeerError, match="weights"):
        decode(payload, (*MODEL, ()))


@every_codec
@seeded
@given(data=st.data())
def test_damage_gives_peer_error_or_finite_values(spec, data):
    payload = parse_codec(spec).encode(make(MODEL, "heavy", data.draw(st.sampled_from([1.0, HUGE]))), MODEL)
    patches = st.sampled_from([b"\0", b"\x80", b"\xff" * 4, struct.pack("<f", HUGE)]) | st.binary(max_size=4)
    patch, start = data.draw(patches), data.draw(st.integers(0, len(payload)))
    for at in [*range(0, 40, 3), start]:
        with contextlib.suppress(PeerError):
            delta = decode(payload[:at] + patch + payload[at + len(patch) :], MODEL)
            assert delta.dense().isfinite().all()
            assert math.isfinite(delta.norm())


@every_codec
def test_a_short_payload_for_a_vast_model_allocates_nothing(spec):
    with contextlib.suppress(PeerError):
        assert decode(HEADER.pack(parse_codec(spec).tag, 2**39) + bytes(8), ((2**20, 2**19),)).norm() == 0


def test_lowrank_decoding_is_pinned():
    codes = (np.arange(3 * (40 + 50)) * 7919 % 65536).astype("<u2")
    amplitudes = np.float32([0.1, 1.7, 3e-3])
    payload = HEADER.pack(parse_codec("lowrank").tag, 2000) + b"\3\0" + amplitudes.tobytes() + codes.tobytes()
    levels = codes.view("<i2") / np.float32(32768)
    terms = (levels[:120].reshape(3, 40, 1) * amplitudes[:, None, None]) * levels[120:].reshape(3, 1, 50)
    assert decode(payload, ((40, 50),)).dense().numpy().tobytes() == (terms[0] + terms[1] + terms[2]).tobytes()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_lowrank_finds_the_leading_directions(scale):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((300, 200)) @ np.diag(1 / np.arange(1, 201)) @ rng.standard_normal((200, 250))
    best = np.linalg.norm(np.linalg.svd(matrix, compute_uv=False)[4:])
    vector = torch.from_numpy(matrix * scale).float().view(-1)
    assert norm(vector - round_trip("lowrank:4", vector, (matrix.shape,))) < 1.05 * best * scale


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("density", [0.002, 0.05, 0.5])
def test_selection_takes_the_largest_on_both_paths(pattern, density, device_path):
    vector = make(LARGE, pattern)
    count = round(density * len(vector))
    indices, values = (found.numpy() for found in selection.select_largest(vector, count))
    assert min(0.75 * count, vector.count_nonzero()) <= len(indices) <= 1.25 * count
    assert values.all() and np.array_equal(values, vector[indices]) and (np.diff(indices) > 0).all()
    assert np.abs(np.delete(vector.numpy(), indices)).max() <= np.abs(values).min()


@pytest.mark.parametrize("factor", [0.0, 0.01, 100.0])
def test_selection_survives_a_misleading_sample(factor):
    vector = make(LARGE)
    vector[selection._sample_indices(len(vector), 4096, vector.device, None)] *= factor
    vector[:100] = 0
    assert 30_000 <= len(selection.select_largest(vector, 40_000)[0]) <= 50_000


@pytest.mark.parametrize("size", [1, 2, 100, 200_000])
def test_topk_sends_a_lone_value(size):
    vector = torch.zeros(size)
    vector[-1] = -1e-42
    assert same_bits(round_trip("topk:0.002", vector), vector)


def test_topk_carries_outliers_without_coarsening_the_rest():
    vector = make(LARGE)
    vector[1000:6000:1000] = torch.tensor([50.0, -300.0, 2e3, -1e4, 1e6])
    decoded = round_trip("topk:0.05", vector)
    assert torch.equal(decoded[1000:6000:1000], vector[1000:6000:1000])
    assert float(((decoded - vector) / vector)[decoded != 0].square().mean().sqrt()) < 0.06


@seeded
@given(st.sets(st.integers(0, 300) | st.integers(0, 2**36), min_size=1))
def test_rice_round_trip_with_64_bit_indices(numbers):
    indices = np.array(sorted(numbers), np.int64) + 5
    coded, end = b"".join(rice.write_indices(indices, 5)), int(indices[-1])
    assert np.array_equal(rice.read_indices(Reader(coded), len(indices), 5, end + 1), indices)
    with pytest.raises(PeerError, match="past"):
        rice.read_indices(Reader(coded), len(indices), 5, end)


@pytest.mark.parametrize("spec", [spec for spec in LOSSY if spec != "topk:0.002"])
@pytest.mark.parametrize("pattern", ["normal", "constant", "periodic"])
def test_feedback_delivers_everything_eventually(spec, pattern):
    vector, feedback = make(MODEL, pattern), ErrorFeedback()
    received = torch.zeros_like(vector)
    for call in range(600):
        decode(feedback.encode(parse_codec(spec), vector * (call < 2), MODEL), MODEL).add_to(received)
        if norm(received - 2 * vector) < 1e-3 * norm(vector):
            return
    pytest.fail("the residual stalled")


def test_feedback_across_codecs_errors_and_restarts():
    vector, feedback = make(MODEL), ErrorFeedback()
    received = torch.zeros_like(vector)
    for spec in ["none", "topk:0.1", "sign", "lowrank"]:
        decode(feedback.encode(parse_codec(spec), vector, MODEL), MODEL).add_to(received)
    with pytest.raises(NonFiniteError):
        feedback.encode(parse_codec("int8"), vector.index_fill(0, torch.tensor(9), math.nan), MODEL)
    decode(feedback.encode(parse_codec("none"), vector, MODEL), MODEL).add_to(received)
    assert torch.allclose(received, 5 * make(MODEL), atol=1e-5)
    assert feedback.take() is None
    decode(feedback.encode(parse_codec("topk:0.1"), vector, MODEL), MODEL).add_to(received)
    assert torch.allclose(received + feedback.take(), 6 * make(MODEL), atol=1e-5)
    assert feedback.take() is None


@pytest.mark.parametrize("size", [0, 1, 50_000, BLOCK, 2 * BLOCK + 3])
@pytest.mark.parametrize("compressible", [False, True])
def test_pack_round_trip(size, compressible):
    data = bytes(size) if compressible else np.random.default_rng(0).bytes(size)
    packed = pack(data)
    assert len(packed) <= (size // 50 if compressible else size) + 12
    contents = unpack(packed, size)
    assert not contents.readonly and bytes(contents) == data
    for wrong, wrong_size in [(packed, size + 1), (packed, size - 1), (packed + b"\0", size), (packed[:-1], size or 1)]:
        with pytest.raises(PeerError):
            unpack(wrong, wrong_size)


@seeded
@given(st.binary(max_size=40), st.integers(0, 300))
def test_unpack_of_any_bytes(block, size):
    with contextlib.suppress(PeerError):
        assert len(unpack(struct.pack("<I", len(block)) + block, size)) == size


def test_specs_are_canonical():
    specs = ["topk", "TopK:.10", "lowrank", "int8"]
    assert [parse_codec(spec).spec for spec in specs] == ["topk:0.05", "topk:0.1", "lowrank:4", "int8"]
    with pytest.raises(UsageError, match=r"did you mean 'topk:0\.1'"):
        parse_codec("top-k:0.1")


@pytest.mark.parametrize("spec", ["", "zip", "topk:", "topk:0", "topk:2", "topk:nan", "lowrank:0", "int8:3"])
def test_bad_specs_list_the_codecs(spec):
    with pytest.raises(UsageError, match="none, fp16"):
        parse_codec(spec)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@every_codec
@pytest.mark.parametrize("scale", [1e-40, 1.0, 1e30])
def test_cuda_encodes_and_adds_the_same_bits(spec, scale):
    vector = make(LARGE, scale=scale)
    payload, delta = parse_codec(spec).encode_with_delta(vector.cuda(), LARGE)
    assert norm(vector - delta.dense()) <= 1.01 * norm(vector - round_trip(spec, vector, LARGE))
    on_cpu = make(LARGE, scale=scale, seed=1)
    on_cuda = on_cpu.cuda()
    decode(payload, LARGE).add_to(on_cpu, -1.0)
    again = on_cuda.clone()
    delta.add_to(on_cuda, -1.0)
    decode(payload, LARGE, again.device).add_to(again, -1.0)
    assert same_bits(on_cpu, on_cuda.cpu()) and same_bits(on_cpu, again.cpu())
