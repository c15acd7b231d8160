"""Each finding on a run that has the fault, and healthy runs that must stay quiet."""

import itertools
import math
import random
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import toy_job
from gradwire.core.records import Rates, WorkerSnapshot
from gradwire.server.stats.checks.bottleneck import bottleneck
from gradwire.server.stats.checks.trend import has_levelled_off, loss_trend
from gradwire.server.stats.gradients import GradientWatch
from harness import EXACT, Cluster, read_events, wait_until
from loops import findings
from simulated import simulate

ABOUT_SPEED = {"link", "data", "straggler"}  # a toy's steps are so short that the machine decides these


def faults(summary):
    return {finding["kind"]: finding for finding in summary["findings"] if finding["kind"] not in ABOUT_SPEED}


def first_finding(cluster, kind):
    return wait_until(lambda: [event for event in cluster.seen("finding") if event["kind"] == kind], kind)[0]


def scaling_gradient(factor_at):
    """A loss under which the last layer's gradient is multiplied, by the number of the step."""
    steps = itertools.count()

    def loss(model, batch):
        weight = model[3].weight
        if torch.is_grad_enabled():
            factor = factor_at(next(steps))
            weight = weight.clone()
            weight.register_hook(lambda gradient: gradient * factor)
        return nn.functional.cross_entropy(nn.functional.linear(model[:3](batch[0]), weight, model[3].bias), batch[1])

    return loss


class WithIdleParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(16, 16).requires_grad_(False), nn.Linear(4, 4)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
        self.muted = nn.Linear(16, 4)

    def forward(self, inputs):
        return self.body(inputs + self.frozen(inputs)) + 0 * self.muted(inputs)


@pytest.mark.parametrize(
    ("mode", "fields"),
    [("sync", {}), ("async", {"optimizer": "sgd"}), ("local", {}), ("local", {"model": WithIdleParts})],
)
def test_a_healthy_run_is_quiet(mode, fields):
    summary = simulate(toy_job.job(**fields), 2, mode=mode, report_every="50ms")
    assert faults(summary) == {}
    assert summary["verdict"]["kind"] == "improving"
    assert summary["trend"]["kind"] != "rising"


def test_a_spike_names_the_worker_and_the_parameter():
    job = toy_job.job(samples=800, loss=scaling_gradient(lambda step: 300 if step in (40, 60) else 1), clip=1.0)
    summary = simulate(job, workers=1, out="run", **EXACT)
    spike = faults(summary)["spike"]
    assert (set(faults(summary)), spike["worker"], spike["parameter"], spike["count"]) == (
        {"spike"},
        "w0",
        "3.weight",
        2,
    )
    assert "on w0, in 3.weight" in spike["text"] and spike["seconds"] > 0
    assert [event["count"] for event in read_events("run", "finding") if event["kind"] == "spike"] == [1, 2]


def test_too_high_a_rate_explodes():
    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[0][:, :4])

    job = toy_job.job(samples=500, model=lambda: nn.Linear(16, 4), loss=loss)
    job = replace(job, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1.9))
    summary = simulate(job, workers=1, **EXACT)
    assert faults(summary)["exploding"]["parameter"] == "weight"
    assert summary["verdict"]["kind"] == "not improving"


def test_dead_units_make_the_gradient_vanish():
    def model():
        return nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4, bias=False))

    steps = itertools.count()

    def loss(model, batch):
        shift = 100 * (torch.is_grad_enabled() and next(steps) > 10)
        return nn.functional.cross_entropy(model[1:](model[0](batch[0]) - shift), batch[1])

    vanishing = faults(simulate(toy_job.job(samples=400, model=model, loss=loss), workers=1, report_every=60, **EXACT))[
        "vanishing"
    ]
    assert vanishing["worker"] == "w0" and vanishing["parameter"] == "0.weight"


def test_a_deep_stack_of_sigmoids_is_imbalanced():
    def model():
        return nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(16, 16), nn.Sigmoid())), nn.Linear(16, 4))

    imbalance = faults(simulate(toy_job.job(samples=50, model=model), workers=1))["imbalance"]
    assert imbalance["parameter"] in ("0.weight", "2.weight") and "24.weight" in imbalance["text"]


def test_a_non_finite_gradient_names_its_parameter():
    job = toy_job.job(samples=200, loss=scaling_gradient(lambda step: math.nan if step in (5, 6) else 1))
    summary = simulate(job, workers=1, **EXACT)
    found = faults(summary)["non-finite"]
    assert (found["worker"], found["parameter"], summary["samples"]) == ("w0", "3.weight", 200)


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_noisy_or_converging_norms_are_healthy_at_any_scale(scale):
    pick = random.Random(0)
    noisy = [scale * pick.lognormvariate(0, 0.5) for _ in range(5000)]
    converging = [norm * 0.995**step for step, norm in enumerate(noisy)]
    assert not list(GradientWatch().judge_norms("w", noisy, {}, loss_fell_by=0.0))
    assert not list(GradientWatch().judge_norms("w", converging, {}, loss_fell_by=0.99))
    assert {finding.kind for finding in GradientWatch().judge_norms("w", converging, {}, 0.0)} == {"vanishing"}


@pytest.mark.parametrize(("slope", "kind"), [(-0.003, "falling"), (0.0, "flat"), (0.003, "rising")])
def test_the_trend_is_judged_against_the_noise(slope, kind):
    pick = random.Random(1)
    points = [(step, 2 + slope * step + pick.gauss(0, 0.1)) for step in range(200)]
    assert loss_trend(points).kind == kind
    assert not (slope and has_levelled_off(points))


@pytest.mark.parametrize("with_validation", [True, False])
def test_a_plateau_stops_the_run_early_and_says_why(with_validation):
    job = toy_job.job(schedule=lambda progress: 0.0, **({} if with_validation else {"val": None}))
    summary = simulate(job, workers=1, epochs=10_000, early_stop=2, val_every="50ms", window=5, **EXACT)
    assert summary["status"] == "stopped"
    assert ("2 validations" if with_validation else "levelled off") in summary["stop_reason"]
    assert "plateau" in faults(summary)


def test_early_stopping_leaves_a_learning_run_alone():
    summary = simulate(toy_job.job(samples=400), workers=1, epochs=3, early_stop=2, **EXACT)
    assert (summary["status"], summary["stop_reason"]) == ("completed", None)


def worker(name, compute, waiting, for_data=0.0):
    return WorkerSnapshot(name, rates=Rates(batches=10, compute=compute, waiting=waiting, data_waiting=for_data))


@pytest.mark.parametrize(
    ("workers", "kind", "advice"),
    [
        ([worker("a", 0.95, 0.02), worker("b", 0.9, 0.05)], "compute", "are busy 9"),
        ([worker("a", 0.95, 0.02), worker("b", 0.2, 0.05)], "compute", "are busy 9"),
        ([worker("a", 0.3, 0.7), worker("b", 0.3, 0.7)], "link", "--local-steps"),
        ([worker("a", 0.3, 0.7, 0.6)], "data", "--loaders"),
        ([worker("a", 0.2, 0.8), worker("b", 0.95, 0.03)], "straggler", "b holds"),
    ],
)
def test_the_bottleneck_comes_with_a_remedy(workers, kind, advice):
    found = bottleneck(workers)
    assert found.kind == kind and advice in found.text


def test_a_straggler_is_named():
    summary = simulate(toy_job.job(), [0.002, 0.15], **EXACT)
    assert [finding["worker"] for finding in findings(summary, "straggler")] == ["w1"]


def test_slow_loading_is_found():
    def collate(items):
        time.sleep(0.1)
        return torch.utils.data.default_collate(items)

    with Cluster(toy_job.job(collate=collate, val=None), epochs=1000, loaders=1) as cluster:
        cluster.add_worker()
        assert "--loaders" in first_finding(cluster, "data")["text"]


def test_a_slow_link_is_found():
    (finding,) = findings(simulate(toy_job.job(), 1, "80mbit,100ms", step=0.002, **EXACT), "link")
    assert "--mode local" in finding["text"]


@pytest.mark.parametrize("seed", range(20))
def test_a_loss_that_has_fallen_is_never_called_flat_and_a_level_one_never_falling(seed):
    pick = random.Random(seed)

    def kind(curve, noise):
        return loss_trend([(step, curve(step) + pick.gauss(0, noise)) for step in range(120)]).kind

    assert kind(lambda step: 3 * (step + 1) ** -0.3, 0.3) in ("falling", "levelled")
    assert kind(lambda step: 3 * (step + 1) ** -0.3, 0.1) == "falling"
    assert kind(lambda step: 2.0, 0.3) == "flat"
