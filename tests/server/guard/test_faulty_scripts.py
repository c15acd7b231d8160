"""Scripts, whose batches the server cannot run, are judged by their losses."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

import gradwire
import toy_job
from gradwire.core.errors import GradwireError
from harness import PATIENCE, Cluster, in_thread, read_events, wait_until
from loops import accuracy, mlp, where


def by_backward(loss, model):
    loss.backward()


def by_grad(loss, model):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
        parameter.grad = gradient


def unseen(loss, model):
    """As where gradients are computed by hand."""
    torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones(()))


def loop(
    settings,
    name,
    is_shared,
    spoil=lambda loss: loss,
    keeps=lambda labels: labels >= 0,
    reports=False,
    differentiate=by_backward,
    maximize=False,
):
    """It trains until the server stops it."""
    model, (inputs, labels) = mlp(), toy_job.points(200_000, seed=1).tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, maximize=maximize)
    with gradwire.join(model, optimizer, batch_size=20, name=name, log="quiet", **settings) as run:
        own, lots = keeps(labels).nonzero()[:, 0], torch.Generator().manual_seed(run.index)
        private = (own[torch.randint(len(own), (20,), generator=lots)] for _ in itertools.count())
        for rows in run.batches(range(len(labels)), 20) if is_shared else private:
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


def train_on(cluster, samples):
    wanted = cluster.server.snapshot.samples + samples
    wait_until(lambda: cluster.server.snapshot.samples > wanted)
    cluster.server.stop()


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
    with Cluster(None, min_workers=3, local_steps=2, up=up) as cluster:
        honest = [in_thread(loop, where(cluster), name, is_shared, **ways | {"maximize": False}) for name in "ab"]
        with pytest.raises(GradwireError, match="set aside"):
            in_thread(loop, where(cluster), "faulty", is_shared, FAULTS[fault], **ways).result(PATIENCE)
        train_on(cluster, 10_000)
        summary, models = cluster.finish(), [each.result(PATIENCE) for each in honest]
    samples = {name: worker["samples"] for name, worker in summary["workers"].items()}
    assert [each["worker"] for each in summary["findings"] if each["kind"] == "set_aside"] == ["faulty"]
    assert samples["faulty"] == 0 and samples["a"] + samples["b"] == summary["samples"]
    assert [event["worker"] for event in read_events(cluster.folder, "redo")] == ["faulty"]
    assert accuracy(models[0]) > 0.85


def test_a_loop_that_learns_nothing_on_private_data_is_named_and_stays(monkeypatch):
    monkeypatch.setattr("gradwire.server.control.pushing.pushes._SLOW", math.inf)  # threads take turns unevenly
    with Cluster(None, min_workers=3, local_steps=2) as cluster:
        loops = [in_thread(loop, where(cluster), name, False) for name in "ab"]
        loops.append(in_thread(loop, where(cluster), "stuck", False, lambda loss: loss - loss.detach() + math.log(4)))
        wait_until(lambda: cluster.seen("finding", kind="stuck"))
        train_on(cluster, 3_000)
        summary = cluster.finish()
        for each in loops:
            each.result(PATIENCE)
    named = [(each["kind"], each["worker"]) for each in summary["findings"] if each["kind"] in ("stuck", "set_aside")]
    assert named == [("stuck", "stuck")]


@pytest.mark.parametrize(
    ("spoil", "differentiate", "words"),
    [(lambda loss: 1000 * loss, by_backward, "its loss is about"), (FAULTS["flipped"], unseen, "run.report(loss)")],
    ids=["scaled", "flipped with no losses"],
)
def test_a_suspect_on_shared_data_is_named_and_stays(monkeypatch, spoil, differentiate, words):
    # Threads take turns unevenly.
    monkeypatch.setattr("gradwire.server.control.pushing.pushes._SLOW", math.inf)
    monkeypatch.setattr("gradwire.server.guard.detector._LIKE_PACE", 1e9)
    monkeypatch.setattr("gradwire.server.guard.detector._BLIND_COMPARISONS", 2)
    with Cluster(None, min_workers=3, local_steps=2) as cluster:
        loops = [in_thread(loop, where(cluster), name, True, differentiate=differentiate) for name in "ab"]
        loops.append(in_thread(loop, where(cluster), "odd", True, spoil, differentiate=differentiate))
        wait_until(lambda: cluster.seen("finding", kind="suspect", worker="odd"))
        train_on(cluster, 3_000)
        summary = cluster.finish()
        for each in loops:
            each.result(PATIENCE)
    (finding,) = (each for each in summary["findings"] if each["worker"] == "odd" and each["kind"] == "suspect")
    assert words in finding["text"] and summary["workers"]["odd"]["samples"] > 0


def test_loops_that_each_hold_other_classes_are_left_alone():
    holdings = {"a": lambda labels: labels < 2, "b": lambda labels: labels < 2, "c": lambda labels: labels >= 2}
    with Cluster(None, min_workers=3, local_steps=2) as cluster:
        loops = [in_thread(loop, where(cluster), name, False, keeps=keeps) for name, keeps in holdings.items()]
        train_on(cluster, 15_000)
        summary = cluster.finish()
        for each in loops:
            each.result(PATIENCE)
    assert [each for each in summary["findings"] if each["kind"] == "set_aside"] == []
