"""`gradwire estimate` and `gradwire bench speedup`."""

import json
import math
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire
import toy_job
from gradwire.cli.main import main
from gradwire.core.job.source import open_job
from gradwire.core.project.script_kind import is_script
from gradwire.core.settings.declared import Settings
from gradwire.launch.bench import speedup
from gradwire.launch.estimate.job_timing import time_job
from gradwire.launch.estimate.predicting import predict
from gradwire.worker.script.watching.loop_length import loop_length
from harness import TOY_JOB
from loops import POINTS, mlp
from simulated import STEP, simulate

SCRIPT = """
import sys, torch, gradwire
model, data = torch.nn.Linear(4, 2), torch.zeros(500, 4)
optimizer = torch.optim.Adagrad(model.parameters())
with gradwire.join(model, optimizer) as run:
    for epoch in range(int(sys.argv[1])):
        for batch in run.batches(data, 5):
            model(batch).sum().backward()
            optimizer.step()
            torch.save(model.state_dict(), "trained.pt")
open("trained.pt", "w")
"""


@pytest.mark.parametrize(
    ("workers", "link", "settings"),
    [
        (1, "20mbit,30ms", {}),
        (4, "1gbit", {}),
        (4, "20mbit,30ms", {}),
        (3, "1mbit", {"local_data": True}),
        (4, "200kbit", {"up": "topk:0.002"}),
        (2, "5mbit,100ms", {"mode": "sync"}),
    ],
)
def test_the_estimate_is_within_a_quarter_of_the_run(workers, link, settings):
    job = toy_job.job(samples=2400, width=1500)
    chosen = Settings(link=link, **settings)
    timed = msgspec.structs.replace(time_job(open_job(job), chosen), step_seconds=STEP)
    (expected,) = predict(timed, chosen, [workers], slowness=1.0)
    assert expected.seconds == pytest.approx(simulate(job, workers, link, **settings)["train_seconds"], rel=0.25)


def test_it_names_the_limit_and_says_what_is_not_worth_it():
    def verdict(link, steps=10**4, **fields):
        timed = time_job(open_job(toy_job.job(width=1500)), Settings(steps=steps, local_data=True))
        timed = msgspec.structs.replace(timed, step_seconds=STEP, **fields)
        (found,) = predict(timed, Settings(link=link), [4], slowness=1.0)
        return found.is_worth_it, found.limit

    assert verdict("1gbit") == (True, "the workers' own speed")
    assert verdict("20kbit", steps=400) == (False, "the link")
    assert verdict("1mbit", batch_bytes=10_000.0) == (False, "the batches that the link must carry")


def test_json_lists_each_number_of_workers(capsys):
    words = ["--workers", "1, 2,4", "--link", "20mbit,30ms", "--arg", "step_seconds=0.02", "--json"]
    assert main(["estimate", TOY_JOB, *words]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["workers"], row["batches"]) for row in rows] == [(1, 200), (2, 200), (4, 200)]
    assert rows[0]["seconds"] > max(200 * 0.02, rows[1]["seconds"])


def test_a_script_is_timed_and_overwrites_nothing(capsys, monkeypatch):
    monkeypatch.setenv("GRADWIRE_SERVER", "127.0.0.1:1")
    Path("train.py").write_text(SCRIPT), Path("trained.pt").write_text("precious")
    assert main(["estimate", "train.py", "--workers", "1,4", "--json", "--", "30"]) == 0
    assert [row["batches"] for row in json.loads(capsys.readouterr().out)] == [3000, 3000]
    assert Path("trained.pt").read_text() == "precious"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["estimate", TOY_JOB, "--workers", "2,x"], "--workers 'x'"),
        (["estimate", TOY_JOB, "--workers", "0"], "--workers '0'"),
        (["estimate", TOY_JOB, "--link", "fast"], "--link"),
        (["estimate", TOY_JOB, "--", "3"], "is a job"),
        (["estimate", "missing.py"], "missing.py"),
        (["bench", "speedup", TOY_JOB], "--steps"),
        (["bench", "speedup", "gpt", "--link", "slow"], "--link 'slow'"),
    ],
)
def test_bad_input_is_named(words, cause, capsys):
    assert main(words) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("def job(): pass", False),
        ("if True:\n  job = 1", False),
        ("from other import make as job", False),
        ("def train():\n  job = 1\ntrain()", True),
    ],
)
def test_a_job_is_told_from_a_script_without_running_it(source, wanted):
    Path("file.py").write_text(f"\ufeffraise SystemExit\r\n{source}", encoding="utf-8")
    assert is_script(Path("file.py")) == wanted


@pytest.mark.parametrize(
    ("loop", "steps", "is_divided"),
    [
        ("for e in range(2, n):\n for i, b in enumerate(loader):\n  look()", 3 * 64, False),
        ("for e in range(n):\n for b in zip(loader, range(9)):\n  look()", 45, False),
        ("for b in loader:\n if n:\n  look()", 16, False),
        ("with join(model, sgd) as run:\n for b in run.batches(data, 20):\n  look()", 32, True),
        ("with join(model, sgd, steps=n * 7):\n while True:\n  look()", 35, False),
        ("def epoch():\n for b in loader:\n  look()\nfor e in range(n):\n epoch()", 320, False),
        ("while True:\n for b in loader:\n  look()", None, False),
        ("for b in sorted(range(n)):\n look()", None, False),
    ],
)
def test_a_loop_is_as_long_as_the_statements_around_its_step(loop, steps, is_divided):
    def look():
        frame = sys._getframe(1)
        raise StopIteration(loop_length(frame, backward_passes=4))

    Path("loop.py").write_text(loop)
    model = mlp()
    names = {"n": 5, "data": POINTS, "loader": torch.utils.data.DataLoader(POINTS, 10), "look": look}
    names |= {"join": gradwire.join, "model": model, "sgd": torch.optim.SGD(model.parameters())}
    with pytest.raises(StopIteration) as ending:
        exec(compile(loop, str(Path("loop.py").resolve()), "exec"), names)
    assert (ending.value.value.steps, ending.value.value.is_divided) == (steps, is_divided)


@given(st.floats(0.1, 9), st.lists(st.floats(0.5, 5), min_size=4, max_size=4))
def test_a_lower_loss_never_takes_one_machine_fewer_steps(loss, losses):
    curve = list(zip((100, 200, 400, 800), losses, strict=True))
    assert 49.9 < speedup.steps_to(loss, curve) <= speedup.steps_to(loss - 0.05, curve) * (1 + 1e-9) < 1601


def test_the_curve_is_read_by_the_log_of_the_steps():
    assert speedup.steps_to(2.5, [(100, 4.0), (200, 3.0), (400, 2.0)]) == pytest.approx(200 * math.sqrt(2))


def test_the_benchmark_compares_every_entrant_and_keeps_its_runs(capsys, monkeypatch):
    monkeypatch.setattr(speedup, "usable_cores", lambda: 1)
    words = ["bench", "speedup", TOY_JOB, "--steps", "120", "--workers", "4", "--seeds", "1", "--out", "results"]
    words += ["--link", "fast", "--link", "200kbit", "--arg", "width=200"]
    assert main(words) == 0
    rows = json.loads(Path("results/speedup.json").read_text())["rows"]
    found = {(row["link"], row["entrant"]): row["speed_up"] for row in rows}
    assert len(found) == 6 and min(found["fast", "gradwire"], found["fast", "DDP"]) > 1.5
    assert found["200kbit", "gradwire"] > found["200kbit", "PowerSGD"] > found["200kbit", "DDP"]
    capsys.readouterr()
    assert main(words) == 0 and "1/" not in capsys.readouterr().out
    assert main([*words, "--arg", "width=8"]) == 2
