"""A scheduler that is sized for one machine follows the whole run. In virtual time."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import gradwire
import toy_job
from gradwire.core.errors import UsageError
from gradwire.monitor.page import render_page
from gradwire.monitor.tables import progress_line
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from loops import POINTS, batches, mlp, step
from simulated import STEP, simulation

EPOCHS, BATCHES = 4, 40
TOTAL = EPOCHS * BATCHES
SCHEDULERS = {
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps),
    "chained": lambda optimizer, steps: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.5 ** (4 / steps))]
    ),
}


def script(kind="cosine", every=1, server=ADDRESS, log=None):
    """The rate at each batch, by its epoch and first value, and the last rate. `every` is None for an epoch."""
    model, rates = mlp(), {} if log is None else log
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = SCHEDULERS[kind](optimizer, TOTAL // every if every else EPOCHS)
    with gradwire.join(model, optimizer, scheduler=scheduler, server=server) as run:
        for epoch in range(EPOCHS):
            for batch in run.batches(DataLoader(POINTS, 16)):
                rates[epoch, float(batch[0][0, 0])] = optimizer.param_groups[0]["lr"]
                server and sleep(STEP)
                step(model, optimizer, batch)
                if every and len(rates) % every == 0:
                    scheduler.step()
            every or scheduler.step()
    assert type(scheduler).__module__ == lr_scheduler.__name__ and type(scheduler).step.__name__ == "step"
    return rates, optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("kind", "every"), [("cosine", 1), ("one cycle", 1), ("chained", 1), ("cosine", 4), ("cosine", None)]
)
def test_each_batch_has_the_rate_that_it_has_alone_also_on_a_late_copy(kind, every):
    alone, last = script(kind, every, server=None)
    with simulation(None, min_workers=3) as running:
        started = [running.spawn(f"w{number}", lambda: script(kind, every)) for number in range(3)]
        running.run_until(lambda: running.server.snapshot.epochs > 1.4)
        progress, seconds_left, then = (
            running.server.snapshot.progress,
            running.server.snapshot.seconds_left,
            running.now,
        )
        started.append(running.spawn("late", lambda: script(kind, every)))
        running.finish()
        assert progress == pytest.approx(0.37, abs=0.08) and seconds_left == pytest.approx(running.now - then, rel=0.4)
    for rates, at_end in (each.outcome.result() for each in started):
        settled = {key: rate for key, rate in rates.items() if key[0]}  # a copy's first steps show how often it calls
        assert settled == pytest.approx({key: alone[key] for key in settled}) and settled
        assert at_end == pytest.approx(last)


def test_a_resumed_run_takes_up_its_schedule_with_no_code_in_the_script():
    alone, _ = script(server=None)
    with simulation(None, out="run") as running:
        running.spawn("first", script)
        running.run_until(lambda: running.server.snapshot.epochs > 1.4)
        running.spawn("owner", running.server.stop)
        stopped = running.finish()
    with simulation(None, out="run", resume=True) as running:
        resumed = running.spawn("again", script)
        assert running.finish()["batches"] == TOTAL
    rates, _ = resumed.outcome.result()
    assert len(rates) == TOTAL - stopped["batches"] and rates == pytest.approx({key: alone[key] for key in rates})


def test_a_late_loop_on_private_data_spreads_the_rest_of_the_schedule_over_its_steps():
    def site(seed, counts):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 100)
        with gradwire.join(model, optimizer, scheduler=scheduler, server=ADDRESS, steps=100):
            for batch in batches(seed, 100):
                sleep(STEP), step(model, optimizer, batch), counts.append(scheduler.last_epoch), scheduler.step()
        counts.append(scheduler.last_epoch)

    with simulation(None) as running:
        first, late = [], []
        running.spawn("first", lambda: site(1, first))
        running.run_until(lambda: len(first) == 50)
        running.spawn("late", lambda: site(2, late))
        running.finish()
    assert first == list(range(101))
    assert 48 <= late[0] <= 52 and late[50] == pytest.approx(75, abs=2) and late[-1] == 100


@pytest.mark.parametrize("is_late", [False, True])
def test_a_blank_adam_eases_into_a_trained_model(is_late):
    def copy(moves):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for batch in run.batches(POINTS, 4):
                before = model[3].bias.detach().clone()
                sleep(STEP), step(model, optimizer, batch)
                moves.append(float((model[3].bias.detach() - before).abs().max()))

    with simulation(None, scaling="none", local_steps=8) as running:
        moves = []
        if is_late:
            running.spawn("first", lambda: copy([]))
            running.run_until(seconds=3)
        running.spawn("blank", lambda: copy(moves))
        running.finish()
    assert moves[0] == pytest.approx(0.01 / 20 if is_late else 0.01, rel=0.01)


def test_what_is_no_scheduler_is_named():
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    with (
        pytest.raises(UsageError, match=r"scheduler= takes .* not a SGD"),
        gradwire.join(model, optimizer, scheduler=optimizer),
    ):
        pass


@pytest.mark.parametrize(
    ("is_divided", "link", "would_help"),
    [(True, "10gbit", True), (True, "30kbit,300ms", False), (False, "10gbit", False)],
)
def test_whether_another_copy_would_help_is_what_it_then_does(is_divided, link, would_help):
    def loop():
        model = mlp()
        optimizer, loader = torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(POINTS, 4, shuffle=True)
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for _ in range(3):
                for batch in run.batches(loader) if is_divided else loader:
                    sleep(STEP), step(model, optimizer, batch)

    def run(count):
        with simulation(None, link, min_workers=count) as running:
            for number in range(count):
                running.spawn(f"w{number}", loop)
            running.run_until(lambda: running.server.snapshot.progress > 0.5)
            halfway = running.server.snapshot
            return halfway, running.finish()["train_seconds"]

    (halfway, two), (_, three) = run(2), run(3)
    assert halfway.scaling.would_another_help is would_help and (two / three > 1.25) is would_help
    assert f"{halfway.scaling.speed_up:g}x one machine" in progress_line(halfway) and " left" in progress_line(halfway)
    assert f"left, about {halfway.scaling.speed_up:g}x one machine</h2>" in render_page({"run": halfway}, {})


def test_a_pass_over_data_that_a_call_makes_shows_its_progress():
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for batch in run.batches(toy_job.points(640, seed=1), 16):
                sleep(STEP), step(model, optimizer, batch)

    with simulation(None, report_every="0.2s") as running:
        running.spawn("only", lambda: loop(mlp()))
        running.run_until(seconds=20 * STEP)
        assert running.server.snapshot.progress == pytest.approx(0.4, abs=0.2)
