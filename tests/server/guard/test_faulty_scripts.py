"""Scripts, whose batches the server cannot run, are judged by their losses."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

import gradwire
import toy_job
from gradwire.core.errors import GradwireError
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from loops import accuracy, mlp
from simulated import STEP, seen, simulation, train_until


def by_backward(loss, model):
    loss.backward()


def by_grad(loss, model):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
        parameter.grad = gradient


def unseen(loss, model):
    """As where gradients are computed by hand."""
    torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones(()))


def loop(
    name,
    is_shared,
    spoil=lambda loss: loss,
    keeps=lambda labels: labels >= 0,
    reports=False,
    differentiate=by_backward,
    maximize=False,
):
    """It trains at an uneven pace until the server stops it."""
    pace = random.Random(name)
    model, (inputs, labels) = mlp(), toy_job.points(200_000, seed=1).tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, maximize=maximize)
    with gradwire.join(model, optimizer, batch_size=20, name=name, log="quiet", server=ADDRESS) as run:
        own, lots = keeps(labels).nonzero()[:, 0], torch.Generator().manual_seed(run.index)
        private = (own[torch.randint(len(own), (20,), generator=lots)] for _ in itertools.count())
        for rows in run.batches(range(len(labels)), 20) if is_shared else private:
            sleep(STEP * pace.lognormvariate(0, 0.5))
            loss = spoil(functional.cross_entropy(model(inputs[rows]), labels[rows]))
            optimizer.zero_grad()
            differentiate(loss, model)
            if reports:
                run.report(loss)
            optimizer.step()
    return model


FAULTS = {
    "none": lambda loss: loss,
    "flipped": lambda loss: -loss,
    "flipped gradient": lambda loss: 2 * loss.detach() - loss,
    "zeros": lambda loss: 0 * loss,
}


def start(running, name, *arguments, **ways):
    return running.spawn(name, lambda: loop(name, *arguments, **ways)).outcome


def is_named(running, kind, worker):
    return any((each.kind, each.worker) == (kind, worker) for each in running.server.snapshot.findings)


def train_on(running, samples, loops):
    """The summary after so many more samples, and the loops' models."""
    wanted = running.server.snapshot.samples + samples
    train_until(running, lambda: running.server.snapshot.samples > wanted)
    running.server.stop()
    return running.finish(), [each.result(0) for each in loops]


@pytest.mark.parametrize(
    ("fault", "is_shared", "up", "ways"),
    [
        ("flipped", True, "topk:0.1", {}),
        ("flipped", False, "int8", {"differentiate": by_grad}),
        ("flipped gradient", True, "topk:0.1", {"reports": True}),
        ("flipped gradient", False, "topk:0.1", {}),
        ("flipped gradient", False, "int8", {}),
        ("zeros", False, "topk:0.1", {"reports": True}),
        ("none", False, "int8", {"maximize": True}),
    ],
)
def test_a_faulty_loop_is_named_and_its_steps_do_not_count(fault, is_shared, up, ways):
    with simulation(None, min_workers=3, local_steps=2, up=up) as running:
        honest = [start(running, name, is_shared, **ways | {"maximize": False}) for name in "ab"]
        faulty = start(running, "faulty", is_shared, FAULTS[fault], **ways)
        train_until(running, faulty.done)
        with pytest.raises(GradwireError, match="set aside"):
            faulty.result(0)
        summary, models = train_on(running, 10_000, honest)
    samples = {name: worker["samples"] for name, worker in summary["workers"].items()}
    assert [each["worker"] for each in summary["findings"] if each["kind"] == "set_aside"] == ["faulty"]
    assert samples["faulty"] == 0 and samples["a"] + samples["b"] == summary["samples"]
    assert [event["worker"] for event in seen(running, "redo")] == ["faulty"]
    assert accuracy(models[0]) > 0.85


def test_a_loop_that_learns_nothing_on_private_data_is_named_and_stays():
    with simulation(None, min_workers=3, local_steps=2) as running:
        loops = [start(running, name, False) for name in "ab"]
        loops.append(start(running, "stuck", False, lambda loss: loss - loss.detach() + math.log(4)))
        train_until(running, lambda: is_named(running, "stuck", "stuck"))
        summary, _ = train_on(running, 3_000, loops)
    named = [(each["kind"], each["worker"]) for each in summary["findings"] if each["kind"] in ("stuck", "set_aside")]
    assert named == [("stuck", "stuck")]


@pytest.mark.parametrize(
    ("spoil", "differentiate", "words"),
    [(lambda loss: 1000 * loss, by_backward, "its loss is about"), (FAULTS["flipped"], unseen, "run.report(loss)")],
    ids=["scaled", "flipped with no losses"],
)
def test_a_suspect_on_shared_data_is_named_and_stays(spoil, differentiate, words):
    with simulation(None, min_workers=3, local_steps=2) as running:
        loops = [start(running, name, True, differentiate=differentiate) for name in "ab"]
        loops.append(start(running, "odd", True, spoil, differentiate=differentiate))
        train_until(running, lambda: is_named(running, "suspect", "odd"))
        summary, _ = train_on(running, 3_000, loops)
    (finding,) = (each for each in summary["findings"] if each["worker"] == "odd" and each["kind"] == "suspect")
    assert words in finding["text"] and summary["workers"]["odd"]["samples"] > 0


def test_loops_that_each_hold_other_classes_are_left_alone():
    holdings = {"a": lambda labels: labels < 2, "b": lambda labels: labels < 2, "c": lambda labels: labels >= 2}
    with simulation(None, min_workers=3, local_steps=2) as running:
        loops = [start(running, name, False, keeps=keeps) for name, keeps in holdings.items()]
        train_until(running, lambda: running.server.has_model)
        summary, _ = train_on(running, 15_000, loops)
    assert [each for each in summary["findings"] if each["kind"] == "set_aside"] == []
