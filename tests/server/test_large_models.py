"""What saves memory for a large model must change no result. Here a model of 270,000 weights counts as large."""

import contextlib
import copy
import dataclasses
import errno
import tempfile
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradwire
import toy_job
from gradwire.algorithms.merging.merge import Zeros
from gradwire.algorithms.merging.rules import start_merge
from gradwire.cli.main import main
from gradwire.compression import lossless
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.model import fragments, layout
from gradwire.core.model.base import Origin
from gradwire.core.model.layout import Entry
from gradwire.core.plan import Plan
from gradwire.core.tensors import spool
from gradwire.core.tensors.checksum import BLOCK
from gradwire.core.tensors.transfer import CPU
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Opened
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.server.control.members import downlink
from gradwire.server.guard import guard
from gradwire.server.run import setup
from gradwire.server.run.arithmetic import Arithmetic
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from gradwire.worker.job import built_job
from gradwire.worker.script import mirror
from gradwire.worker.script.final_weights import FinalWeights
from harness import TOY_JOB, Cluster, read_model
from impostors import expect
from loops import POINTS, step
from reference import assert_same_weights
from simulated import STEP, loss, seen, simulate, simulation

WIDTH = 512
MODEL_BYTES = 4 * WIDTH**2
DENSE = {"mode": "sync", "up": "none", "down": "none", "round_batches": 2}


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(spool, "LARGE_WEIGHTS", WIDTH**2)
    monkeypatch.setattr(fragments, "LEAST_WEIGHTS", BLOCK)
    monkeypatch.setattr(layout, "PIECE_WEIGHTS", 10_000)
    for module in (limits, downlink, spool):
        monkeypatch.setattr(module, "PART_BYTES", 50_001)


def network(seed=None):
    torch.manual_seed(torch.initial_seed() if seed is None else seed)
    return nn.Sequential(nn.Linear(16, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))


def job(samples=400):
    made = toy_job.job(samples, model=network, schedule="linear")
    return dataclasses.replace(made, optimizer=lambda model: torch.optim.AdamW(model.parameters(), 3e-4))


def script(model, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwire.join(model, optimizer, server=ADDRESS) as run:
        for _ in range(epochs):
            for batch in run.batches(POINTS, 16):
                sleep(STEP), step(model, optimizer, batch)
    return model.state_dict()


@given(st.lists(st.tuples(st.sampled_from(["none", "topk:0.01", "topk:0.3"]), st.booleans()), min_size=1, max_size=5))
@pytest.mark.parametrize("power", [0.0, 0.7])
def test_a_round_that_waits_on_disk_merges_to_the_same_bits(power, pushes):
    size, results = 2**18 + 77, []
    plan = Plan(mode="", payload="change", closing="deadline", up="", down="", merge_power=power)
    with tempfile.TemporaryDirectory() as folder:
        for parks in (False, True):
            merge, generator = start_merge(plan, size, Zeros(CPU)), torch.Generator().manual_seed(0)
            for number, (codec, is_parked) in enumerate(pushes):
                values = torch.randn(size, generator=generator)
                merge.add(parse_codec(codec).encode_with_delta(values, ((size,),))[1], number + 1.0, "")
                if parks and is_parked:
                    merge.park(spool.Spool(lambda: folder))
                    assert merge.nbytes == 0
            merge.add_to(target := torch.zeros(size))
            results.append(target)
        del merge
    assert torch.equal(*results)


def test_a_lone_push_that_has_waited_on_disk_is_still_the_update(monkeypatch):
    """Any other update would round the worker's own weights, which shows in fp64."""

    def train():
        with simulation(None, up="none", down="none", local_steps=2) as running:
            only = running.spawn("only", lambda: script(network(0).double()))
            running.finish()
        return only.outcome.result()

    usual, park = train(), Arithmetic._park_other_rounds
    monkeypatch.setattr(Arithmetic, "_park_other_rounds", lambda arithmetic, _: park(arithmetic, -1))
    assert_same_weights(train(), usual, tolerance=0)


def test_with_no_room_on_disk_the_bytes_stay_in_memory(tmp_path, monkeypatch):
    on_disk = spool.Spool(lambda: tmp_path).put(b"abc")

    def full(**_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert isinstance(on_disk, spool.Spooled) and spool.bytes_in(on_disk) == spool.Spool(lambda: tmp_path).put(b"abc")


@pytest.mark.parametrize("codec", ["int8", "topk:0.05"])
def test_unequal_and_late_workers_train_it_between_checkpoints(codec):
    settings = {"up": codec, "down": codec, "local_steps": 4, "checkpoint_every": "0.5s", "min_workers": 2}
    with simulation(job(1200), "200mbit,20ms", **settings) as running:
        running.add_worker(STEP), running.add_worker(3 * STEP)
        running.run_until(seconds=3)
        running.add_worker(STEP)
        summary = running.finish()
    assert (summary["status"], summary["samples"], len(summary["workers"])) == ("completed", 1200, 3)
    assert len(seen(running, "checkpoint")) > 4 and not seen(running, "resync") and loss(summary) < 0.5


def test_a_checkpoint_from_the_live_weights_resumes_to_the_same_model(monkeypatch):
    with simulation(job(), out="broken", checkpoint_every="0.3s", **DENSE) as running:
        running.add_worker(STEP), running.add_worker(STEP)
        running.run_until(seconds=1.5)
    resumed = simulate(job(), 2, out="broken", resume=True)
    monkeypatch.setattr(spool, "LARGE_WEIGHTS", 10**9)
    simulate(job(), 2, out="whole", **DENSE)
    assert (resumed["attempts"], resumed["samples"]) == (2, 400) and len(seen(running, "checkpoint")) > 1
    weights = [
        {n: v for n, v in read_model(out).items() if not n.startswith(("1.r", "1.n"))} for out in ("broken", "whole")
    ]
    assert_same_weights(*weights, tolerance=1e-6)


def cut_the_last_connection(link):
    peer = max(link._routes)
    while len(link._routes[peer].flow.frames) > 1:
        link._routes[peer].flow.frames.pop()
    link.drop(peer, "cut")


def test_a_pull_that_breaks_goes_on_where_it_was():
    """Its link takes 8 s for the model, and is cut every 3 s."""
    with simulation(None, out="run", up="topk:0.001", down="topk:0.001", local_steps=20) as running:
        first = running.spawn("first", lambda: script(network(0), epochs=8))
        running.run_until(seconds=2)
        late = running.spawn("late", lambda: script(network(1), epochs=8), running.new_wire("1mbit"))
        for _ in range(3):
            running.run_until(seconds=3)
            cut_the_last_connection(running.server._link)
        summary = running.finish()
    joins, (began,) = (seen(running, "worker", worker="late", state=state) for state in ("joining", "training"))
    assert len(joins) == 4 and began["seconds"] - joins[-1]["seconds"] < 4
    assert summary["workers"]["late"]["batches"] > 20 and not seen(running, "resync")
    assert_same_weights(first.outcome.result(), late.outcome.result(), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_first_model_arrives_whole_in_parts(dtype):
    def model():
        made = network(0).to(dtype)
        made.register_buffer("mask", torch.arange(70_001) % 3 == 0)
        made.register_buffer("nothing", torch.zeros(0))
        made[2].requires_grad_(False)
        return made

    with simulation(None, out="run") as running:
        ended = running.spawn("only", lambda: script(model()))
        running.finish()
    assert_same_weights(read_model("run"), ended.outcome.result(), tolerance=0)
    assert all(torch.equal(read_model("run")[name], model().state_dict()[name]) for name in ("mask", "2.weight"))


def test_tensors_of_zeros_are_not_uploaded():
    model = network(0)
    model[2].requires_grad_(False).weight.zero_()
    with simulation(None, out="run", up="topk:0.01") as running:
        running.spawn("only", lambda: script(model))
        summary = running.finish()
    assert summary["model_bytes_up"] < MODEL_BYTES / 4
    assert_same_weights(read_model("run"), model.state_dict(), tolerance=0)
    assert not model[2].weight.any()


@pytest.mark.parametrize("sizes", [[8], [8, 4], [12, 8, 4], [16, 8, 1], [0]])
def test_final_weights_of_the_wrong_size_leave_the_model_alone(sizes):
    model = nn.Linear(2, 2)
    before, final = copy.deepcopy(model.state_dict()), FinalWeights(layout.Layout(model))
    with pytest.raises(PeerError, match="do not fit"):
        for size in sizes:
            final.add(memoryview(bytes(size)))
        final.close(["weight", "bias"])
    final.write_into_model()
    assert_same_weights(model.state_dict(), before, tolerance=0)


def test_the_wait_for_the_final_weights_is_no_bottleneck():
    """They take each copy 4 s, after 2 s of training."""
    with simulation(None, out="run", min_workers=2, up="topk:0.001", down="topk:0.001", local_steps=20) as running:
        copies = [running.spawn(name, partial(script, network(0)), running.new_wire("2mbit")) for name in "ab"]
        summary = running.finish()
    assert summary["waiting_seconds"] < summary["compute_seconds"] / 2
    assert_same_weights(*(each.outcome.result() for each in copies), tolerance=0)


def test_pushes_that_the_guard_holds_on_disk_give_the_same_model(monkeypatch):
    read_back = Mock(wraps=guard._read_back)
    monkeypatch.setattr(guard, "_read_back", read_back)
    simulate(job(), 3, out="disk", **DENSE | {"round_batches": 3})
    monkeypatch.setattr(spool, "LARGE_WEIGHTS", 10**9)
    calls = read_back.call_count
    simulate(job(), 3, out="memory", **DENSE | {"round_batches": 3})
    assert read_back.call_count == calls > 0
    assert torch.allclose(read_model("disk")["2.weight"], read_model("memory")["2.weight"], rtol=0, atol=1e-6)


FIRST = messages.FirstModel(name="Net", layout=[Entry("w", "trained", "float32", (4,))], is_adaptive=False, seed=0)


@pytest.mark.parametrize(
    ("proposed", "sent", "complaint"),
    [
        (16, [(messages.Part(16), 16)], "before their layout"),
        (16, [(FIRST, 0), (messages.Part(8), 8), (messages.Part(9), 9)], "does not fit the model's tensors"),
        (16, [(FIRST, 0), (messages.Part(2**40), 0)], "malformed"),
        (16, [(FIRST, 0), (messages.Part(16), 8)], "packed"),
        (16, [(FIRST, 0), (messages.Part(8), 8), (messages.FirstOrigin(Origin()), 0)], "does not fit the model's"),
        (4, [(FIRST, 0)], "larger than it has said"),
        (2**60, [], "does not fit the server"),
    ],
)
def test_a_wrong_upload_is_refused_and_the_server_waits_on(proposed, sent, complaint):
    with Cluster(None) as cluster, contextlib.closing(Dialer(cluster.server.address, timeout=30)) as link:
        link.start()
        peer = expect(link, Opened).peer
        link.send(peer, messages.Propose(proposed))
        expect(link, messages.Upload) if sent else None
        for message, size in sent:
            link.send(peer, message, [lossless.pack(bytes(size))])
        assert complaint in expect(link, messages.Refusal).reason and not cluster.server.has_model


def test_a_run_that_cannot_fit_is_refused_with_the_figures(monkeypatch):
    for module in (built_job, mirror):
        monkeypatch.setattr(module, "room_in_memory", lambda *_: 2 * MODEL_BYTES)
    figures = r"its 274,436 trained weights need [\d.]+ MB of memory there, and it has 2.1 MB"
    with pytest.raises(UsageError, match=f"does not fit this worker: {figures}"):
        simulate(job(), 1)
    with pytest.raises(UsageError, match=f"does not fit this worker: {figures}"), simulation(None) as running:
        running.spawn("script", lambda: script(network()))
        running.finish()
    monkeypatch.setattr(setup, "room_in_memory", lambda: 2 * MODEL_BYTES)
    with pytest.raises(UsageError, match=f"does not fit the server: {figures}"):
        simulate(job(), 1)
    with pytest.raises(GradwireError, match="does not fit the server"), simulation(None) as running:
        running.spawn("script", lambda: script(network()))
        running.finish()


def test_the_estimate_shows_memory(capsys):
    assert main(["estimate", str(TOY_JOB), "--workers", "2", "--arg", "width=50000"]) == 0
    assert "Memory: about 18.9 MB on the server, and 1.05 MB on each worker" in " ".join(
        capsys.readouterr().out.split()
    )
