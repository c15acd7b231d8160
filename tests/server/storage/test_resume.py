"""Checkpoints, stopping and going on."""

import collections
import errno
import hashlib
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch

import gradwire
import toy_job
from gradwire.core.errors import GradwireError, UsageError
from gradwire.server.storage import checkpoints, state_file
from harness import EXACT, MODES, Cluster, read_events, read_model, read_summary, train, wait_until
from reference import assert_same_weights, fixed_order, train_alone
from simulated import simulate


def stop_midway(job, workers=2, **settings):
    with Cluster(job, out="run", min_workers=workers, **settings) as cluster:
        for _ in range(workers):
            cluster.add_worker()
        wait_until(lambda: cluster.seen("round"))
        cluster.server.stop()
        summary = cluster.finish()
    assert summary["status"] == "stopped"
    return summary


def rolling():
    return sorted(Path("run/checkpoints").glob("round-*"))


def test_a_stopped_and_resumed_sync_run_equals_an_unbroken_one():
    job = toy_job.job(samples=503, sampler=fixed_order(503), schedule="linear", step_seconds=0.01)
    stopped = stop_midway(job, epochs=3, round_batches=2, **EXACT)
    summary = train(job, 3, out="run", resume=True)  # the settings are remembered
    assert 0 < stopped["samples"] < summary["samples"] == 1509
    expected = train_alone(job, 2, epochs=3, factor=lambda before, after: 1 - before)
    assert_same_weights(read_model("run"), expected.state_dict(), tolerance=1e-4)
    assert [event["attempt"] for event in read_events("run", "start")] == [1, 2]
    assert sum(worker["samples"] for worker in summary["workers"].values()) == 1509
    assert all(summary["hashes"][name] for name in ("settings", "data", "resumed_checkpoint"))


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_resumes_and_counts_each_sample_once(mode):
    job = toy_job.job(samples=1003, step_seconds=0.01)
    assert stop_midway(job, mode=mode, epochs=2)["samples"] < 2006
    assert train(toy_job.job(samples=1003), out="run", resume=True)["samples"] == 2006


def test_one_command_starts_goes_on_and_does_nothing_when_finished():
    job = toy_job.job(samples=100)
    Path("run").mkdir()
    first = train(job, out="run", resume=True)
    assert gradwire.serve(job, out="run", resume=True) == first
    longer = train(job, out="run", resume=True, epochs=2.5)
    assert (first["samples"], longer["samples"], longer["attempts"]) == (100, 250, 2)


def test_a_time_limit_anneals_ends_the_run_and_can_be_extended():
    job = toy_job.job(schedule="linear")
    first = simulate(job, 2, out="run", max_time="4s")
    rates = [event["lr"] for event in read_events("run", "round")]
    assert first["status"] == "completed"
    assert rates[-1] < rates[0] / 2
    assert rolling()
    assert simulate(job, 2, out="run", resume=True, max_time="8s")["samples"] > first["samples"]


def test_a_deadline_stops_the_run_with_a_checkpoint():
    summary = train(toy_job.job(), out="run", epochs=1e6, deadline=datetime.now() + timedelta(seconds=5))
    assert summary["status"] == "stopped"
    assert rolling()


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"width": 33}, r"model has changed: 0\.weight"),
        ({"samples": 101}, "training dataset has changed: it has 101 samples here and 100"),
        ({"train": lambda: toy_job.points(100, seed=5)}, "training dataset has changed: its samples differ"),
        ({"batch_size": 5}, "batch_size has changed from 10 to 5"),
        ({"optimizer": "sgd"}, "optimizer has changed from AdamW to SGD"),
    ],
)
def test_resuming_refuses_a_change_and_names_it(changed, named):
    train(toy_job.job(samples=100), 1, out="run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    with pytest.raises(UsageError, match=named):
        gradwire.serve(toy_job.job(**{"samples": 100} | changed), out="run", resume=True, epochs=2)
    assert {path: path.read_bytes() for path in before} == before


def test_two_servers_cannot_share_a_run_folder():
    with Cluster(toy_job.job(), out="run"), pytest.raises(GradwireError, match="another server is using"):
        Cluster(toy_job.job(), out="run", resume=True)


def test_the_last_few_checkpoints_milestones_and_the_best_model_are_kept():
    job, kept = toy_job.job(samples=200), {"keep_checkpoints": 2, "milestone_every": 2}
    summary = simulate(job, 2, out="run", epochs=6, checkpoint_every="0.5s", **kept, **EXACT)
    assert len(read_events("run", "checkpoint")) > 5
    assert len(rolling()) == 2
    assert len(list(Path("run/checkpoints").glob("milestone-*"))) == 3
    model = job.model().eval()
    model.load_state_dict(read_model("run", "best.pt"))
    inputs, labels = job.val().tensors
    lowest = min(event["loss"] for event in read_events("run", "validation"))
    assert torch.nn.functional.cross_entropy(model(inputs), labels).item() == pytest.approx(lowest, rel=1e-4)
    assert summary["best_validation"]["loss"] == lowest


@pytest.mark.parametrize("damage", ["cut", "flip", "empty"])
def test_a_damaged_checkpoint_is_skipped_with_a_warning(damage, caplog):
    job = toy_job.job(samples=100, sampler=fixed_order(100))
    train(job, out="run", **EXACT)
    train(job, out="run", resume=True, epochs=2)
    content = rolling()[-1].read_bytes()
    middle = len(content) - 100
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    rolling()[-1].write_bytes({"cut": content[:middle], "flip": flipped, "empty": b""}[damage])
    (rolling()[-1].parent / "round-000000099.safetensors.partial").write_bytes(content[:middle])  # as a kill leaves it
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"event": "lo')
    assert train(job, out="run", resume=True, epochs=3)["samples"] == 300
    assert "is damaged" in caplog.text
    assert read_events("run", "start")[-1]["samples"] == 100
    assert_same_weights(read_model("run"), train_alone(job, 2, epochs=3).state_dict())
    assert not list(Path("run").rglob("*.partial"))


def test_with_every_checkpoint_damaged_nothing_is_overwritten():
    train(toy_job.job(samples=100), out="run")
    rolling()[0].write_bytes(b"")
    with pytest.raises(GradwireError, match="every checkpoint"):
        gradwire.serve(toy_job.job(samples=100), out="run", resume=True, epochs=2)
    assert read_summary("run")["status"] == "completed"


def test_a_full_disk_leaves_the_last_checkpoint_usable(monkeypatch, caplog):
    job = toy_job.job(samples=200, step_seconds=0.005)
    train(job, out="run")
    whole = rolling()

    def fills_the_disk(tensors, path, metadata):
        path.write_bytes(b"half of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(GradwireError, match="No space left"):
        patched.setattr(state_file.safetensors.torch, "save_file", fills_the_disk)
        train(job, out="run", resume=True, epochs=3, checkpoint_every="10ms")
    assert "no checkpoint was written" in caplog.text
    assert read_summary("run")["samples"] == 600  # training went on
    assert sorted(Path("run/checkpoints").iterdir()) == whole
    assert train(job, out="run", resume=True)["samples"] == 600


def test_a_run_that_would_not_fit_is_refused_at_the_start(monkeypatch):
    with pytest.raises(GradwireError, match="past --max-disk 1 MB"):
        gradwire.serve(toy_job.job(width=4000), max_disk="1MB")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(2e6))
    with pytest.raises(GradwireError, match="the disk has 2 MB free"):
        gradwire.serve(toy_job.job(width=4000))
    assert not Path("runs").exists()


@pytest.mark.parametrize("source", ["run", "run/best.pt", "checkpoint"])
def test_init_from_starts_a_new_run_from_stored_weights(source):
    first = train(toy_job.job(samples=300), out="run")
    path = rolling()[-1] if source == "checkpoint" else Path(source)
    second = train(toy_job.job(samples=20), init_from=path)
    scored = first["best_validation" if source == "run/best.pt" else "validation"]
    assert second["first_validation"]["loss"] == pytest.approx(scored["loss"])
    assert second["samples"] == 20
    stored = path / "model.pt" if path.is_dir() else path
    assert second["hashes"]["source_checkpoint"] == hashlib.sha256(stored.read_bytes()).hexdigest()
    with pytest.raises(UsageError, match=r"0\.weight is \[32, 16\]"):
        gradwire.serve(toy_job.job(width=8), init_from=path)


def test_a_newer_format_is_refused_and_not_taken_for_damage(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(state_file, "CHECKPOINT_FORMAT", 3)
        state_file.write_state(Path("round-1.safetensors"), {"weights": torch.ones(2)})
    with pytest.raises(UsageError, match="format 3"):
        checkpoints.read_newest(Path())
