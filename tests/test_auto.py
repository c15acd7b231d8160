"""What `auto` picks, and unequal workers and links."""

import contextlib
import json
import math
import socket
from pathlib import Path

import pytest

import toy_job
from gradwire.cli.main import main
from gradwire.compression.registry import parse_codec
from gradwire.core.address import Address
from gradwire.core.settings import Settings
from gradwire.core.values import link_figures
from gradwire.launch import codec_trials
from gradwire.launch.shaper import Shaper
from gradwire.server.measuring import Measurements
from gradwire.server.measuring import Path as LinkPath
from gradwire.server.planner import make_plan
from harness import TOY_JOB, Cluster, in_thread, train, wait_until

MBIT = 1e6 / 8


def measured(up=20, down=None, weights=10**6, step=0.05, round_trip=0.001, slowest=None, **fields):
    path = LinkPath(up * MBIT, (down or up) * MBIT, round_trip)
    known = {"is_adaptive": True, "workers": 2, "effective_workers": 2.0, "codec_seconds": 0.003, **fields}
    slowest = LinkPath(slowest * MBIT, slowest * MBIT) if slowest else path
    return Measurements(shapes=((weights,),), step_seconds=step, slowest=slowest, typical=path, **known)


def plan_for(measurements, current=None, **settings):
    return make_plan(Settings(**settings), measurements, current)[0]


def size(spec, weights=10**6):
    return parse_codec(spec).bytes_per_weight() * weights


@pytest.mark.parametrize("step", [0.01, 0.3, 5])
@pytest.mark.parametrize("weights", [10**4, 10**6, 10**8])
@pytest.mark.parametrize("megabits", [20, 100, 10_000])
def test_the_link_hides_behind_the_steps(megabits, weights, step):
    plan = plan_for(measured(megabits, weights=weights, step=step, round_trip=0.05))
    assert 0.05 + (size(plan.up, weights) + size(plan.down, weights)) / (megabits * MBIT) <= plan.local_steps * step


def test_a_slower_link_gets_fewer_bytes_a_step_and_a_fast_one_the_gentlest_setting():
    plans = [plan_for(measured(megabits, step=2)) for megabits in (0.05, 0.5, 10, 500, 100_000)]
    costs = [(size(plan.up) + size(plan.down)) / plan.local_steps for plan in plans]
    assert costs == sorted(set(costs))
    assert (plans[-1].local_steps, plans[-1].up, plans[-1].down) == (1, "none", "none")


def test_a_large_model_does_not_start_on_the_harshest_setting():
    plan = plan_for(measured(2000, weights=10**8, step=None, codec_seconds=0.0))
    assert (plan.local_steps, plan.up) == (4, "topk:0.1")


def test_a_short_run_gets_several_rounds_even_where_the_codecs_are_costly():
    costly = {"up": 2000, "weights": 10**8, "step": 1.0, "codec_seconds": 0.6}
    assert plan_for(measured(**costly)).local_steps >= 24
    assert plan_for(measured(**costly, run_steps=30)).local_steps == 4


def test_the_thinner_direction_gets_the_thinner_codec():
    plan = plan_for(measured(up=5, down=200))
    assert size(plan.up) < size(plan.down)


def test_explicit_settings_always_win():
    assert plan_for(measured(0.1), local_steps=3).local_steps == 3
    assert plan_for(measured(0.1), up="bf16").up == "bf16"
    assert plan_for(measured(10_000), down="sign").down == "sign"
    plan = plan_for(measured(), outer_lr=0.5, outer_momentum=0.9, staleness=7)
    assert (plan.outer_lr, plan.outer_momentum, plan.staleness, plan.inner_scale) == (0.5, 0.9, 7, 1)
    assert plan_for(measured(), round_batches=5).mode == "sync"


def test_only_adaptive_optimizers_get_a_larger_inner_rate():
    assert plan_for(measured(effective_workers=4)).inner_scale == 2
    assert plan_for(measured(effective_workers=1)).inner_scale == 1
    sgd = plan_for(measured(is_adaptive=False))
    assert (sgd.inner_scale, sgd.outer_lr, sgd.outer_momentum) == (1, 1, 0)


def test_noise_does_not_change_the_plan():
    plan = plan_for(measured(20))
    assert {str(plan_for(measured(megabits), plan)) for megabits in (16, 18, 23, 26)} == {str(plan)}


def test_a_slow_link_is_served_but_a_hopeless_one_does_not_set_the_plan():
    alone = plan_for(measured(100))
    assert size(plan_for(measured(100, slowest=5)).down) < size(alone.down)
    assert plan_for(measured(100, slowest=0.01)) == alone


def test_the_plan_follows_a_link_that_changes_and_says_why():
    def down_bytes_a_step():
        plans = cluster.seen("plan")
        _, steps, _, down = plans[-1]["plan"].split(", ") if plans else (0, "H=1", 0, "down none")
        return size(down.split()[1], weights) / int(steps[2:])

    weights = 21 * 5000
    with Cluster(toy_job.job(width=5000, step_seconds=0.03), epochs=1e6, min_workers=2) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 1e9, 1e9)) as link:
            cluster.add_worker(server=str(link.address)), cluster.add_worker(server=str(link.address))
            wait_until(lambda: len(cluster.seen("round")) > 5 and down_bytes_a_step() > 0.02 * weights)
            link.down.rate = link.up.rate = 0.25 * MBIT
            wait_until(lambda: down_bytes_a_step() < 0.005 * weights, "a thinner plan")
            link.down.rate = link.up.rate = 1e9
            wait_until(lambda: down_bytes_a_step() > 0.02 * weights, "a gentler plan")
            assert "Mbit/s" in cluster.seen("plan")[-1]["reason"]


def test_a_slow_worker_takes_fewer_steps_and_rounds_do_not_wait_for_it():
    with Cluster(toy_job.job(samples=6000, step_seconds=0.01), local_steps=4, min_workers=3) as cluster:
        cluster.add_worker(), cluster.add_worker(), cluster.add_worker(toy_job.job(step_seconds=0.3), name="slow")
        summary = cluster.finish()
    slow = summary["workers"]["slow"]
    assert 0 < slow["batches"] < summary["workers"]["w0"]["batches"] / 3
    assert sum("slow" not in event["by"] for event in cluster.seen("round")) > summary["rounds"] / 3
    assert summary["validation"]["metrics"]["accuracy"] > 0.85


def test_rounds_go_on_without_a_worker_on_a_slow_link():
    with Cluster(toy_job.job(step_seconds=0.01), local_steps=2, epochs=1e6, min_workers=3) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 2e4, 2e4, round_trip=0.5)) as link:
            cluster.add_worker(), cluster.add_worker(), cluster.add_worker(server=str(link.address), name="far")
            wait_until(lambda: sum("far" in event["by"] for event in cluster.seen("round")) >= 3, "far's pushes")
            rounds = cluster.seen("round")
    assert sum("far" not in event["by"] for event in rounds) > len(rounds) / 2


def test_a_cache_spares_the_later_epochs_their_data():
    def data_bytes(workers, cache="1GB", **fields):
        job = toy_job.job(samples=1600, batch_size=25, step_seconds=0.001, **fields)
        summary = train(job, workers, {"cache": cache}, epochs=6)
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
