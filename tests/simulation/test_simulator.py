"""The simulator itself: a seed repeats a run, and its links, steps and faults take the time that they should."""

import threading

import pytest
import torch

import toy_job
from gradwire.core.errors import GradwireError
from gradwire.core.job.source import open_job
from harness import read_model
from simulated import seen, simulate, simulation


def test_a_seed_repeats_a_run_bit_for_bit():
    def run(out, seed):
        job = toy_job.job(samples=600, width=300, dropout=0.2)
        summary = simulate(job, [0.05, 0.05, 0.17], "400kbit,30ms", out=out, seed=seed)
        return torch.cat([each.flatten() for each in read_model(out).values()]), summary

    (first, summary), (again, repeated), (other, _) = run("first", 1), run("again", 1), run("other", 2)
    assert "topk" in summary["plan"]
    assert torch.equal(first, again) and summary["train_seconds"] == repeated["train_seconds"]
    assert not torch.equal(first, other)


def test_a_round_takes_its_step_its_bytes_and_the_round_trip():
    job, exact = toy_job.job(samples=200, width=1000), {"mode": "sync", "up": "none", "down": "none"}
    summary = simulate(job, 2, "8mbit,100ms", step=0.5, local_data=True, **exact)
    carrying = 2 * 2 * 4 * summary["weights"] / 1e6  # each worker's, both ways
    assert summary["train_seconds"] / summary["rounds"] == pytest.approx(0.5 + 0.1 + carrying, rel=0.05)


def test_the_others_finish_the_work_of_a_killed_worker():
    with simulation(toy_job.job(samples=1500), min_workers=2, timeout=2) as running:
        running.add_worker(0.08)
        victim = running.add_worker(0.08)
        running.run_until(seconds=3)
        victim.kill()
        summary = running.finish()
    assert (summary["status"], summary["samples"]) == ("completed", 1500)
    assert "silent for 2 s" in seen(running, "worker", worker="w1", state="left")[0]["reason"]


def test_what_ends_the_last_worker_is_raised_and_no_thread_is_left():
    before = set(threading.enumerate())
    with simulation(toy_job.job()) as running:
        running.add_worker(0.08, source=open_job(toy_job.job(width=7)))
        with pytest.raises(GradwireError, match="differs"):
            running.finish()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert set(threading.enumerate()) <= before
