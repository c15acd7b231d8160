"""Whole runs in virtual time: several workers against one machine with the same settings and samples."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire
import toy_job
from gradwire.launch.bench.baselines import train_plainly
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from loops import POINTS, findings, mlp, step
from simulated import STEP, loss, seen, simulate, simulation

STEPS = 720
OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 2e-3),
}


def a_job(kind, **fields):
    return toy_job.job(STEPS * 10, schedule="linear", **{"optimizer": kind} | fields)


def with_optimizer(make, job):
    return gradwire.Job(**vars(job) | {"optimizer": make})


def one_machine(job, steps):
    return train_plainly(job, steps, 1, False, 0, torch.device("cpu")).loss


@functools.cache
def alone(kind, steps):
    return one_machine(with_optimizer(OPTIMIZERS[kind], a_job(kind)), steps)


@pytest.mark.parametrize(("link", "times"), [("1gbit", 3.0), ("300kbit,20ms", 2.8)])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_four_workers_reach_a_loss_sooner(kind, link, times):
    summary = simulate(with_optimizer(OPTIMIZERS[kind], a_job(kind)), 4, link, local_data=True)
    assert loss(summary) < alone(kind, round(times * summary["train_seconds"] / STEP))
    assert summary["scaling"]["highest_gain"] == 4
    assert summary["plan"].startswith("sync" if link == "1gbit" else "local")


@pytest.mark.parametrize("settings", [{"scaling": "none"}, {"mode": "sync"}, {"outer_lr": 1.0}])
def test_without_the_rule_they_get_no_further_than_half_of_one_machine(settings):
    summary = simulate(with_optimizer(OPTIMIZERS["sgd"], a_job("sgd")), 4, **settings)
    assert loss(summary) > alone("sgd", STEPS // 2)
    assert (summary["scaling"]["is_on"], summary["scaling"]["highest_gain"]) == (False, 1)


def test_the_gain_follows_unequal_workers_that_come_and_go():
    gains = []
    with simulation(toy_job.job(), epochs=1e6, min_workers=2, timeout=1) as running:
        first, _ = running.add_worker(STEP), running.add_worker(STEP)
        for change in (lambda: running.add_worker(2 * STEP), lambda: running.add_worker(STEP), first.kill, bool):
            running.run_until(seconds=3)
            gains.append(running.server.snapshot.scaling.gain)
            change()
    assert gains == [2, 2.5, 3.5, 2.5]


def regression(make_optimizer, noise, batch_size):
    """Its sharpest direction has a curvature of 1."""
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 8, generator=random) * torch.logspace(0, -1, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True) + noise * torch.randn(4096, 1, generator=random))
    return gradwire.Job(
        model=lambda: nn.Linear(8, 1, bias=False),
        train=lambda: data,
        val=lambda: data,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean() / 2,
        optimizer=make_optimizer,
        schedule="linear",
        batch_size=batch_size,
    )


@pytest.mark.parametrize("link", ["1gbit", "1mbit,60ms", "1mbit,300ms"])
@pytest.mark.parametrize(("rate", "momentum"), [(1.6, 0.0), (0.8, 0.9)])
def test_a_rate_at_the_edge_does_not_diverge(rate, momentum, link):
    job = regression(lambda model: torch.optim.SGD(model.parameters(), rate, momentum), noise=0.1, batch_size=128)
    summary = simulate(job, 4, link, steps=400, local_data=True)
    assert summary["status"] == "completed"
    assert loss(summary) < 1.5 * one_machine(job, 400)


def test_a_batch_past_its_useful_size_is_not_scaled_up_and_the_run_says_so():
    job = regression(lambda model: torch.optim.Adam(model.parameters(), 0.3), noise=0.0, batch_size=1024)
    with simulation(gradwire.Job(**vars(job) | {"schedule": "constant"}), steps=800, min_workers=4) as running:
        for _ in range(4):
            running.add_worker(STEP, local_data=True)
        running.finish()
    late = [event["scaling"] for event in seen(running, "scaling") if event["seconds"] > 5]
    assert any(each["limit"] == "noise" and each["gain"] < 2 for each in late)
    assert any(each["would_another_help"] is False and "useful size" in each["speed_limit"] for each in late)


def test_an_unknown_optimizer_is_left_alone_and_the_run_says_so():
    job = with_optimizer(lambda model: torch.optim.Adagrad(model.parameters(), 0.05), toy_job.job(400))
    scaled, plain = (simulate(job, 4, mode="sync", scaling=scaling) for scaling in ("auto", "none"))
    assert loss(scaled) == loss(plain)
    assert "Adagrad" in findings(scaled, "unscaled")[0]["text"] and not findings(plain, "unscaled")


@pytest.mark.parametrize("scaling", ["auto", "none"])
def test_scripts_are_scaled_inside_the_step_alone(scaling):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        group, inside = optimizer.param_groups[0], []
        optimizer.register_step_pre_hook(lambda *_: inside.append(group["momentum"]))
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for _ in range(3):
                for batch in run.batches(POINTS, 10):
                    sleep(STEP)
                    step(model, optimizer, batch), schedule.step()
                    assert (group["lr"], group["momentum"]) == (pytest.approx(0.01 * 0.999 ** len(inside)), 0.9)
        return min(inside)

    with simulation(None, min_workers=3, scaling=scaling) as running:
        copies = [running.spawn(name, script) for name in "abc"]
        summary = running.finish()
    wanted = 0.9 ** (3**0.8) if scaling == "auto" else 0.9
    assert [each.outcome.result(0) for each in copies] == [pytest.approx(wanted, abs=0.01)] * 3
    assert summary["samples"] == 3 * len(POINTS)


def test_on_a_link_too_thin_to_help_fewer_workers_train():
    job, link = toy_job.job(3000, width=4000), "100kbit"
    with simulation(job, link, min_workers=4) as running:
        workers = [running.add_worker(STEP, local_data=True) for _ in range(4)]
        summary = running.finish()
    assert [each.outcome.result(0) for each in workers] == [None] * 4
    assert (summary["status"], summary["samples"]) == ("completed", 3000)
    assert seen(running, "worker", state="spare") and "too thin" in findings(summary, "too thin")[0]["text"]
    assert not findings(summary, "remainder")


def test_a_spare_worker_takes_over_from_those_that_leave():
    with simulation(toy_job.job(3000, width=4000), "100kbit", min_workers=2, timeout=15) as running:
        workers = {f"w{index}": running.add_worker(STEP, local_data=True) for index in range(2)}
        states = {}
        while "spare" not in states.values():
            running.run_until(seconds=1)
            states = {name: worker.state for name, worker in running.server.snapshot.workers.items()}
        workers[next(name for name in states if states[name] != "spare")].kill()
        summary = running.finish()
    assert (summary["status"], summary["samples"]) == ("completed", 3000)


@pytest.mark.parametrize("is_shared", [True, False])
def test_workers_stand_by_only_while_that_frees_the_link_for_the_others(is_shared):
    with simulation(toy_job.job(width=5000), "800kbit", steps=1600, epochs=1e6, min_workers=8) as running:
        for _ in range(8):
            running.add_worker(STEP, None if is_shared else running.new_wire("100kbit"), local_data=True)
        running.run_until(seconds=14)
        states = [worker.state for worker in running.server.snapshot.workers.values()]
        running.server.skip_flush()
        running.finish()
    assert seen(running, "worker", state="spare")
    assert ("spare" in states) == is_shared


@pytest.mark.parametrize("steps", [300, 2000])
def test_those_that_stand_by_from_the_start_send_nothing(steps):
    with simulation(toy_job.job(width=5000), "400kbit", steps=steps, epochs=1e6, min_workers=8) as running:
        for _ in range(8):
            running.add_worker(STEP, local_data=True)
        running.run_until(lambda: running.server.snapshot.train_seconds > 1.5)
        spare = [worker for worker in running.server.snapshot.workers.values() if worker.state == "spare"]
        assert spare and [worker.pushes for worker in spare] == [0] * len(spare)
