"""What `auto` picks, and unequal workers and links."""

import contextlib
import dataclasses
import json
import math
import re
import socket
from pathlib import Path

import pytest

import toy_job
from gradwire.algorithms.measurements import Measurements, ModelFacts, Route
from gradwire.algorithms.planning.planner import make_plan
from gradwire.algorithms.registry import ALGORITHMS
from gradwire.cli.main import main
from gradwire.compression.registry import parse_codec
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.core.settings.values import link_figures
from gradwire.launch.shaper import Shaper
from gradwire.launch.tools import codec_trials
from harness import TOY_JOB, in_thread, read_events
from loops import findings
from simulated import seen, simulate, simulation

MBIT = 1e6 / 8


def measured(up=20, down=None, weights=10**6, step=0.05, round_trip=0.001, slowest=None, is_adaptive=True, **fields):
    route = Route(up * MBIT, (down or up) * MBIT, round_trip)
    known = {"workers": 2, "effective_workers": fields.get("workers", 2), **fields}
    slowest = Route(slowest * MBIT, slowest * MBIT) if slowest else route
    model = ModelFacts(((weights,),), is_adaptive)
    return Measurements(model=model, step_seconds=step, slowest=slowest, typical=route, **known)


def plan_for(measurements, current=None, **settings):
    return make_plan(Settings(**settings), measurements, current).plan


def size(spec, weights=10**6):
    return parse_codec(spec).bytes_per_weight() * weights


@pytest.mark.parametrize("step", [0.01, 0.3, 5])
@pytest.mark.parametrize("weights", [10**4, 10**6, 10**8])
@pytest.mark.parametrize("megabits", [20, 100, 10_000])
def test_the_link_hides_behind_the_steps(megabits, weights, step):
    plan = plan_for(measured(megabits, weights=weights, step=step, round_trip=0.05))
    carrying = 0.05 + (size(plan.up, weights) + size(plan.down, weights)) / (megabits * MBIT)
    assert carrying <= (1 + plan.overlaps) * plan.local_steps * step


def test_overlapping_pushes_keep_both_ways_of_a_thin_link_busy():
    summary = simulate(toy_job.job(samples=4000, width=2000), 4, "500kbit", local_data=True, out="run")
    settled = read_events("run", "plan")[-1]["seconds"]  # the first plans go by a probe, which overrates a shared link
    rounds = [event for event in read_events("run", "round") if event["seconds"] > settled]
    assert len(rounds) > 50 and "H=1 and an overlap" in summary["plan"] and summary["samples"] == 4000
    assert sum(list(event["by"].values()) == [[1, 10]] * 4 for event in rounds) > 0.9 * len(rounds)


def test_loops_on_such_a_link_come_as_near_to_lockstep_as_they_can():
    fast = measured(1000, weights=10**5, step=0.5, workers=4)
    plan = plan_for(dataclasses.replace(fast, model=ModelFacts(((10**5,),), True, steps_locally=True)))
    assert str(plan) == "local, H=1 and a wait, up int8, down int8"


def test_a_link_that_carries_dense_gradients_gets_them():
    assert str(plan_for(measured(1000, step=2, workers=4))) == "sync, 4 batches a round, up int8, down int8"


@pytest.mark.parametrize(
    "obstacle",
    [{"workers": 1}, {"straggling": 2.0}, {"round_trip": 0.4}, {"own_codecs": (parse_codec("topk:0.01"),)}],
)
def test_nobody_waits_for_lockstep_where_it_would_not_pay(obstacle):
    assert plan_for(measured(1000, step=0.5, **obstacle)).mode == "local"


def test_a_thinning_link_loses_density_before_rounds_get_longer():
    plans = [plan_for(measured(megabits, step=1)) for megabits in (30, 3, 0.3, 0.1, 0.01)]
    costs = [(size(plan.up) + size(plan.down)) / plan.local_steps for plan in plans]
    assert costs == sorted(set(costs), reverse=True)
    assert [plan.local_steps for plan in plans] == [1, 1, 1, 1, 4]
    assert parse_codec(plans[-1].up).density <= 0.002


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("run_steps", [10, 200, 1500])
def test_no_run_is_left_with_a_handful_of_rounds(run_steps, workers):
    plan = plan_for(measured(1, weights=10**8, step=0.02, run_steps=run_steps, workers=workers))
    assert run_steps / plan.local_steps >= min(run_steps, 32)


def test_only_a_link_that_costs_quality_is_warned_of():
    def warning(**fields):
        return make_plan(Settings(), measured(**fields)).warning

    assert warning(up=20) is None
    assert warning(up=0.05, workers=1) is None
    assert "costs quality" in warning(up=0.05)
    assert "a faster link" in warning(up=0.05)
    assert "round trip of 500 ms" in warning(up=100, round_trip=0.5)


def test_explicit_settings_always_win():
    assert plan_for(measured(0.1), local_steps=3).local_steps == 3
    assert plan_for(measured(0.1), up="bf16").up == "bf16"
    assert plan_for(measured(10_000), down="sign").down == "sign"
    assert plan_for(measured(10_000, step=5), mode="local").mode == "local"
    plan = plan_for(measured(), outer_lr=0.5, outer_momentum=0.9, staleness=7)
    assert (plan.outer_lr, plan.outer_momentum, plan.staleness) == (0.5, 0.9, 7)
    assert (plan.merge_power, plan.drift_decay) == (0, 0)
    assert plan_for(measured(), round_batches=5).mode == "sync"


def test_the_merge_and_the_scale_follow_the_codec_and_the_optimizer():
    def recipe(up, workers=4, **fields):
        known = measured(workers=workers, **fields)
        plan = plan_for(known, local_steps=2, up=up, down=up)
        scale = ALGORITHMS["local"].scale(plan, workers, workers, known.model.is_adaptive)
        return round(scale.gain, 1), plan.merge_power, round(plan.drift_decay, 4)

    assert recipe("topk:0.01") == (1.1, 1, 0.0125)
    assert recipe("topk:0.01", workers=2) == (1.1, 1, 0.0042)
    assert recipe("topk:0.1") == (2.1, 0.5, 0.0125)
    assert recipe("topk:0.1", is_scaled=False)[1:] == (0.5, 0)
    assert recipe("topk:0.01", is_adaptive=False) == (2.5, 0.5, 0)
    assert recipe("int8") == recipe("int8", is_adaptive=False) == (3, 0, 0)
    assert recipe("topk:0.01", workers=1) == (1, 0, 0)


def test_the_first_guess_leaves_no_trace_in_the_plan():
    known = measured(1000, weights=10**5, step=0.08, workers=4, run_steps=500)
    guesses = [plan_for(dataclasses.replace(known, step_seconds=step)) for step in (0.001, 0.01, 0.08, 9)]
    assert len(set(map(str, guesses))) > 2
    assert {make_plan(Settings(), known, guess, "guessed").plan for guess in guesses} == {plan_for(known)}


def test_rounds_lengthen_only_where_they_cost_the_workers_time():
    def steps(**fields):
        return plan_for(measured(20, step=0.05, worker_slowness=2.0, server_slowness=2.0, **fields)).local_steps

    assert steps(workers=8) < steps() < steps(server_share=0.5)
    assert plan_for(measured(20, step=5, server_share=0.5)).local_steps == 1


def test_noise_does_not_change_the_plan():
    plan = plan_for(measured(5))
    assert {str(plan_for(measured(megabits), plan)) for megabits in (4.7, 5.5, 6.5)} == {str(plan)}


def test_a_slow_link_is_served_but_a_hopeless_one_does_not_set_the_plan():
    alone = plan_for(measured(100))
    assert size(plan_for(measured(100, slowest=2)).down) < size(alone.down)
    assert plan_for(measured(100, slowest=0.01)) == alone


def test_the_plan_follows_a_link_that_changes_and_says_why():
    def plan_after(megabits):
        running.wire.down.rate = running.wire.up.rate = megabits * MBIT
        before = running.server.snapshot.plan
        running.run_until(lambda: running.server.snapshot.plan[:4] != before[:4], seconds=60)
        running.run_until(seconds=3)
        return running.server.snapshot.plan

    with simulation(toy_job.job(width=1000), epochs=1e6, min_workers=4) as running:
        for _ in range(4):
            running.add_worker(0.2)
        running.run_until(seconds=2)
        assert running.server.snapshot.plan.startswith("sync")
        assert "down topk" in plan_after(0.5)
        assert plan_after(1000).startswith("sync")
        running.server.stop()
        assert not findings(running.finish(), "remainder")
    assert "Mbit/s" in seen(running, "plan")[-1]["reason"]


def test_a_thin_link_is_measured_and_warned_of_once():
    with simulation(toy_job.job(width=15_000), "1gbit/200kbit", epochs=1e6, min_workers=2) as running:
        for _ in range(2):
            running.add_worker(0.06, local_data=True)
        running.run_until(lambda: running.server.snapshot.steps > 200)
        running.server.skip_flush()
        running.finish()
    assert len(seen(running, "finding", kind="quality")) == 1
    assert 0.07 < float(re.search(r"([.\d]+) Mbit/s up", seen(running, "plan")[-1]["reason"])[1]) < 0.2
    assert 1 <= sum("text" in event for event in seen(running, "plan")) <= 2


def test_a_slow_worker_takes_fewer_steps_and_rounds_do_not_wait_for_it():
    summary = simulate(toy_job.job(samples=4000), [0.01, 0.01, 0.3], local_steps=4, out="run")
    assert 0 < summary["workers"]["w2"]["batches"] < summary["workers"]["w0"]["batches"] / 3
    assert sum("w2" not in event["by"] for event in read_events("run", "round")) > summary["rounds"] / 3
    assert summary["validation"]["metrics"]["accuracy"] > 0.85


def test_rounds_go_on_without_a_worker_on_a_slow_link():
    with simulation(toy_job.job(), local_steps=2, steps=1200, min_workers=3) as running:
        running.add_worker(0.01), running.add_worker(0.01)
        running.add_worker(0.01, running.new_wire("1mbit,200ms"), name="far")
        running.finish()
    with_far = ["far" in event["by"] for event in seen(running, "round")]
    assert 3 <= sum(with_far) < len(with_far) / 2


def test_a_cache_spares_the_later_epochs_their_data():
    def data_bytes(workers, cache="1GB", **fields):
        with simulation(toy_job.job(samples=1600, batch_size=25, **fields), epochs=6, min_workers=workers) as running:
            for _ in range(workers):
                running.add_worker(0.01, cache=cache)
            summary = running.finish()
        assert summary["validation"]["metrics"]["accuracy"] > 0.85
        return sum(worker["data_bytes"] for worker in summary["workers"].values())

    uncached = data_bytes(2)
    assert data_bytes(2, static=True) < 0.55 * uncached
    assert data_bytes(1, cache="50kB", static=True) > 0.7 * uncached


def test_the_shaper_carries_bytes_both_ways():
    assert link_figures("50mbit/10mbit,50ms") == (50 * MBIT, 10 * MBIT, 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        with contextlib.closing(Shaper(Address(*server.getsockname()), 1e7, 1e7, 0.01)) as link:
            with socket.create_connection((link.address.host, link.address.port)) as near, server.accept()[0] as far:
                content = bytes(range(256)) * 1000
                in_thread(near.sendall, content), in_thread(far.sendall, b"reply")
                assert far.makefile("rb").read(len(content)) == content
                assert near.makefile("rb").read(5) == b"reply"
            assert (link.up.carried, link.down.carried) == (len(content), 5)


def test_bench_compression_measures_codecs_and_trains_with_them(monkeypatch, capsys):
    monkeypatch.setattr(codec_trials, "CODECS", ("topk:0.1",))
    assert main(["bench", "compression", TOY_JOB, "--arg", "width=500", "--train", "--workers", "1"]) == 0
    results = json.loads(Path("runs/bench-toy_job-1/compression.json").read_text())
    assert [row["input"] for row in results["codecs"]] == ["gradient", "change over 8 steps"]
    for row in results["codecs"]:
        assert 20 < row["ratio_to_fp32"] < 60
        assert 0 < row["relative_error"] < 1
    assert results["training"][0]["loss"] < math.log(4) / 2
    assert Path("runs/bench-toy_job-1/compression.png").read_bytes().startswith(b"\x89PNG")
    assert "pays below" in capsys.readouterr().out
