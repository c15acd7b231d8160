"""Workers come, go and misbehave, and the run ends with the right model."""

import contextlib
import dataclasses
import gc
import itertools
import struct
import threading
from pathlib import Path

import pytest
import torch

import toy_job
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.source import open_job
from gradwire.launch.shaper import Shaper
from gradwire.protocol import messages
from gradwire.server.model.global_model import GlobalModel
from gradwire.worker.sync.view import View
from harness import EXACT, MODES, PATIENCE, TOY_JOB, Cluster, read_model, read_summary, train, wait_until
from impostors import HandWorker
from reference import assert_same_weights, fixed_order, train_alone
from simulated import STEP, simulation

ENDLESS = {"epochs": 1e6}


def cross_entropy(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def batches_of(cluster, name):
    worker = cluster.server.snapshot.workers.get(name)
    return worker.batches if worker else 0


def wait_for_more_batches(cluster, name):
    before = batches_of(cluster, name)
    wait_until(lambda: batches_of(cluster, name) > before + 5, f"more batches from {name}")


def is_finite(folder):
    return all(tensor.isfinite().all() for tensor in read_model(folder).values())


@pytest.mark.parametrize("mode", MODES)
def test_workers_leave_the_server_waits_and_others_finish(mode):
    with simulation(toy_job.job(samples=1000), mode=mode) as running:
        first = running.add_worker(STEP)
        running.run_until(lambda: running.server.snapshot.rounds > 0)
        running.workers[0].stop()
        running.run_until(seconds=5)
        assert first.outcome.result(0) is None and "none is left" in running.server.snapshot.waiting_for
        running.add_worker(STEP), running.add_worker(STEP)
        summary = running.finish()
    assert summary["samples"] == sum(worker["samples"] for worker in summary["workers"].values()) == 1000
    assert all(worker["batches"] for worker in summary["workers"].values())


@pytest.mark.parametrize("mode", MODES)
def test_a_hung_loop_loses_its_leases_and_its_late_work_does_not_count(mode):
    hanging, released, calls = threading.Event(), threading.Event(), iter(range(10**9))

    def hangs_once(model, batch):
        if next(calls) == 3:
            hanging.set()
            released.wait(PATIENCE)
        return cross_entropy(model, batch)

    job = toy_job.job(samples=3000, sampler=fixed_order(3000), step_seconds=0.004)
    settings = EXACT | {"round_batches": 2} if mode == "sync" else {"mode": mode}
    with Cluster(job, timeout="1s", min_workers=2, **settings) as cluster:
        cluster.add_worker(), cluster.add_worker(toy_job.job(loss=hangs_once), name="hung")
        wait_until(lambda: cluster.seen("worker", worker="hung", state="stalled"))
        assert hanging.is_set()
        released.set()
        summary = cluster.finish()
    assert summary["samples"] == 3000
    if mode == "sync":
        assert_same_weights(read_model(summary["folder"]), train_alone(job, 2).state_dict(), tolerance=1e-4)


def test_a_step_longer_than_the_timeout_is_no_death():
    summary = train(toy_job.job(samples=20, step_seconds=1.5), 1, {"timeout": "1s"}, timeout="1s")
    assert summary["samples"] == 20
    assert summary["workers"]["w0"]["pushes_refused"] == 0
    assert summary["workers"]["w0"]["pull_bytes"] < 2 * 4 * summary["weights"]


def test_an_upload_longer_than_the_timeout_is_no_death():
    job = toy_job.job(samples=20, width=15_000)  # 1.3 MB a push
    with Cluster(job, timeout="1s", min_workers=2, **EXACT) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 1e9, 5e5)) as link:
            cluster.add_worker(), cluster.add_worker(server=str(link.address), name="slow", timeout="1s")
            summary = cluster.finish()
    assert summary["workers"]["slow"]["model_bytes_up"] > 2 * 5e5  # two seconds' worth
    assert summary["workers"]["slow"]["batches"] == 1
    assert not cluster.seen("worker", state="stalled") + cluster.seen("worker", state="left")


def test_after_a_cut_link_a_worker_replays_updates_and_does_not_pull():
    job = toy_job.job(width=4000, step_seconds=0.02)
    with Cluster(job, local_steps=8, up="topk:0.01", down="topk:0.01", **ENDLESS) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 1e9, 1e9)) as link:
            cluster.add_worker(), cluster.add_worker(server=str(link.address), name="far")
            wait_for_more_batches(cluster, "far")
            link.cut()
            wait_until(lambda: len(cluster.seen("worker", worker="far", state="training")) == 2)
            wait_for_more_batches(cluster, "far")
            cluster.server.stop()
            summary = cluster.finish()
    assert cluster.seen("worker", worker="far", state="left")
    assert summary["workers"]["far"]["pull_bytes"] < 1.01 * 4 * summary["weights"]


@contextlib.contextmanager
def cyclic_garbage():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield gc.garbage
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("mode", MODES)
def test_no_tensor_waits_for_the_garbage_collector(mode):
    """Full collections are rare, so a cycle through a checkpoint's tensors piles up copies of the model."""
    settings = ENDLESS | {"mode": mode, "checkpoint_every": 0.05, "val_every": 0.05}
    with Cluster(toy_job.job(step_seconds=0.005), **settings) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 1e9, 1e9)) as link:
            cluster.add_worker(server=str(link.address), name="far")
            wait_for_more_batches(cluster, "far")
            with cyclic_garbage() as garbage:
                saved, validated = (len(cluster.seen(kind)) for kind in ("checkpoint", "validation"))
                link.cut()
                wait_until(lambda: len(cluster.seen("worker", worker="far", state="training")) == 2)
                wait_for_more_batches(cluster, "far")
                wait_until(lambda: len(cluster.seen("checkpoint")) > saved + 1)
                wait_until(lambda: len(cluster.seen("validation")) > validated + 1)
                gc.collect()
                held = sum(issubclass(type(item), torch.Tensor) for item in garbage)
            cluster.server.stop()
            cluster.finish()
    assert held == 0


def test_joiners_on_a_slow_link_do_not_stall_the_rest():
    with Cluster(toy_job.job(width=15_000), **ENDLESS) as cluster:
        cluster.add_worker()
        with contextlib.closing(Shaper(cluster.server.address, 1e4, 1e9)) as link:
            joiners = [cluster.add_worker(server=str(link.address)) for _ in range(3)]
            wait_until(lambda: len(cluster.seen("worker", state="joining")) == 4)
            wait_for_more_batches(cluster, "w0")
            assert len(cluster.seen("worker", state="training")) == 1
            for joiner in joiners:
                joiner.stop()


def test_a_view_with_another_checksum_is_pulled_again(monkeypatch):
    add, added = View.add, itertools.count()

    def adding_once_too_often(view, delta, fragment, checksum):
        if next(added) == 2:
            view.write(fragment.span, view.read(fragment.span) + 1)
        add(view, delta, fragment, checksum)

    monkeypatch.setattr(View, "add", adding_once_too_often)
    with Cluster(toy_job.job(step_seconds=0.002), **ENDLESS) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("resync"))
        wait_until(lambda: len(cluster.seen("worker", state="training")) >= 2)
        wait_for_more_batches(cluster, "w0")
        cluster.server.stop()
        summary = cluster.finish()
    assert summary["workers"]["w0"]["pull_bytes"] >= 4 * summary["weights"]


@pytest.mark.parametrize("mode", MODES)
def test_a_worker_whose_gradients_are_not_finite_never_reaches_the_weights(mode):
    sick = toy_job.job(loss=lambda model, batch: cross_entropy(model, batch) + (0 * model(batch[0]).sum()).sqrt())
    with simulation(toy_job.job(), mode=mode, min_workers=2) as running:
        running.add_worker(STEP)
        refused = running.add_worker(STEP, source=open_job(sick), name="sick")
        summary = running.finish()
    with pytest.raises(GradwireError, match=r"(?s)set aside.*not finite"):
        refused.outcome.result(0)
    assert (summary["samples"], summary["workers"]["sick"]["batches"]) == (2000, 0)
    assert summary["validation"]["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize("fault", ["nan", "garbage", "absurd"])
def test_a_worker_that_keeps_pushing_nonsense_is_set_aside(fault):
    job = toy_job.job(step_seconds=0.005)
    with Cluster(job, mode="async", staleness=1000, **ENDLESS) as cluster:
        cluster.add_worker()
        wait_for_more_batches(cluster, "w0")
        with HandWorker(cluster.server.address, job.model()) as impostor:
            impostor.join()
            sound = impostor.payload(0.0) if fault == "garbage" else None
            noise = torch.randn(impostor.layout.size).numpy().tobytes()
            raw = impostor.payload(0.0)[:9] + struct.pack("<I", len(noise))  # a header for uncompressed floats
            payloads = {"nan": raw + noise[4:] + struct.pack("<f", float("nan")), "absurd": impostor.payload(1e9)}
            while isinstance(lease := impostor.next_lease(), messages.Lease):
                impostor.push(lease, sound[:-3] if sound else payloads[fault])
        assert "set aside" in lease.reason
        assert {"nan": "NaN", "garbage": "truncated", "absurd": "absurd"}[fault] in lease.reason
        wait_for_more_batches(cluster, "w0")
        cluster.server.stop()
        summary = cluster.finish()
    assert summary["workers"]["impostor"]["batches"] == 0
    assert is_finite(summary["folder"])


def test_a_repeated_push_is_applied_once():
    job = dataclasses.replace(toy_job.job(samples=30), optimizer=lambda model: torch.optim.SGD(model.parameters(), 1))
    torch.manual_seed(0)
    start = job.model().state_dict()
    with Cluster(job, mode="async", staleness=10) as cluster, HandWorker(cluster.server.address, job.model()) as hand:
        hand.join()
        while isinstance(lease := hand.next_lease(), messages.Lease):
            hand.push(lease, hand.payload(1.0), times=3)
        hand.send(messages.Goodbye())
        summary = cluster.finish()
    assert_same_weights(read_model(summary["folder"]), {name: value - 3 for name, value in start.items()})


def job_with_a_bad_sample():
    def loss(model, batch):
        if 57 in batch[2]:
            raise KeyError("a label is missing")
        return cross_entropy(model, batch)

    dataset = torch.utils.data.TensorDataset(*toy_job.points(200, 1).tensors, torch.arange(200))
    return toy_job.job(train=lambda: dataset, val=None, loss=loss, sampler=lambda epoch: range(200))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_batch_that_fails_everywhere_is_reported_with_its_samples(mode, workers):
    with pytest.raises(GradwireError) as caught:
        train(job_with_a_bad_sample(), workers, mode=mode, out="run")
    for expected in (str(list(range(50, 60))), "Traceback", "a label is missing"):
        assert expected in str(caught.value)
    assert (read_summary("run")["status"], read_summary("run")["error"]) == ("failed", str(caught.value))
    resumed = train(job_with_a_bad_sample(), workers, out="run", resume=True, skip_batches=1)
    assert (resumed["status"], resumed["samples"], resumed["skipped_batches"]) == ("completed", 190, 1)


def test_a_sample_that_the_server_cannot_read_is_reported():
    class Holed:
        is_broken = False

        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == 13 and Holed.is_broken:
                raise OSError("13.png is corrupt")
            return torch.ones(16), 0

    with Cluster(toy_job.job(train=Holed)) as cluster:
        Holed.is_broken = True
        cluster.add_worker()
        with pytest.raises(GradwireError, match=r"cannot be read.*13\.png is corrupt"):
            cluster.finish()


def test_divergence_fails_the_run_and_leaves_the_best_model(monkeypatch):
    step = GlobalModel.step

    def exploding(self, *arguments):
        self.true[0] = float("inf")
        return step(self, *arguments)

    monkeypatch.setattr(GlobalModel, "step", exploding)
    with pytest.raises(GradwireError, match="diverged"):
        train(toy_job.job(), 1, out="run")
    assert read_summary("run")["status"] == "failed"
    assert all(tensor.isfinite().all() for tensor in read_model("run", "best.pt").values())
    assert not Path("run/model.pt").exists()


def test_another_model_is_refused_with_the_tensor_named():
    with Cluster(toy_job.job(width=32)) as cluster:
        with pytest.raises(UsageError, match=r"0\.weight is float32\[33, 16\], trained here and float32\[32, 16\]"):
            cluster.add_worker(toy_job.job(width=33)).outcome.result(PATIENCE)


def test_another_job_file_is_refused_unless_only_its_line_ends_differ(tmp_path):
    source = Path(TOY_JOB).read_bytes()
    (tmp_path / "windows.py").write_bytes(b"\xef\xbb\xbf" + source.replace(b"\n", b"\r\n"))
    (tmp_path / "edited.py").write_bytes(source + b"# a change\n")
    with Cluster(TOY_JOB, min_workers=2) as cluster:
        with pytest.raises(UsageError, match=r"edited\.py differs from the server's"):
            cluster.add_worker("edited.py").outcome.result(PATIENCE)
        cluster.add_worker("windows.py"), cluster.add_worker("edited.py", ignore_job_hash=True)
        assert cluster.finish()["samples"] == 2000


def test_a_worker_that_stays_serves_the_next_run():
    with Cluster(toy_job.job(samples=50)) as first:
        worker = first.add_worker(stay=True)
        first.finish()
        with Cluster(toy_job.job(samples=70), bind=str(first.server.address)) as second:
            assert second.finish()["workers"]["w0"]["samples"] == 70
        assert not worker.outcome.done()
