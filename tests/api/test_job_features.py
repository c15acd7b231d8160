"""Whole-set metrics, the best model, a length in batches, ready batches and named parts of a loss."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import gradwire
import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import UsageError
from gradwire.server.job import validation
from gradwire.server.stats.replay import load_snapshot
from harness import EXACT, MODES, PATIENCE, in_thread, read_events, read_model, train, wait_until
from reference import assert_same_weights, train_alone

POINTS = toy_job.points(200, seed=1)


def macro_f1(model, batches):
    guesses, labels = map(torch.cat, zip(*((model(x).argmax(1), y) for x, y in batches), strict=True))
    scores = [
        2 * ((guesses == c) & (labels == c)).sum() / ((guesses == c).sum() + (labels == c).sum()) for c in range(4)
    ]
    return {"f1": sum(scores) / 4, "count": sum(len(y) for _, y in batches)}


def loaded(job, name):
    model = job.model().eval()
    model.load_state_dict(read_model("run", name))
    return model


def test_evaluate_sees_the_whole_validation_set():
    job = toy_job.job(samples=500, evaluate=macro_f1)
    metrics = train(job, 1, out="run")["validation"]["metrics"]
    assert metrics["count"] == 200
    assert metrics["f1"] == pytest.approx(float(macro_f1(loaded(job, "model.pt"), [job.val().tensors])["f1"]))


def test_best_picks_the_model_that_is_kept_reported_and_exported():
    exported = []
    job = toy_job.job(samples=500, evaluate=macro_f1, export=lambda model, _: exported.append(model.cpu().state_dict()))
    summary = train(job, 1, out="run", best="f1:min", export_best=True)  # the worst, so that it is not the last
    first = summary["first_validation"]["metrics"]
    assert summary["best_validation_metrics"] == first and first["f1"] < summary["validation"]["metrics"]["f1"]
    assert float(macro_f1(loaded(job, "best.pt"), [job.val().tensors])["f1"]) == pytest.approx(first["f1"])
    assert_same_weights(exported[0], read_model("run", "best.pt"))
    assert not torch.equal(read_model("run")["0.weight"], exported[0]["0.weight"])
    assert summary["verdict"]["kind"] == "improving"


@pytest.mark.parametrize(
    ("fields", "settings", "complaint"),
    [
        ({}, {"best": "acuracy:max"}, "no 'acuracy' \\(did you mean 'accuracy'"),
        ({}, {"best": "accuracy"}, "a metric and a direction"),
        ({"val": None}, {"best": "loss:min"}, "no val="),
        ({}, {"export_best": True}, "no export="),
        ({"evaluate": lambda model, batches: 0.5}, {}, "returned a float, not a dict"),
    ],
)
def test_mistakes_are_named_before_training(fields, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        gradwire.serve(toy_job.job(**fields), bind="127.0.0.1:0", **settings)


@pytest.mark.parametrize("mode", MODES)
def test_steps_sets_the_length_and_a_resume_extends_it(mode):
    job = toy_job.job(samples=100, schedule="linear")
    summary = train(job, 2, mode=mode, steps=25, out="run")
    assert (summary["status"], summary["batches"], summary["samples"]) == ("completed", 25, 250)
    assert read_events("run", "round")[-1]["lr"] < 1e-3
    assert train(job, 2, steps=33, out="run", resume=True)["batches"] == 33


def endless():
    for start in itertools.cycle(range(0, 200, 10)):
        yield tuple(tensor[start : start + 10] for tensor in POINTS.tensors)


class Endless(IterableDataset):
    def __iter__(self):
        return endless()


@pytest.mark.parametrize(
    "fields",
    [
        {"train": lambda: DataLoader(POINTS, 10)},
        {"train": endless},
        {"train": Endless, "batch_size": None},
        {"train": lambda: DataLoader(Endless(), None)},
        {"train": lambda: (POINTS[index % 200] for index in itertools.count()), "batch_size": 10},
    ],
)
def test_ready_batches_are_trained_as_they_come(fields):
    usual = toy_job.job(samples=200)
    job = gradwire.Job(model=usual.model, optimizer=usual.optimizer, val=lambda: DataLoader(POINTS, 64), **fields)
    train(job, 1, steps=15, out="run", **EXACT)
    summary = train(job, 1, steps=40, out="run", resume=True)
    assert (summary["batches"], summary["samples"]) == (40, 400)
    assert_same_weights(read_model("run"), train_alone(usual, 1, epochs=2).state_dict(), tolerance=1e-4)


def test_an_endless_validation_stream_is_cut_once_and_for_all(monkeypatch, caplog):
    monkeypatch.setattr(validation, "_ENDLESS_BATCHES", 30)
    job = toy_job.job(samples=100, val=lambda: DataLoader(Endless(), None), evaluate=macro_f1)
    assert train(job, 1)["validation"]["metrics"]["count"] == 300
    assert caplog.text.count("validation takes 30 batches") == 1


@pytest.mark.parametrize("has_total", [False, True])
def test_the_named_parts_of_a_loss_are_summed_and_plotted(has_total):
    def parts(model, batch):
        named = {"fit": functional.cross_entropy(model(batch[0]), batch[1]), "size": model[0].weight.square().mean()}
        return {**named, "loss": named["fit"]} if has_total else named

    scored = train(toy_job.job(samples=200, loss=parts), 1, out="run")["validation"]
    assert scored["loss"] == pytest.approx(scored["metrics"]["fit"] + scored["metrics"]["size"] * (not has_total))
    assert {"train/fit", "train/size", "validation/size"} <= load_snapshot(Path("run")).history.keys()


def test_a_report_draws_two_runs_side_by_side():
    for name in ("a", "b"):
        train(toy_job.job(samples=100), 1, out=name)
    assert main(["report", "a", "b"]) == 0
    page = Path("a/comparison/report.html").read_text()
    assert "Figures of a" in page and "Figures of b" in page and 'alt="validation"' in page


def test_a_central_server_steps_the_optimizer_that_it_is_given():
    class Signed(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.01})
            self.move = torch.sign  # torch's copy of an optimizer drops such attributes

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.01 * self.move(weight.grad)

    model = nn.Linear(16, 4)
    before = functional.cross_entropy(model(POINTS.tensors[0]), POINTS.tensors[1]).item()
    server = gradwire.CentralServer(model, POINTS, 10, "127.0.0.1", 0, optimizer=Signed(model.parameters()), epochs=2)
    serving = in_thread(server.start)
    wait_until(lambda: server.running or serving.done())
    gradwire.TrainingNode(model, server.address).train()
    assert serving.result(PATIENCE)["status"] == "completed"
    assert functional.cross_entropy(model(POINTS.tensors[0]), POINTS.tensors[1]).item() < 0.8 * before
