"""Real processes and real signals."""

import signal
import subprocess
import sys

import psutil
import pytest

import toy_job
from gradwire.core.settings.declared import as_flags
from harness import (
    EXACT,
    TOY_JOB,
    Cluster,
    free_port,
    is_gone,
    read_events,
    read_model,
    read_summary,
    train,
    wait_until,
)
from reference import assert_same_weights

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

SETTINGS = {**EXACT, "round_batches": 3, "epochs": 3}
ARGS = {"samples": 1503, "dropout": 0.3, "schedule": "cosine"}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """A GPU draws other dropout than the reference does."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def undisturbed_weights():
    """One worker in this process has torch's generator to itself, so its dropout is exact too."""
    return read_model(train(toy_job.job(**ARGS, val=None), 1, **SETTINGS)["folder"])


def computed_by(name, since=0):
    return sum(event["worker"] == name for event in read_events("run", "loss")[since:])


def test_killed_and_frozen_workers_change_nothing(shell):
    with Cluster(
        TOY_JOB, out="run", timeout="2s", min_workers=3, args=ARGS | {"step_seconds": 0.02}, **SETTINGS
    ) as run:
        address = run.server.address
        killed, frozen, steady = (shell.start("work", TOY_JOB, "--server", address, "--name", name) for name in "kfs")
        wait_until(lambda: run.seen("loss", worker="k") and run.seen("loss", worker="f"))
        killed.process.kill()
        frozen.process.send_signal(signal.SIGSTOP)
        wait_until(
            lambda: run.seen("worker", worker="k", state="left") and run.seen("worker", worker="f", state="left")
        )
        frozen.process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(run.seen("worker", worker="f", state="training")) >= 2, "the frozen worker to return")
        assert run.finish()["samples"] == 3 * 1503
    killed.finish(-signal.SIGKILL), frozen.finish(), steady.finish()
    assert_same_weights(read_model("run"), undisturbed_weights(), tolerance=1e-4)


def test_a_server_that_is_suspended_killed_and_restarted_changes_nothing(shell):
    address = f"127.0.0.1:{free_port()}"
    token = subprocess.check_output([sys.executable, "-m", "gradwire", "token"], text=True).strip()
    flags = as_flags(SETTINGS | {"args": ARGS | {"step_seconds": 0.02}, "timeout": "2s", "checkpoint_every": "0.3s"})
    server = shell.start("serve", TOY_JOB, "--bind", address, "--out", "run", "--token", token, "--restarts", 1, *flags)
    worker = shell.start("work", TOY_JOB, "--server", address, "--name", "w", "--token", token)
    wait_until(lambda: read_events("run", "checkpoint"))
    (serving,) = server.children()
    serving.suspend()
    joined = read_events("run", "worker")
    with pytest.raises(psutil.TimeoutExpired):
        serving.wait(3)  # past its own timeout
    before = len(read_events("run", "loss"))
    serving.resume()
    wait_until(lambda: computed_by("w", since=before) > 30)
    assert read_events("run", "worker") == joined
    serving.kill()
    assert "was killed by signal 9; starting it again" in server.finish()
    assert "lost the server" in worker.finish()
    starts = read_events("run", "start")
    assert [event["attempt"] for event in starts] == [1, 2]
    assert 0 < starts[1]["samples"] < read_summary("run")["samples"] == 3 * 1503
    assert_same_weights(read_model("run"), undisturbed_weights(), tolerance=1e-4)


def test_run_restarts_a_killed_worker_and_stops_cleanly_on_ctrl_c(shell):
    run = shell.start("run", TOY_JOB, "--workers", 1, "--out", "run", "--max-time", "1h", "--restarts", 1)
    run.wait_for("worker-1 joined")
    (worker,) = (child for child in run.children() if "work" in child.cmdline())
    worker.kill()
    wait_until(lambda: run.output.count("worker-1 joined") == 2, "the worker's return")
    children = run.children()
    run.process.send_signal(signal.SIGINT)
    assert "--out run --resume" in run.finish()
    assert read_summary("run")["status"] == "stopped"
    assert read_events("run", "checkpoint")
    assert all(map(is_gone, children))


def test_sigterm_saves_and_a_second_ctrl_c_does_not_wait(shell, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import threading, torch, gradwire\n"
        "job = gradwire.Job(model=lambda: torch.nn.Linear(2, 2), train=lambda: [(torch.ones(2), 0)],\n"
        "    export=lambda model, folder: (print('exporting', flush=True), threading.Event().wait()))\n"
    )
    server = shell.start("serve", "stuck.py", "--bind", "127.0.0.1:0", "--out", "run")
    server.wait_for("Join with")
    server.process.terminate()
    server.wait_for("exporting")
    assert list((tmp_path / "run/checkpoints").glob("round-*"))
    server.process.send_signal(signal.SIGINT)
    server.finish(130)
