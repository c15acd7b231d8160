import dataclasses
import math
from collections import Counter

import msgspec
import pytest
import torch

import toy_job
from gradwire.algorithms.planning.planner import Proposal
from gradwire.server.control.planning import replanning
from gradwire.server.control.state.actions import Outbox
from harness import EXACT, MODES, Cluster, read_events, read_model, train
from reference import assert_same_weights, cross_entropy, fixed_order, train_alone
from simulated import simulate


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_sync_without_compression_equals_one_process(workers, optimizer):
    job = toy_job.job(samples=103, optimizer=optimizer, sampler=fixed_order(103))
    summary = train(job, workers, epochs=2, **EXACT)
    assert (summary["samples"], summary["rounds"]) == (206, math.ceil(22 / workers))
    assert_same_weights(read_model(summary["folder"]), train_alone(job, workers, epochs=2).state_dict())


@pytest.mark.parametrize(("workers", "round_batches"), [(1, 4), (3, 2), (2, 5)])
def test_sync_rounds_do_not_depend_on_the_worker_count(workers, round_batches):
    job = toy_job.job(samples=103, sampler=fixed_order(103), schedule="linear", warmup=0.25, clip=0.3)
    summary = train(job, workers, round_batches=round_batches, **EXACT)

    def factor(before, after):
        return min(1, after / 0.25) * min(1, (1 - before) / 0.75)

    assert_same_weights(read_model(summary["folder"]), train_alone(job, round_batches, factor=factor).state_dict())


def test_local_with_one_worker_and_no_compression_equals_one_process():
    job = toy_job.job(samples=303, sampler=fixed_order(303), schedule="linear", clip=0.5)
    summary = train(job, 1, mode="local", up="none", down="none", local_steps=4)
    expected = train_alone(job, 1, factor=lambda before, after: 1 - before)
    assert_same_weights(read_model(summary["folder"]), expected.state_dict())


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("mode", [*MODES, "auto"])
def test_every_mode_learns(mode, workers):
    job = toy_job.job(samples=3000, schedule="linear")
    summary = simulate(job, workers, mode=mode, out="run")
    model = job.model().eval()
    model.load_state_dict(read_model(summary["folder"]))
    inputs, labels = job.val().tensors
    accuracy = (model(inputs).argmax(1) == labels).float().mean().item()
    assert accuracy > 0.85
    assert summary["validation"]["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert all(worker["batches"] for worker in summary["workers"].values())


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "int4", "sign", "topk:0.2", "lowrank:2"])
@pytest.mark.parametrize("mode", ["sync", "local"])
def test_every_codec_learns_in_both_directions(mode, codec):
    summary = simulate(toy_job.job(schedule="linear"), 2, mode=mode, up=codec, down=codec, out="run")
    assert summary["validation"]["metrics"]["accuracy"] > 0.8
    assert not read_events("run", "resync")


def test_a_run_survives_a_change_of_steps_and_density(monkeypatch):
    plans = []

    def changing(settings, measured, *more, make_plan=replanning.make_plan):
        plans.append(make_plan(settings, measured, *more).plan)
        steps, density = (2, 0.5) if len(plans) < 4 else (9, 0.1)
        codecs = dict.fromkeys(("up", "down"), f"topk:{density}")
        return Proposal(msgspec.structs.replace(plans[-1], local_steps=steps, **codecs))

    monkeypatch.setattr(replanning, "make_plan", changing)
    summary = simulate(toy_job.job(samples=3000, schedule="linear"), 2, step=0.006, mode="local", out="run")
    assert [event["plan"] for event in read_events(summary["folder"], "plan")] == [
        "local, H=2, up topk:0.5, down topk:0.5",
        "local, H=9, up topk:0.1, down topk:0.1",
    ]
    assert summary["samples"] == 3000
    assert summary["validation"]["metrics"]["accuracy"] > 0.85


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("mode", MODES)
def test_each_sample_is_applied_once_an_epoch(mode, workers):
    seen = Counter()

    def counted(model, batch):
        seen.update(batch[2].tolist())
        return cross_entropy(model, batch)

    dataset = torch.utils.data.TensorDataset(*toy_job.points(203, 1).tensors, torch.arange(203))
    staleness = {} if mode == "sync" else {"staleness": 1000}  # so that no batch is computed twice
    job = toy_job.job(train=lambda: dataset, val=None, loss=cross_entropy)
    with Cluster(job, min_workers=workers, mode=mode, epochs=3, **staleness) as cluster:
        for _ in range(workers):
            cluster.add_worker(dataclasses.replace(job, loss=counted))  # the server's audits run batches too
        summary = cluster.finish()
    assert seen == dict.fromkeys(range(203), 3)
    assert summary["samples"] == sum(worker["samples"] for worker in summary["workers"].values()) == 609


@pytest.mark.parametrize("staleness", [0, 2])
def test_async_applies_nothing_staler_than_its_bound(staleness, monkeypatch):
    ages = []
    add = Outbox.add

    def spy(self, action):
        ages.extend([action.staleness] if getattr(action, "accepted", False) else [])
        add(self, action)

    monkeypatch.setattr(Outbox, "add", spy)
    assert train(toy_job.job(samples=400), 3, mode="async", staleness=staleness)["samples"] == 400
    assert len(ages) == 40
    assert max(ages) <= staleness


def test_a_fraction_of_an_epoch_and_drop_last():
    assert train(toy_job.job(samples=100), epochs=1.5)["samples"] == 150
    assert train(toy_job.job(samples=103, drop_last=True), epochs=2)["samples"] == 200


def test_figures_are_bytes_really_sent():
    summary = train(toy_job.job(samples=400, width=2000), mode="sync", up="fp16", down="int8")
    weights = summary["weights"]
    for worker in summary["workers"].values():
        assert worker["model_bytes_up"] == pytest.approx(2 * weights * worker["pushes"], rel=0.02)
        assert worker["model_bytes_down"] == pytest.approx(weights * summary["rounds"], rel=0.08)
        assert worker["data_bytes"] > worker["samples"] * 16 * 4
        assert worker["raw_bytes"] == 4 * weights * worker["pushes"]
        assert worker["compressed_bytes"] < worker["model_bytes_up"]
        assert min(worker[f"{kind}_seconds"] for kind in ("compute", "encode", "network", "waiting")) > 0
    assert summary["compression"]["ratio"] == pytest.approx(8 / 3, rel=0.05)
    assert len(read_events(summary["folder"], "loss")) == 40


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("mode", MODES)
def test_a_cuda_worker_and_a_cpu_worker_share_a_run(mode):
    with Cluster(toy_job.job(schedule="linear"), mode=mode, min_workers=2) as cluster:
        cluster.add_worker(device="cuda"), cluster.add_worker(device="cpu")
        assert cluster.finish()["validation"]["metrics"]["accuracy"] > 0.8
    assert not cluster.seen("resync")
