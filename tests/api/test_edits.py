"""What scripts do to their weights between two steps counts once, and all copies end with the same."""

import copy
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradwire
from gradwire.core.errors import PeerError
from gradwire.core.model.edits import DecodedEdit, describe_edit, encode_edit
from gradwire.core.model.layout import Layout
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from harness import PATIENCE, Cluster, read_model
from loops import EXACT, accuracy, batches, copies, findings, mlp, step
from reference import assert_same_weights
from simulated import STEP, simulate_copies, simulation

SPARSE = {"up": "topk:0.02", "down": "topk:0.02", "local_steps": 2}
FIRST = torch.randn(40, generator=torch.Generator().manual_seed(0))
OTHER = torch.randn(40, generator=torch.Generator().manual_seed(1))
EDITS = {
    "scaling": lambda weight: weight.mul_(0.5),
    "shift": lambda weight: weight.add_(1),
    "a vector added": lambda weight: weight.add_(OTHER),
    "one weight": lambda weight: weight[3].add_(5),
    "load": lambda weight: weight.copy_(OTHER),
    "pruning": lambda weight: weight.mul_(weight.abs() > weight.abs().median()),
}


def trainer(edit, when):
    """No step moves `knob`, so it shows how often the edit has counted."""

    def loop(settings):
        model = mlp()
        model.knob = nn.Parameter(FIRST.clone())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradwire.join(model, optimizer, **settings) as run:
            for number, batch in enumerate(batches(run.index, 40)):
                edit(model.knob.data) if number == when[run.index] else None
                step(model, optimizer, batch)
            edit(model.knob.data) if when[run.index] == 40 else None
        return model.state_dict()

    return loop


@pytest.mark.parametrize("when", [(10, 10), (6, 30), (40, 40), (6, 40), (0, 0), (None, 20)])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_counts_once_whenever_each_copy_makes_it(name, when):
    expected = FIRST.clone()
    EDITS[name](expected)
    with Cluster(None, min_workers=2, **EXACT) as cluster:
        owned, _ = copies(trainer(EDITS[name], when), cluster)
    torch.testing.assert_close(read_model(cluster.folder)["knob"], expected)
    for own in owned:
        assert_same_weights(own, read_model(cluster.folder), tolerance=0)


def test_a_copy_that_lags_makes_its_edit_on_the_weights_that_the_other_had():
    def loop(settings):
        model = mlp()
        model.knob = nn.Parameter(FIRST.clone())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradwire.join(model, optimizer, **settings) as run:
            for number, batch in enumerate(batches(run.index, 30)):
                if number == 10:  # half of what is left
                    model.knob.data *= model.knob.abs() > model.knob[model.knob != 0].abs().median()
                has_pruned.set() if (run.index, number) == (0, 11) else None
                assert (run.index, number) != (1, 9) or has_pruned.wait(PATIENCE)
                step(model, optimizer, batch)

    has_pruned = threading.Event()
    with Cluster(None, min_workers=2, **EXACT | {"local_steps": 3}) as cluster:
        copies(loop, cluster)
    assert int(read_model(cluster.folder)["knob"].count_nonzero()) == 20


@pytest.mark.parametrize("plan", [{}, SPARSE])
def test_copies_that_each_load_their_best_end_with_one_of_those(plan):
    def loop(settings):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        with gradwire.join(model, optimizer, **settings) as run:
            for number, batch in enumerate(batches(run.index, 60)):
                step(model, optimizer, batch)
                model[3].weight.data.clamp_(-0.3, 0.3)
                best = copy.deepcopy(model.state_dict()) if number <= 20 + 10 * run.index else best  # noqa: F821
            model.load_state_dict(best)
        return best

    with Cluster(None, min_workers=3, **plan) as cluster:
        bests, _ = copies(loop, cluster, 3)
    final = read_model(cluster.folder)
    assert any(all(torch.equal(final[name], best[name]) for name in final) for best in bests)


@pytest.mark.parametrize("plan", [{}, SPARSE])
def test_what_each_copy_keeps_pruned_is_zero_at_the_end(plan):
    def loop(settings):
        model, mask = mlp(), 1
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        with gradwire.join(model, optimizer, **settings) as run:
            for number, batch in enumerate(batches(run.index + 5, 150)):
                step(model, optimizer, batch)
                mask = model[0].weight.abs() > model[0].weight.abs().median() if number == 30 else mask
                model[0].weight.data *= mask
        return model, mask

    results, summary = simulate_copies(loop, **plan)
    model, kept = results[0][0], results[0][1] & results[1][1]
    assert torch.equal(model[0].weight != 0, kept) and accuracy(model) > 0.8
    assert summary["rounds"] < summary["pushes"] + 12  # an edit is a round, so the mask was none at most steps


def test_a_late_copy_that_loads_its_first_weights_in_the_block_undoes_nothing():
    def loop(steps, then):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        with gradwire.join(model, optimizer, server=ADDRESS):
            model.load_state_dict(mlp(seed=steps).state_dict())
            for batch in batches(5, steps):
                sleep(STEP), step(model, optimizer, batch)
            return then(model)

    with simulation(None, **EXACT) as running:
        running.spawn("first", lambda: loop(150, lambda _: sleep(5)))
        running.run_until(lambda: running.server.snapshot.batches >= 140)
        late = running.spawn("late", lambda: loop(1, lambda model: accuracy(copy.deepcopy(model))))
        running.finish()
    assert late.outcome.result(0) > 0.8


VALUES = st.lists(st.floats(-8, 8, width=32), min_size=9, max_size=9).map(torch.tensor)


@settings(max_examples=200)
@given(VALUES, VALUES, st.lists(st.booleans(), min_size=9, max_size=9), st.sampled_from([None, 0.0, 0.5, -3.0]))
def test_an_edit_turns_the_weights_that_it_saw_into_those_that_it_left(before, others, marks, slope):
    after = torch.where(torch.tensor(marks), others if slope is None else before * slope + others[0], before)
    if not torch.equal(before, after):
        payload = encode_edit([describe_edit("0", before, after, torch.finfo().eps)])
        DecodedEdit(payload, Layout(nn.ParameterList([before]))).apply_to(0, (result := before.clone()).view(-1))
        torch.testing.assert_close(result, after, rtol=1e-5, atol=1e-5)


@given(st.binary(max_size=40), st.integers(0, 60))
def test_a_damaged_edit_is_refused_or_stays_finite(junk, place):
    payload, weights = encode_edit([describe_edit("0", FIRST[:9], OTHER[:9], 1e-7)]), FIRST[:9].clone()
    try:
        edit = DecodedEdit(payload[:place] + junk + payload[place + len(junk) :], Layout(nn.ParameterList([weights])))
    except PeerError:
        return
    edit.apply_to(0, weights.view(-1))
    assert weights.isfinite().all()


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("load_at", range(8, 14))
def test_steps_from_before_a_load_are_not_pushed_after_it(load_at, is_stopped):
    def loop():
        model = nn.ParameterDict({"knob": torch.zeros(4)})
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with gradwire.join(model, optimizer, server=ADDRESS):
            for number in range(20):
                sleep(0.02)
                if number == load_at:
                    model["knob"].data.copy_(FIRST[:4])
                    running.server.stop() if is_stopped else None
                optimizer.zero_grad(), (model["knob"].sum() * (number < load_at)).backward(), optimizer.step()

    with simulation(None, "1gbit,90ms", **EXACT) as running:
        running.spawn("script", loop)
        assert not findings(running.finish(), "remainder")
        torch.testing.assert_close(read_model(running.folder)["knob"], FIRST[:4])
