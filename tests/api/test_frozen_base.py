"""A large frozen base stays where it is. Here every base counts as large, unless a test says otherwise."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradwire
from gradwire.cli.main import main
from gradwire.core.errors import JobDiffersError, UsageError
from gradwire.core.model import base
from gradwire.core.model.fingerprints import fingerprint_of, is_same
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from harness import TESTS, read_model
from loops import EXACT, POINTS, findings
from simulated import STEP, simulate, simulation

WIDTH = 512
BASE = {"0.weight", "0.bias", "3.weight", "3.bias"}
JOB = """
import torch, gradwire, toy_job
from test_frozen_base import network

def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

def thaw(model, steps=[]):
    steps.append(1), model[0].requires_grad_(len(steps) > 6)

def job(val="", thaws=""):
    plain = toy_job.job(samples=200)
    optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.01)
    return gradwire.Job(model=lambda: network(None), train=plain.train, val=plain.val if val else None,
                        optimizer=optimizer, batch_size=10, after_step=thaw if thaws else None)
"""


@pytest.fixture(autouse=True)
def every_base_is_large(monkeypatch):
    monkeypatch.setattr(base, "MOST_SENT_BYTES", 0)
    monkeypatch.syspath_prepend(TESTS / "api")


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(torch.initial_seed() if seed is None else seed)
    layers = nn.Linear(16, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)
    layers[0].requires_grad_(False), layers[3].requires_grad_(False)
    return nn.Sequential(*layers).to(dtype)


def script(model, epochs=2, thaws_in=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    with gradwire.join(model, optimizer, server=ADDRESS) as run:
        for epoch in range(epochs):
            model[0].requires_grad_(thaws_in is not None and epoch >= thaws_in)
            for inputs, labels in run.batches(POINTS, 32):
                loss = nn.functional.cross_entropy(model(inputs.to(model[0].weight.dtype)).float(), labels)
                sleep(STEP), optimizer.zero_grad(), loss.backward(), optimizer.step()
    return model


def run_copies(*models, words=(), **settings):
    """The first brings the model."""
    with simulation(None, **{"min_workers": len(models), "out": "run", **EXACT, **settings}) as running:
        copies = []
        for number, model in enumerate(models):
            copies.append(running.spawn(f"w{number}", lambda model=model: script(model, *words)))
            running.run_until(lambda: running.server.has_model)
        return running.finish(), [each.outcome for each in copies]


def loss_of(model):
    return nn.functional.cross_entropy(model.eval()(POINTS.tensors[0]), POINTS.tensors[1])


def same(one, other, names=None):
    assert all(torch.equal(one[name], other[name]) for name in names or {*one, *other})


def test_it_is_neither_sent_nor_stored_and_export_puts_it_back(capsys):
    summary, (first, second) = run_copies(network(), network(), local_steps=10)
    trained, state = read_model("run"), first.result().state_dict()
    assert (summary["status"], summary["samples"]) == ("completed", 1280) and trained.keys() == state.keys() - BASE
    same(trained, second.result().state_dict(), trained), same(state, network().state_dict(), BASE)
    assert summary["model_bytes_up"] + summary["pull_bytes"] < WIDTH**2
    assert sum(path.stat().st_size for path in Path("run").rglob("*")) < WIDTH**2

    torch.save({f"module.{name}": value for name, value in network().state_dict().items()}, "base.pt")
    torch.save(network(seed=1).state_dict(), "other.pt")
    for words, complaint in [([], "with --base"), (["--base", "other.pt"], "other values in 0.weight")]:
        assert main(["export", "run", *words]) == 2 and complaint in capsys.readouterr().err
    assert main(["export", "run", "--base", "base.pt"]) == 0
    same(torch.load("run/whole.pt"), state)
    assert main(["export", "run", "--base", "base.pt"]) == 2 and "is there already" in capsys.readouterr().err


def test_a_small_one_still_travels_and_is_in_the_result(monkeypatch):
    monkeypatch.setattr(base, "MOST_SENT_BYTES", 10**7)
    _, (first, second) = run_copies(network(), network(seed=1))
    same(read_model("run"), second.result().state_dict()), same(read_model("run"), first.result().state_dict())


@pytest.mark.parametrize(("dtype", "most_sent"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 10**7)])
def test_another_base_is_refused_with_its_tensor_named(dtype, most_sent, monkeypatch):
    monkeypatch.setattr(base, "MOST_SENT_BYTES", most_sent)
    other = network(dtype=dtype)
    other[3].weight.data[7, 7] += 1.0 if dtype == torch.bfloat16 else 0.01
    summary, (_, refused) = run_copies(network(), other, min_workers=1)
    assert summary["status"] == "completed" and isinstance(refused.exception(), JobDiffersError)
    assert "3.weight has other values." in str(refused.exception())


@pytest.mark.parametrize("most_sent", [0, 10**7])
def test_the_same_base_in_other_precisions_trains_along(most_sent, monkeypatch):
    monkeypatch.setattr(base, "MOST_SENT_BYTES", most_sent)
    kinds = (torch.bfloat16, torch.float16, torch.float32)
    summary, copies = run_copies(*(network(dtype=dtype) for dtype in kinds))
    assert summary["status"] == "completed" and loss_of(copies[2].result()) < 0.85 * loss_of(network())
    assert {each["text"] for each in findings(summary, "precision")} == {
        f"w{number} holds the same frozen weights in {name}, where the run began with bfloat16, and trains along."
        for number, name in ((1, "float16"), (2, "float32"))
    }
    for dtype, copy in zip(kinds, copies, strict=True):
        same(copy.result().state_dict(), network(dtype=dtype).state_dict(), BASE)
        for name in ("4.weight", "1.running_var"):
            assert torch.equal(copy.result().state_dict()[name], read_model("run")[name].to(dtype))


def test_a_tensor_that_thaws_is_shared_from_then_on_and_across_a_resume():
    summary, (first, second) = run_copies(network(), network(dtype=torch.bfloat16), words=(2, 1))
    assert (summary["samples"], read_model("run").keys() & BASE) == (1280, {"0.weight", "0.bias"})
    same(read_model("run"), first.result().state_dict(), read_model("run"))
    assert torch.equal(second.result()[0].weight, first.result()[0].weight.bfloat16())
    moved = (first.result()[0].weight - network()[0].weight).norm()

    summary, (again,) = run_copies(network(), words=(3, 0), resume=True, epochs=3)
    assert summary["attempts"] == 2 and (again.result()[0].weight - network()[0].weight).norm() > moved > 0
    with pytest.raises(JobDiffersError, match=r"3\.weight has other values"):
        run_copies(network(seed=1), words=(4, 1), resume=True, epochs=4)


@pytest.mark.parametrize("val", ["", "yes"])
def test_a_jobs_server_holds_the_base_only_to_validate(val):
    Path("job.py").write_text(JOB)
    with simulation("job.py", args={"val": val}, out="run", **EXACT) as running:
        running.add_worker(STEP)
        summary, layout = running.finish(), running.server._setup.model.layout
    held = sum(tensor.untyped_storage().nbytes() for tensor in layout.tensors(layout.base))
    assert (held > 4 * WIDTH**2 if val else held < 100) and not read_model("run").keys() & BASE
    assert summary["pull_bytes"] < 1000 and simulate("job.py", 1, out="run", resume=True, epochs=2)["samples"] == 400
    assert main(["export", "run", "--base", "job.py"]) == 0
    same(torch.load("run/whole.pt"), network().state_dict(), BASE)
    if val:
        assert main(["export", "run", "--base", "job.py", "--best"]) == 0
        (model := network().eval()).load_state_dict(torch.load("run/best-whole.pt"))
        inputs, labels = running.server._setup.job.definition.val().tensors
        best = json.loads(Path("run/summary.json").read_text())["best_validation"]["loss"]
        assert nn.functional.cross_entropy(model(inputs), labels).item() == pytest.approx(best, rel=1e-4)
    Path("job.py").write_text(JOB.replace("network(None)", "network(5)"))
    with pytest.raises(UsageError, match=r"the frozen base has changed: 0\.weight"):
        simulate("job.py", 1, out="run", resume=True, epochs=3)


@pytest.mark.parametrize("mode", ["local", "sync"])
def test_a_jobs_base_may_thaw(mode):
    Path("job.py").write_text(JOB)
    assert simulate("job.py", 2, args={"thaws": "yes"}, out="run", mode=mode)["samples"] == 200
    assert 0 < (read_model("run")["0.weight"] - network()[0].weight).abs().max() < 0.5


def test_a_base_thaws_on_workers_whose_server_has_dropped_it():
    thawing = "loss=lambda m, b, steps=[]: (steps.append(1), m[0].requires_grad_(len(steps) > 6), loss(m, b))[2]"
    Path("job.py").write_text(JOB.replace("batch_size=10", f"batch_size=10, {thawing}"))
    assert simulate("job.py", 2, out="run", mode="sync")["samples"] == 200
    assert 0 < (read_model("run")["0.weight"] - network()[0].weight).abs().max() < 0.5


def test_what_init_from_changes_in_the_base_reaches_the_workers():
    state = network().state_dict() | {"0.weight": network(seed=1)[0].weight.detach()}
    torch.save(state, "start.pt")
    _, (copy,) = run_copies(network(), init_from="start.pt")
    same(copy.result().state_dict(), state, BASE)
    assert read_model("run").keys() & BASE == {"0.weight"}


def test_a_stored_run_with_a_base_opens_whole():
    """It is `run_copies(network(), words=(1,))`."""
    shutil.copytree(TESTS / "stored_runs" / "base-2", "run")
    assert main(["report", "run"]) == 0
    before, (summary, (copy,)) = read_model("run"), run_copies(network(), resume=True, epochs=2)
    assert (summary["samples"], summary["attempts"]) == (1280, 2) and read_model("run").keys() == before.keys()
    (stored := network()).load_state_dict(before, strict=False)
    assert loss_of(copy.result()) < loss_of(stored) < loss_of(network())


@given(st.integers(0, 99), st.sampled_from([1, 33, 4096, 300_000]), st.sampled_from([1e-6, 0.02, 30.0]), st.booleans())
def test_rounding_never_makes_another_tensor_and_training_does(seed, size, scale, is_constant):
    noise = torch.randn(2, size, generator=torch.Generator().manual_seed(seed))
    values = scale * (noise[0, :1].expand(size) if is_constant else noise[0])
    forms = [values, values.half(), values.bfloat16(), values.bfloat16().float(), values.half().float()]
    prints = [fingerprint_of(each) for each in forms]
    assert all(is_same(one, other, size) for one in prints[:4] for other in prints[:4])
    if size > 1000 and scale > 1e-3:
        assert is_same(prints[0], prints[4], size)
        assert not any(is_same(one, fingerprint_of(values * (1 + 0.05 * noise[1])), size) for one in prints)
