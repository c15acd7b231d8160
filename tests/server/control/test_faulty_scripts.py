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
from gradwire.server.control.script_losses import Losses
from harness import PATIENCE, Cluster, in_thread, read_events, wait_until
from loops import accuracy, mlp, where


def learning(step):
    return 0.3 + 2 * math.exp(-step / 20)


def verdicts(third, is_shared, others=learning, every=(1, 1, 1), joins_at=0, noise=0.2, loops=None):
    """Three loops, each of which steps at `every`th tick. The curves give a loop's loss at a step of its own."""
    lots, loops, found = random.Random(0), loops or [Losses(), Losses(), Losses()], {}
    for tick, (index, own) in itertools.product(range(600), enumerate(loops)):
        if tick % every[index] == 0 and index not in found and (index < 2 or tick >= joins_at):
            loss = (others, others, third)[index](own.steps) * lots.lognormvariate(0, noise)
            if evidence := own.note(loss, [each for each in loops if each is not own], is_shared, every[index] > 3):
                found[index] = (own.steps, evidence)
    return found


@pytest.mark.parametrize(
    ("third", "is_shared", "within", "words"),
    [
        (lambda step: -2.3 * 1.3**step, False, 20, "ran from -"),
        (lambda step: 2.3 * 1.3**step, False, 20, "ran from"),
        (lambda step: 2.3 + step, False, 40, "ran from"),
        (lambda step: learning(step) * 1.3 ** max(0, step - 300), False, 330, "ran from"),
        (lambda step: -2.3 - step / 10, False, 130, "never negative"),
        (lambda step: 0.0, False, 32, "exactly zero"),
        (lambda step: 2.4, True, 100, "stayed at about 2."),
        (lambda step: learning(step) if step < 300 else 2.4, True, 340, "stayed at about 2."),
    ],
)
def test_a_loss_that_runs_away_is_void_or_is_stuck_on_shared_data_is_evidence(third, is_shared, within, words):
    found = verdicts(third, is_shared, noise=0.05)
    assert list(found) == [2] and found[2][0] <= within and words in found[2][1]


def overshooting(step):
    return learning(step) + (2.0 ** (step - 3) if 3 < step < 10 else 0)


@pytest.mark.parametrize(
    ("third", "is_shared", "fields"),
    [
        pytest.param(lambda step: 2.3, False, {}, id="private data that stays hard"),
        pytest.param(lambda step: 1000 * learning(step), False, {}, id="private data of another scale"),
        pytest.param(lambda step: 4 * learning(step) - 8, False, {}, id="a log density that turns negative"),
        pytest.param(lambda step: max(0.0, 1 - step / 10), False, {}, id="a margin that is met"),
        pytest.param(lambda step: learning(step) + 200 * (step > 50), False, {}, id="a loss that gains a term"),
        pytest.param(lambda step: 2.3 + step / 30, False, {}, id="data that gets harder"),
        pytest.param(lambda step: 2.3 + step, False, {"every": (1, 1, 10)}, id="a slow loop's classes are forgotten"),
        pytest.param(overshooting, False, {"others": overshooting, "every": (2, 2, 1), "joins_at": 6}, id="overshoot"),
        pytest.param(lambda step: 0.0, False, {"others": lambda step: 0.0}, id="nobody has a loss"),
        pytest.param(learning, True, {"every": (1, 1, 10)}, id="a slow loop that the updates do not help"),
        pytest.param(learning, True, {"joins_at": 300}, id="a late one"),
        pytest.param(lambda step: 8 * learning(step), True, {}, id="others divide by their accumulation"),
        pytest.param(lambda step: 8 * 0.5, True, {"joins_at": 300}, id="the same for a late one"),
    ],
)
def test_honest_losses_are_no_evidence(third, is_shared, fields):
    assert verdicts(third, is_shared, **fields) == {}


@pytest.mark.parametrize(
    ("third", "every", "is_doubted"),
    [
        pytest.param(lambda step: 2.4, 1, True, id="it stays at its start"),
        pytest.param(lambda step: 2.4, 5, False, id="a slow loop's classes are forgotten"),
        pytest.param(lambda step: learning(step / 10), 1, False, id="it learns ten times slower"),
        pytest.param(lambda step: 10 * learning(step), 1, False, id="another scale"),
    ],
)
def test_private_data_on_which_nothing_is_learnt_is_only_doubted(third, every, is_doubted):
    loops = [Losses(), Losses(), Losses()]
    assert verdicts(third, False, every=(1, 1, every), noise=0.05, loops=loops) == {}
    assert [bool(each.doubt) for each in loops] == [False, False, is_doubted]


@pytest.mark.parametrize(
    ("scale", "is_shared", "fields", "is_odd"),
    [
        (100, True, {}, True),
        (8, True, {}, False),
        (100, False, {}, False),
        (100, True, {"every": (1, 1, 5)}, False),
        (1, True, {"joins_at": 300}, False),
    ],
)
def test_a_loss_far_out_of_scale_on_shared_data_is_only_doubted(scale, is_shared, fields, is_odd):
    loops = [Losses(), Losses(), Losses()]
    assert verdicts(lambda step: scale * learning(step), is_shared, loops=loops, **fields) == {}
    assert [bool(each.odd_scale) for each in loops] == [False, False, is_odd]


def test_a_loop_on_shared_data_is_not_held_against_loops_on_private_data():
    own, others = Losses(), [Losses(), Losses()]
    for step in range(200):
        for other in others:
            other.note(learning(step), [], False, False)
        assert own.note(2.4, others, True, False) is None


def test_of_two_loops_neither_is_accused():
    own, other = Losses(), Losses()
    for step in range(100):
        assert other.note(learning(step), [own], True, False) is own.note(1.3**step, [other], True, False) is None


def courses(third, steps, lag=0, has_remainder=False):
    """All that the third loop shows. Its curve takes the step, and the loop's own steps since the last update."""
    lots, loops, found = random.Random(0), [Losses(), Losses(), Losses()], set()
    for step, (index, own) in itertools.product(range(lag, 200), enumerate(loops)):
        loss = third(step - lag, (step - lag) % steps) if index == 2 else learning(step)
        others = [each for each in loops if each is not own]
        own.stretches.note(loss := loss * lots.lognormvariate(0, 0.05), step // steps)
        own.note(loss, others, False, False)
        found |= {own.course(others, has_remainder)} if index == 2 else set()
    return found - {None}


@pytest.mark.parametrize("lag", [0, 1, 2])
@pytest.mark.parametrize(
    ("third", "steps", "has_remainder", "wanted"),
    [
        pytest.param(lambda step, own: -learning(step), 2, True, {"climbs"}, id="negated"),
        pytest.param(lambda step, own: 2.3 + own / 20, 24, False, {"climbs"}, id="its steps raise it"),
        pytest.param(lambda step, own: 2.3 + step / 20, 4, True, {"climbs"}, id="they pile up in its remainder"),
        pytest.param(lambda step, own: learning(step / 3), 2, False, {"falls"}, id="the updates lower it"),
        pytest.param(lambda step, own: learning(step / 3), 2, True, set(), id="its remainder may be what lowers it"),
        pytest.param(lambda step, own: -9 + learning(step), 2, True, set(), id="a log density"),
        pytest.param(lambda step, own: 2.3 + step / 20, 24, False, set(), id="data that gets harder"),
        pytest.param(lambda step, own: 2.3 + step / 20 - own, 2, True, set(), id="a minority that is forgotten"),
        pytest.param(lambda step, own: 2.3 - own * step / 4000, 24, False, set(), id="a minority under a warm-up"),
    ],
)
def test_the_course_of_a_loss_tells_a_reversed_loop_from_a_minority(third, steps, has_remainder, wanted, lag):
    assert courses(third, steps, lag, has_remainder) == wanted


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
    monkeypatch.setattr("gradwire.server.control.scripts._SLOW", math.inf)  # threads take turns unevenly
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
    monkeypatch.setattr("gradwire.server.control.scripts._SLOW", math.inf)
    monkeypatch.setattr("gradwire.server.model.strays._LIKE_PACE", 1e9)
    monkeypatch.setattr("gradwire.server.model.strays._BLIND_COMPARISONS", 2)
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
