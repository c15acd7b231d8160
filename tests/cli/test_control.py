"""Replanner a live run through its folder."""

import os
import re
import sys
from pathlib import Path

import pytest

import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import BarredError, GradwireError
from gradwire.server.storage.keys import make_token
from harness import PATIENCE, TOY_JOB, Cluster, read_model, read_summary, wait_until


@pytest.fixture
def control(capsys):
    def call(*words, code=0):
        capsys.readouterr()
        assert main(["control", "run", *words]) == code
        return "".join(capsys.readouterr())

    return call


def token_in(output):
    (line,) = (line.strip() for line in output.splitlines() if "--token" in line)
    return re.fullmatch(r"gradwire work --server \S+ --token (gw\w+)", line)[1]


def long_job():
    return toy_job.job(step_seconds=0.005)


@pytest.mark.parametrize("mode", ["sync", "local"])
def test_pause_checkpoint_resume_and_stop(mode, control):
    def last(kind):
        return cluster.seen(kind)[-1]["seconds"]

    with Cluster(long_job(), out="run", epochs=10**4, mode=mode, timeout="1s", min_workers=2) as cluster:
        cluster.add_worker(), cluster.add_worker()
        wait_until(lambda: all(map(cluster.seen, ("round", "loss", "network"))))
        control("pause")
        wait_until(lambda: last("network") > last("loss") + 2, "no step for twice the timeout")
        assert cluster.server.snapshot.status == "paused" and cluster.seen("pause")
        assert Path(control("checkpoint").removeprefix("Wrote ").strip()).is_file()
        computed = len(cluster.seen("loss"))
        control("resume")
        wait_until(lambda: len(cluster.seen("loss")) > computed + 20)
        assert "has stopped, and is saved" in control("stop")
    assert not cluster.seen("worker", state="stalled") and read_model("run")
    assert "no server is running" in control("pause", code=1)


def test_a_guest_has_their_own_name_and_share_and_stays_revoked(control):
    token = make_token()
    with Cluster(long_job(), out="run", epochs=10**4, token=token) as cluster:
        alices, bobs = (token_in(control("invite", name)) for name in ("Alice", "bob"))
        assert len({token, alices, bobs}) == 3 and token_in(control("invite", "Alice")) == alices
        alice, bob = cluster.add_worker(token=alices, name="bob"), cluster.add_worker(token=bobs)
        cluster.add_worker(token=token, name="own")
        wait_until(lambda: {name for e in cluster.seen("round") for name in e["by"]} == {"Alice", "bob", "own"})
        assert "1 worker(s) ended" in control("revoke", "Alice")
        assert isinstance(alice.outcome.exception(PATIENCE), BarredError) and not bob.outcome.done()
        assert "did you mean 'bob'" in control("revoke", "bobb", code=2)
    summary = read_summary("run")
    assert summary["shares"].keys() == {"Alice", "bob", "own"} and sum(summary["shares"].values()) == pytest.approx(1)
    assert main(["report", "run"]) == 0 and "Shares of the work" in Path("run/report/report.html").read_text()
    with Cluster(long_job(), out="run", resume=True, epochs=summary["epochs"] // 1 + 1) as cluster:
        assert "revoked" in str(cluster.add_worker(token=alices).outcome.exception(PATIENCE))
        cluster.add_worker(token=bobs)
        assert cluster.finish()["samples"] == 2000 * (summary["epochs"] // 1 + 1)  # with the batches that she held
    control("revoke", "bob")
    with Cluster(long_job(), out="run", resume=True, epochs=10**4) as cluster:
        assert isinstance(cluster.add_worker(token=bobs).outcome.exception(PATIENCE), GradwireError)


def test_restarts_do_not_bring_back_a_barred_worker(shell, control):
    with Cluster(TOY_JOB, out="run", epochs=10**4, token=make_token(), args={"step_seconds": 0.01}) as cluster:
        token = token_in(control("invite", "carol"))
        worker = shell.start("work", TOY_JOB, "--server", cluster.server.address, "--token", token, "--restarts", 3)
        wait_until(lambda: cluster.seen("worker", state="training"))
        control("revoke", "carol")
        output = worker.finish(code=1)
    assert "has revoked this invitation" in output and "starting it again" not in output


def test_mistakes_are_named(control):
    assert "not a run folder" in control("pause", code=2)
    with Cluster(long_job(), out="run", insecure=True):
        assert "needs the person's name" in control("invite", code=2)
        assert "takes no name" in control("stop", "now", code=2)
        assert "has no keys" in control("invite", "dan", code=2)
    with Cluster(long_job(), out="run", resume=True, token=make_token()):
        assert "a name has" in control("invite", "$(dan)", code=2)


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="needs to give a file to another account")
def test_only_the_owners_account_is_obeyed():
    with Cluster(long_job(), out="run") as cluster:
        assert Path("run/private").stat().st_mode & 0o077 == 0
        Path("foreign").write_text('{"verb": "stop"}')
        os.chown("foreign", 12345, 12345)
        Path("foreign").rename("run/private/1.request")
        wait_until(Path("run/private/1.reply").exists)
        assert "only the account" in Path("run/private/1.reply").read_text() and cluster.server.is_serving
