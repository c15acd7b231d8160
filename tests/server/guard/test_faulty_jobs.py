"""One faulty worker of three is set aside and others do its batches again. Honest ones are left alone."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import toy_job
from gradwire.core.errors import GradwireError
from gradwire.core.job.datasets import Data
from gradwire.core.job.source import open_job
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.server.data.ledger import Ledger
from gradwire.server.guard.audits import Auditor
from gradwire.server.job.recomputing import Recomputer
from harness import EXACT, Cluster, read_model, train
from reference import assert_same_weights, fixed_order, train_alone
from simulated import STEP, simulation, train_until

SAMPLES = 2400
SETTINGS = {"sync": {"mode": "sync"}, "sparse": {"local_steps": 2, "up": "topk:0.05", "down": "topk:0.1"}}


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def noise(model, batch):
    """An honest loss, with a random gradient of the right size."""
    loss = cross_entropy(model, batch)
    pairs = zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True)
    wrong = sum((weight * torch.randn_like(weight) * true.square().mean().sqrt()).sum() for weight, true in pairs)
    return loss.detach() + (wrong - wrong.detach())


FAULTS = {
    "flipped": lambda model, batch: -cross_entropy(model, batch),
    "labels": lambda model, batch: cross_entropy(model, (batch[0], batch[1].roll(1))),
    "noise": noise,
    "scaled": lambda model, batch: 100 * cross_entropy(model, batch),
    "zeros": lambda model, batch: 0 * cross_entropy(model, batch),
    "weight": lambda model, batch: (cross_entropy(model, batch), 1e9),
}


def a_job(**fields):
    return toy_job.job(**{"samples": SAMPLES, "batch_size": 16, "width": 64} | fields)


def set_aside(summary):
    return [finding["worker"] for finding in summary["findings"] if finding["kind"] == "set_aside"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_faulty_worker_is_named_and_others_do_its_batches(setting, fault):
    with simulation(a_job(), min_workers=3, **SETTINGS[setting]) as running:
        running.add_worker(STEP), running.add_worker(STEP)
        faulty = running.add_worker(STEP, source=open_job(a_job(loss=FAULTS[fault])), name="faulty")
        summary = running.finish()
        with pytest.raises(GradwireError, match="set aside"):
            faulty.outcome.result(0)
    samples = {name: worker["samples"] for name, worker in summary["workers"].items()}
    assert set_aside(summary) == ["faulty"]
    assert samples["faulty"] == 0
    assert samples["w0"] + samples["w1"] == summary["samples"] == SAMPLES
    assert summary["validation"]["metrics"]["accuracy"] > 0.85


@pytest.mark.parametrize("setting", SETTINGS)
def test_slow_and_late_workers_pass_audit_after_audit(setting, monkeypatch):
    audited, audit = Counter(), Auditor._audit
    monkeypatch.setattr(Auditor, "_is_drawn", lambda *_: True)
    monkeypatch.setattr(Auditor, "_audit", lambda *given: audited.update([given[1].sender]) or audit(*given))
    with simulation(a_job(dropout=0.3), min_workers=2, epochs=1e6, **SETTINGS[setting]) as running:
        running.add_worker(STEP), running.add_worker(5 * STEP)
        running.run_until(lambda: running.server.snapshot.samples > SAMPLES / 2)
        running.add_worker(STEP)
        train_until(running, lambda: min(audited[f"w{i}"] for i in range(3)) > 24)
        running.server.stop()
        assert set_aside(running.finish()) == []


def test_of_two_workers_neither_is_accused():
    with Cluster(a_job(samples=800), min_workers=2, mode="sync") as cluster:
        cluster.add_worker(), cluster.add_worker(a_job(loss=FAULTS["flipped"]))
        assert set_aside(cluster.finish()) == []


def test_an_honest_outlier_in_gradient_or_weight_still_equals_dense_training():
    def loss(model, batch):
        return cross_entropy(model, batch) * (200 if 70 in batch[2] else 1), 300 if batch[2][0] % 70 == 10 else 3

    dataset = TensorDataset(*toy_job.points(240, 1).tensors, torch.arange(240))
    job = toy_job.job(train=lambda: dataset, val=None, loss=loss, sampler=lambda epoch: range(240), optimizer="sgd")
    summary = train(job, 3, **EXACT)
    assert_same_weights(read_model(summary["folder"]), read_model(train(job, 1, round_batches=3, **EXACT)["folder"]))
    assert set_aside(summary) == []


def test_a_server_that_cannot_run_the_job_trains_on(monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(Auditor, "_is_drawn", lambda *_: True)
    monkeypatch.setattr(Recomputer, "_backward", failing)
    job = toy_job.job(samples=300, sampler=fixed_order(300))
    assert_same_weights(read_model(train(job, 3, **EXACT)["folder"]), train_alone(job, 3).state_dict())
    assert caplog.text.count("no longer audited") == 1


@pytest.mark.parametrize("fault", ["flipped", "labels", "noise", "zeros", "none"])
def test_a_server_that_cannot_audit_goes_by_the_signs_alone(fault, monkeypatch):
    monkeypatch.setattr(Auditor, "is_working", False)
    job = a_job(samples=3 * SAMPLES)
    with simulation(job, min_workers=3, local_steps=2, up="int8", down="int8") as running:
        running.add_worker(0.01), running.add_worker(0.01)
        running.add_worker(0.01, source=open_job(dataclasses.replace(job, loss=FAULTS.get(fault))), name="third")
        assert set_aside(running.finish()) == ["third"] * (fault != "none")


def test_a_resumed_run_does_the_reopened_batches_of_earlier_epochs():
    job = dataclasses.replace(toy_job.job(), train=lambda: range(50))

    def work(ledger, most):
        feeder, done = Feeder(DataShape.of(job, Data(job, "train", 0)), 0, 3, ledger.restart_point), []
        while not ledger.exhausted:
            ledger.supply(*feeder.take())
        while len(done) < most and (ref := ledger.peek()):
            ledger.take(ref), ledger.complete(ref), done.append(ref)
        return done

    first, resumed = Ledger(), Ledger()
    done = work(first, 12)
    first.reopen(done[1::3])
    assert (first.samples, first.count_open_below(first.end_of_next(3))) == (80, 3)
    resumed.load_state_dict(first.state_dict())
    counted = [*done[0::3], *done[2::3], *work(resumed, 99)]
    assert np.bincount(np.concatenate([ref.indices for ref in counted])).tolist() == [3] * 50
    assert (resumed.samples, resumed.epochs_done, resumed.is_complete) == (150, pytest.approx(3), True)


def test_a_later_batch_that_was_given_back_does_not_hide_the_one_that_a_round_needs():
    job, ledger = dataclasses.replace(toy_job.job(), train=lambda: range(400)), Ledger()
    ledger.supply(*Feeder(DataShape.of(job, Data(job, "train", 0)), 0, 1).take())
    first = ledger.peek()
    later = ledger.peek_fresh(lambda shard: shard == first.shard)
    ledger.take(later), ledger.give_back(later)
    assert later.number > first.number and ledger.peek() is first
