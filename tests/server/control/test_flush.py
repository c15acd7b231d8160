"""What the codecs have left in the workers reaches the saved model.

The model is a table in which each sample moves its own weight by 1, so the weights say which samples are in it.
"""

import contextlib
import dataclasses
import signal
import sys
import time

import pytest
import torch
from torch import nn

import gradwire
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.model import fragments as fragmenting
from gradwire.core.tensors.checksum import BLOCK
from gradwire.launch.shaper import Shaper
from gradwire.protocol.messages import Flushed
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.run import arithmetic
from harness import PATIENCE, Cluster, read_events, read_model, read_summary, train, wait_until
from simulated import simulate, simulation

SPARSE = {"mode": "local", "local_steps": 8, "up": "topk:0.01", "down": "topk:0.02"}


def job(weights=2000, samples=2000, step_seconds=0.0, bad_sample=-1):
    def loss(model, batch):
        time.sleep(step_seconds)
        if bad_sample in batch:
            raise KeyError("a bad sample")
        return -model[0][batch].sum()

    return gradwire.Job(
        model=lambda: nn.ParameterList([torch.zeros(weights)]),
        train=lambda: range(samples),
        loss=loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1),
        batch_size=5,
    )


def table(summary):
    return read_model(summary["folder"])["0"]


def assert_holds_every_counted_sample(summary):
    assert summary["samples"] > 0
    assert table(summary).sum().item() == pytest.approx(summary["samples"], rel=1e-3)
    assert not summary["findings"] or "remainder" not in str(summary["findings"])


@pytest.mark.parametrize(
    "settings", [SPARSE, {}, {"mode": "sync", "up": "topk:0.001"}, {"mode": "async", "up": "sign"}]
)
def test_at_the_end(settings):
    torch.testing.assert_close(table(train(job(), 1, **settings)), torch.ones(2000), atol=1e-3, rtol=0)


def test_at_the_end_from_every_worker():
    """A step moves five weights and a push carries three, so the rest can only come with the flush.

    A push has one to four steps, so it is at least a ninth of its round. The merge gives it the root of that share.
    """
    summary = simulate(
        job(600, 600), 3, out="run", **SPARSE | {"local_steps": 2, "up": "topk:0.005", "down": "topk:0.01"}
    )
    assert (table(summary) > 0.3).all()


def test_a_weight_with_no_gradient_keeps_its_remainder_while_others_are_drawn_back():
    def normalised(model):
        return torch.optim.RMSprop(model.parameters(), lr=1, alpha=0)

    summary = simulate(dataclasses.replace(job(), optimizer=normalised), 2, out="run", **SPARSE | {"local_steps": 2})
    assert table(summary).median() == pytest.approx(1, abs=0.02)


def test_of_a_model_in_fragments():
    summary = train(job(weights=9_000_000, samples=100), 1, **SPARSE | {"up": "topk:0.000001", "local_steps": 3})
    assert_holds_every_counted_sample(summary)
    assert (table(summary)[:100] > 0.99).all()


def test_at_max_time():
    assert_holds_every_counted_sample(simulate(job(), 1, max_time="8s", out="run", **SPARSE))


@pytest.mark.parametrize("who", ["server", "worker"])
def test_at_a_stop_and_after_the_resume(who):
    with Cluster(job(step_seconds=0.01), out="run", **SPARSE) as cluster:
        worker = cluster.add_worker()
        wait_until(lambda: len(cluster.seen("round")) > 3)
        if who == "worker":
            worker.stop()
            worker.outcome.result(PATIENCE)
        cluster.server.stop()
        assert_holds_every_counted_sample(cluster.finish())
    torch.testing.assert_close(table(train(job(), 1, out="run", resume=True)), torch.ones(2000), atol=1e-3, rtol=0)


def test_when_a_batch_fails_the_run():
    with pytest.raises(GradwireError, match="a bad sample"):
        train(job(bad_sample=57), 1, out="run", **SPARSE)
    assert_holds_every_counted_sample(read_summary("run"))


def test_a_remainder_that_is_lost_is_named():
    with Cluster(job(step_seconds=0.01), **SPARSE) as cluster:
        with contextlib.closing(Shaper(cluster.server.address, 1e9, 1e9)) as link:
            cluster.add_worker(server=str(link.address))
            wait_until(lambda: cluster.seen("round"))
            link.cut()
            (finding,) = wait_until(lambda: cluster.seen("finding", kind="remainder"))
    assert finding["worker"] == "w0"


@pytest.mark.parametrize(("workers", "status"), [(1, "stopped"), (2, "completed")])
def test_a_remainder_that_is_refused_is_named_and_a_run_with_none_is_not_complete(workers, status, monkeypatch):
    check, spoiled = arithmetic.decode_push, []

    def refusing_one(request, *model):
        if request.push.is_final and not spoiled:
            spoiled.append(request)
            wait_until(lambda: len(flushed) == workers, "the end of each worker's generation")
            raise PeerError("it is damaged")
        return check(request, *model)

    def noting(coordinator, peer, message, *rest):
        hear(coordinator, peer, message, *rest)
        flushed.append(peer) if isinstance(message, Flushed) else None

    hear, flushed = Coordinator.hear, []
    monkeypatch.setattr(arithmetic, "decode_push", refusing_one)
    monkeypatch.setattr(Coordinator, "hear", noting)
    with Cluster(job(step_seconds=0.001), min_workers=workers, **SPARSE) as cluster:
        for _ in range(workers):
            cluster.add_worker()
        summary = cluster.finish()
    assert summary["status"] == status
    assert ["it is damaged" in found["text"] for found in summary["findings"] if found["kind"] == "remainder"] == [True]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_long_flush_shows_progress_and_a_second_ctrl_c_skips_it(shell):
    size = ("--arg", "weights=3000000", "--arg", "samples=100000", "--link", "1000mbit/2mbit", "--workers", 1)
    run = shell.start("run", __file__, *size, "--local-steps", 8, "--up", "topk:0.001", "--out", "run")
    wait_until(lambda: read_events("run", "round") or run.process.poll())
    run.process.send_signal(signal.SIGINT)
    run.wait_for("worker-1 sends its remainder [#")
    wait_until(lambda: read_events("run", "checkpoint"), "a checkpoint, in case the machine goes down")
    run.process.send_signal(signal.SIGINT)
    assert "because Ctrl-C skipped the flush: the model lacks" in run.finish()
    assert read_summary("run")["status"] == "stopped"
    assert read_model("run")["0"].sum() > 0


@pytest.mark.parametrize("fragments", [1, 2])
@pytest.mark.parametrize("seconds_apart", [0, 0.5])
def test_remainders_count_as_their_mean_when_workers_leave_one_by_one(seconds_apart, fragments, monkeypatch):
    """All workers learn the same within 30 steps, and hardly send any of it. Later steps would undo no mistake."""

    def loss(model, batch):
        model.steps = getattr(model, "steps", 0) + 1
        return -model[0].sum() * (model.steps <= 30)

    monkeypatch.setattr(fragmenting, "LEAST_WEIGHTS", 2 * BLOCK // fragments)
    alike = dataclasses.replace(job(2 * BLOCK, 10**5), loss=loss)
    settings = SPARSE | {"up": "topk:0.0005", "scaling": "none", "min_workers": 4}
    with simulation(alike, "100mbit,40ms", **settings) as running:
        for _ in range(4):
            running.add_worker(0.02)
        running.run_until(lambda: running.server.snapshot.steps > 200)
        for worker in running.workers[:3]:
            worker.stop()
            running.run_until(seconds=seconds_apart)
        running.run_until(seconds=1)
        running.server.stop()
        assert table(running.finish()).median() == pytest.approx(30, rel=0.02)
