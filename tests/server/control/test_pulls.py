"""A worker pulls what it lacks and no more, and catches up afterwards."""

import contextlib

import pytest
import torch
from torch import nn

import gradwire
import toy_job
from gradwire.launch.shaper import Shaper
from gradwire.monitor.figures import transfer_line
from gradwire.server.model import update_log
from harness import EXACT, Cluster, read_model, wait_until
from reference import assert_same_weights, train_alone


def job(head=0.0, running_mean=0.0, frozen=0.0, **fields):
    def model():
        layers = nn.Sequential(nn.Linear(16, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 4))
        layers[1].running_mean.fill_(running_mean)
        layers[0].bias.requires_grad_(False).fill_(frozen)
        nn.init.constant_(layers[2].weight, head)
        return layers

    return toy_job.job(samples=30, model=model, optimizer="sgd", sampler=lambda epoch: range(30), **fields)


@pytest.mark.parametrize(
    ("own", "values"), [({}, 0), ({"head": 1.0}, 8000), ({"running_mean": 1.0}, 2000), ({"frozen": 1.0}, 2000)]
)
def test_only_the_tensors_that_differ_are_pulled(own, values):
    with Cluster(job(), **EXACT) as cluster:
        cluster.add_worker(job(**own))
        summary = cluster.finish()
    assert summary["pull_bytes"] == pytest.approx(4 * values, abs=200)
    assert_same_weights(read_model(summary["folder"]), train_alone(job(), 1).state_dict())


def other_first_weights(**fields):
    usual = toy_job.job(**fields)

    def model():
        torch.manual_seed(1)
        return usual.model()

    return gradwire.Job(**vars(usual) | {"model": model})


def test_a_slow_joiner_shows_its_progress_and_catches_up_past_the_usual_log(monkeypatch):
    monkeypatch.setattr(update_log, "_MAX_BYTES", 20_000)
    fields = {"width": 15_000, "step_seconds": 0.02}  # 1.3 MB
    with Cluster(toy_job.job(**fields), local_steps=2, up="topk:0.01", down="topk:0.02", epochs=1e6) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("round"))
        with contextlib.closing(Shaper(cluster.server.address, 5e5, 1e9)) as link:
            joiner = cluster.add_worker(other_first_weights(**fields), server=str(link.address), name="slow")
            (own,) = wait_until(lambda: [pull for pull in joiner.client.transfers() if pull.done])
            (seen,) = wait_until(lambda: cluster.server.snapshot.transfers)
            wait_until(lambda: any("slow" in event["by"] for event in cluster.seen("round")))
            cluster.server.stop()
            summary = cluster.finish()
    assert transfer_line(own).startswith("pulling the model [#")
    assert transfer_line(seen).endswith("% of 1.26 MB")
    assert summary["workers"]["slow"]["pull_bytes"] == pytest.approx(4 * summary["weights"], rel=0.01)


def test_a_joiner_that_the_updates_outrun_is_named():
    fields = {"width": 3000, "step_seconds": 0.002}
    with Cluster(toy_job.job(**fields), epochs=1e6, **EXACT) as cluster:
        cluster.add_worker()
        with contextlib.closing(Shaper(cluster.server.address, 3e5, 1e9)) as link:
            cluster.add_worker(other_first_weights(**fields), server=str(link.address), name="slow")
            assert "slow cannot catch up" in wait_until(lambda: cluster.seen("finding", kind="behind"))[0]["text"]
