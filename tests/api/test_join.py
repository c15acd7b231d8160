"""Plain training loops as workers."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradwire
import toy_job
from gradwire.core.errors import GradwireError, UsageError
from gradwire.server.control.state.phase import Lifecycle
from gradwire.server.model.global_model import GlobalModel
from harness import PATIENCE, Cluster, in_thread, read_events, read_model, read_summary, wait_until
from loops import EXACT, accuracy, batches, findings, mlp, step, where
from reference import assert_same_weights
from simulated import simulate_copies


def private_loop(settings, seed=0, steps=60, on_step=lambda number: None):
    model = mlp(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with gradwire.join(model, optimizer, batch_size=10, **settings) as run:
        for number, batch in enumerate(batches(run.index + 10, steps)):
            on_step(number)
            run.report(step(model, optimizer, batch))
    return model, run.index


def busy_loop(settings):
    """Two optimizers, a scheduler, a scaler, clipping, a clamp after the step, an EMA and a layer that thaws."""
    model = nn.Sequential(*mlp())
    model.average = copy.deepcopy(model[3]).requires_grad_(False)
    model[0].requires_grad_(False)
    first, second = torch.optim.SGD(model[0].parameters(), 0.1, 0.9), torch.optim.Adam(model[1:4].parameters(), 1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    with gradwire.join(model, [second, first], **settings):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(second, 20)
        for number, (inputs, labels) in enumerate(batches(1, 20)):
            model[0].requires_grad_(number >= 7)
            model.zero_grad()
            scaler.scale(functional.cross_entropy(model[:4](inputs), labels)).backward()
            for optimizer in (second, first)[: 1 + (number >= 7)]:
                scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            model[3].weight.data = model[3].weight.data.clamp(-0.3, 0.3)
            for slow, fast in zip(model.average.parameters(), model[3].parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
    assert "step" not in vars(first)
    return model


def test_with_no_server_a_script_trains_alone():
    model, index = private_loop({})
    plain = mlp()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2)
    for batch in batches(10, 60):
        step(plain, optimizer, batch)
    assert index == 0
    assert_same_weights(model.state_dict(), plain.state_dict(), tolerance=0)
    with gradwire.join(plain, optimizer) as run:
        shared = run.batches(range(25), 10)
        assert len(shared) == 3 and sorted(torch.cat(list(shared)).tolist()) == list(range(25))


def test_one_loop_takes_the_very_steps_that_it_takes_alone():
    with Cluster(None, **EXACT) as cluster:
        model = busy_loop(where(cluster))
        summary = cluster.finish()
    assert (summary["status"], summary["batches"]) == ("completed", 20)
    assert_same_weights(model.state_dict(), busy_loop({}).state_dict(), tolerance=1e-4)
    assert_same_weights(read_model(cluster.folder), model.state_dict(), tolerance=0)


@pytest.mark.parametrize("settings", [{}, {"up": "topk:0.1", "local_steps": 2}])
def test_loops_with_private_data_end_with_the_same_trained_weights(settings):
    seeds_and_steps = enumerate((150, 150, 40))
    results, summary = simulate_copies(lambda given: private_loop(given, *next(seeds_and_steps)), 3, **settings)
    models, indices = zip(*results, strict=True)
    assert sorted(indices) == [0, 1, 2]
    assert (summary["status"], summary["batches"], summary["samples"]) == ("completed", 340, 3400)
    assert summary["loss"] < summary["losses"]["first"]
    for model in models:
        assert_same_weights(model.state_dict(), read_model("run"), tolerance=0)
        assert len({weight.untyped_storage().data_ptr() for weight in model.parameters()}) == 6
    assert accuracy(models[0]) > 0.85


def table_loop(settings, epochs, accumulation=1, fails_at=None, together=None):
    """Each sample adds 1 to its own weight."""
    model, seen = nn.ParameterList([torch.zeros(95)]), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with gradwire.join(model, optimizer, **settings) as run:
        shared = run.batches(range(95), 4)
        for _ in range(epochs):
            for number, batch in enumerate(shared):
                if together and not seen:  # or a quick loop might take every batch
                    together.wait(PATIENCE)
                if len(seen) == fails_at:
                    raise KeyError("the loop's own")
                seen.append(batch.tolist())  # first, since the run may end inside the step
                (-model[0][batch].sum()).backward()
                if number % accumulation == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    return [index for batch in seen for index in batch], model[0]


@pytest.mark.parametrize(("epochs", "flags", "accumulation"), [(3, {}, 1), (3, {}, 3), (1, {"epochs": 3}, 1)])
def test_a_shared_dataset_counts_each_sample_once_an_epoch(epochs, flags, accumulation):
    with Cluster(None, min_workers=2, **flags) as cluster:
        together = threading.Barrier(2)
        loops = [in_thread(table_loop, where(cluster), epochs, accumulation, together=together) for _ in range(2)]
        first, second = (loop.result(PATIENCE)[0] for loop in loops)
        summary = cluster.finish()
    assert first and second and sorted(first + second) == sorted(list(range(95)) * 3)
    assert (summary["status"], summary["samples"]) == ("completed", 285)


def test_an_error_in_one_loop_is_its_own_and_its_batches_go_to_the_other():
    with Cluster(None, min_workers=2, **EXACT) as cluster:
        together = threading.Barrier(2)
        failing, other = (in_thread(table_loop, where(cluster), 2, 1, at, together) for at in (1, None))
        assert repr(failing.exception(PATIENCE)) == repr(KeyError("the loop's own"))
        seen, table = other.result(PATIENCE)
        assert cluster.finish()["samples"] == 190
    assert len(seen) >= 190 - 4 and table.min() >= 1


def test_a_loop_that_validates_for_long_holds_nobody_up_and_loses_nothing():
    other_is_done = threading.Event()
    with Cluster(None, min_workers=2, timeout="1s") as cluster:
        pausing = in_thread(private_loop, where(cluster), on_step=lambda n: n == 9 and other_is_done.wait(PATIENCE))
        other = in_thread(private_loop, where(cluster), steps=200, on_step=lambda n: n == 199 and other_is_done.set())
        pausing.result(PATIENCE), other.result(PATIENCE)
        assert cluster.finish()["batches"] == 260


def test_a_stopped_run_takes_the_loop_out_of_its_block_and_can_be_resumed():
    with Cluster(None, out="run") as cluster:
        loop = in_thread(private_loop, where(cluster), steps=10**5)
        wait_until(lambda: cluster.seen("round"))
        cluster.server.stop()
        model, _ = loop.result(PATIENCE)
        stopped = cluster.finish()
    assert stopped["status"] == "stopped"
    assert_same_weights(model.state_dict(), read_model("run"), tolerance=0)
    with Cluster(None, out="run", resume=True) as cluster:
        later = mlp(seed=5)
        with gradwire.join(later, torch.optim.AdamW(later.parameters()), **where(cluster)):
            assert_same_weights(later.state_dict(), model.state_dict(), tolerance=0)
        assert cluster.finish()["batches"] == stopped["batches"]


def test_a_loop_that_ends_before_its_first_round_has_closed_completes_the_run(monkeypatch):
    def late(*arguments):
        wait_until(has_finished.is_set, "the loop's end")
        return model_step(*arguments)

    model_step, begin_flush, has_finished = GlobalModel.step, Lifecycle.begin_flush, threading.Event()
    monkeypatch.setattr(GlobalModel, "step", late)
    monkeypatch.setattr(Lifecycle, "begin_flush", lambda *arguments: has_finished.set() or begin_flush(*arguments))
    with Cluster(None, **EXACT) as cluster:
        private_loop(where(cluster), steps=3)
        summary = cluster.finish()
    assert (summary["status"], summary["batches"]) == ("completed", 3)


def test_a_loop_that_takes_no_step_does_not_complete_the_run():
    with Cluster(None, **EXACT) as cluster:
        model = mlp()
        with gradwire.join(model, torch.optim.SGD(model.parameters()), **where(cluster)):
            pass
        assert cluster.finish()["status"] == "stopped"


def test_a_bf16_loop_keeps_its_type():
    with Cluster(None, **EXACT) as cluster:
        model = mlp().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plain, plain_optimizer = copy.deepcopy((model, optimizer))
        with gradwire.join(model, optimizer, **where(cluster)):
            for batch in batches(1, 10):
                step(model, optimizer, batch), step(plain, plain_optimizer, batch)
        cluster.finish()
    assert_same_weights(read_model(cluster.folder), plain.state_dict(), tolerance=0.02)


def test_another_layout_is_refused_with_the_tensor_named():
    with Cluster(None, min_workers=2) as cluster:
        first = in_thread(private_loop, where(cluster))
        wait_until(lambda: cluster.seen("worker"))
        other = nn.Sequential(nn.Linear(16, 8))
        with pytest.raises(UsageError, match=r"0\.weight is float32\[8, 16\], trained here and float32\[32, 16\]"):
            with gradwire.join(other, torch.optim.SGD(other.parameters()), **where(cluster)):
                pass
        private_loop(where(cluster))
        first.result(PATIENCE)


@pytest.mark.parametrize("seeds", [(1, 1), (1, 2)])
def test_loops_that_take_the_same_steps_are_told_so(seeds):
    def loop(settings):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with gradwire.join(model, optimizer, **settings) as run:
            for batch in batches(seeds[run.index], 20):
                step(model, optimizer, batch)

    _, summary = simulate_copies(loop, **EXACT)
    assert bool(findings(summary, "duplicates")) == (seeds[0] == seeds[1])


@pytest.mark.parametrize(
    ("arguments", "keywords", "complaint"),
    [
        (lambda m: (m, torch.optim.SGD(mlp().parameters())), {}, "a weight that is not the model's"),
        (lambda m: (m.state_dict(), torch.optim.SGD(m.parameters())), {}, "not a Tensor"),
        (lambda m: (m, "adam"), {}, "not a str"),
        (lambda m: (m, torch.optim.SGD(m.parameters())), {"sever": 1}, "no keyword 'sever'"),
        (lambda m: (m, torch.optim.SGD(m.parameters())), {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_mistakes_are_named_before_any_connection(arguments, keywords, complaint):
    with pytest.raises(UsageError, match=complaint), gradwire.join(*arguments(mlp()), server="127.0.0.1:1", **keywords):
        pass


def test_jobs_and_scripts_do_not_mix():
    with Cluster(toy_job.job()) as cluster, pytest.raises(UsageError, match="that server runs a job"):
        private_loop(where(cluster))
    with Cluster(None) as cluster:
        assert "waits for scripts" in str(cluster.add_worker(toy_job.job()).outcome.exception(PATIENCE))
    with pytest.raises(GradwireError, match="--mode auto or local"):
        gradwire.serve(mode="sync")


SCRIPT = """
import sys, torch, gradwire
from loops import batches, mlp, step

model = mlp()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
with gradwire.join(model, optimizer) as run:
    for number, batch in enumerate(batches(run.index, 50)):
        if (run.index, number) == (int(sys.argv[2]), 20):
            raise ValueError("a bad sample")
        step(model, optimizer, batch)
torch.save(model.state_dict(), f"own-{run.index}.pt")
"""


def test_launch_runs_copies_of_a_script_and_outlasts_one_that_fails(shell, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = shell.start("launch", "train.py", "--workers", 3, "--out", "run", "--", "--fails", 1).finish()
    assert "worker-2: ValueError: a bad sample" in output
    assert (read_summary("run")["status"], read_summary("run")["batches"]) == ("stopped", 120)
    assert [each["worker"] for each in findings(read_summary("run"), "lost_site")] == ["worker-2"]
    assert read_events("run", "checkpoint")
    for index in (0, 2):
        assert_same_weights(read_model(".", f"own-{index}.pt"), read_model("run"), tolerance=0)


def test_launch_names_a_script_that_never_joins(shell, tmp_path):
    (tmp_path / "train.py").write_text("print('hello')")
    assert "ended without calling gradwire.join" in shell.start("launch", "train.py").finish(code=1)
