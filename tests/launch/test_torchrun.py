"""Two gloo ranks on loopback as one worker."""

import os
from pathlib import Path

import pytest

from gradwire.cli.main import main
from gradwire.core.job.source import open_job
from gradwire.launch.processes.children import start_child
from gradwire.launch.torchrun import is_one_of_several_ranks
from harness import (
    EXACT,
    TOY_JOB,
    Cluster,
    free_port,
    on_loopback,
    read_model,
    torchrun_words,
    wait_until,
)
from reference import assert_same_weights, train_alone

AWKWARD_JOB = """
import os, pathlib, time
import psutil, torch
from torch import nn
import toy_job

RANK = os.environ.get("RANK")
IS_RESTARTED = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
if IS_RESTARTED and RANK == "1":
    time.sleep(1)  # so that the leader looks for its address first
ORDER = torch.randperm(101, generator=torch.Generator().manual_seed(0)).tolist()

class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        if RANK:  # only the server has the right values
            self.frozen.weight.add_(1 + int(RANK))
        self.head, self.rare, self.unused = nn.Linear(16, 4), nn.Linear(16, 4), nn.Linear(2, 2)
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("bounds", torch.tensor([0.1, torch.inf]))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        logits = self.head(self.frozen(inputs - self.mean).clamp(max=self.bounds[1]))
        is_rare = inputs[:, :1] > 1.2
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
            self.calls += 1
        return logits + is_rare * self.rare(inputs) if is_rare.any() else logits

def loss(model, batch):
    inputs, labels = batch
    counted = (labels > 0) | (inputs[:, 0] > 1.2)  # so the shares differ in weight, and some have none
    if not counted.any():
        pathlib.Path(f"weightless-{RANK}").touch()
    losses = nn.functional.cross_entropy(model(inputs), labels, reduction="none")
    return (losses * counted).sum() / counted.sum().clamp(min=1), int(counted.sum())

def job(fault=""):
    calls = []

    def transform(batch, training):
        if RANK == "1":
            calls.append(len(batch[1]))
            pathlib.Path("shares").write_text(repr(calls))
            if len(calls) == 4 and fault == "kill" and not IS_RESTARTED:
                psutil.Process().kill()
            if len(calls) == 4 and fault == "raise":
                raise ValueError("a passing fault")
        return batch

    recipe = {"model": Awkward, "loss": loss, "transform": transform, "sampler": lambda epoch: ORDER}
    return toy_job.job(samples=101, batch_size=5, **recipe)
"""


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD_JOB)
    return str(tmp_path / "awkward.py")


@pytest.fixture
def torchrun(shell):
    def start(*words, restarts=0):
        return shell.run([*torchrun_words(2, restarts), "-m", "gradwire", *words], env=on_loopback())

    return start


def trained_alone(job_file):
    job = open_job(job_file).build({})
    return train_alone(job, round_batches=1, loss=job.loss).state_dict()


def test_two_ranks_are_one_worker_with_the_result_of_one_process(job_file, torchrun):
    address = f"127.0.0.1:{free_port()}"
    group = torchrun("work", job_file, "--server", address, "--name", "pair", "--device", "cpu")
    group.wait_for("waiting for a server")
    with Cluster(job_file, bind=address, round_batches=1, **EXACT) as cluster:
        summary = cluster.finish()
    group.finish()
    assert {name: worker["batches"] for name, worker in summary["workers"].items()} == {"pair": 21}
    assert Path("shares").read_text() == repr([2] * 20)  # of five samples each; the last batch has only one
    assert Path("weightless-1").exists()
    assert_same_weights(read_model(cluster.folder), trained_alone(job_file))


def test_an_error_on_one_rank_fails_that_batch_alone(job_file, torchrun):
    with Cluster(job_file, mode="local", args={"fault": "raise"}) as cluster:
        group = torchrun("work", job_file, "--server", cluster.server.address, "--device", "cpu")
        summary = cluster.finish()
    group.finish()
    (failure,) = cluster.seen("failure")
    assert "on rank 1" in failure["reason"] and "a passing fault" in failure["reason"]
    assert (summary["status"], summary["samples"]) == ("completed", 101)
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"]


def test_a_dead_rank_ends_its_worker_and_the_run_goes_on(job_file, torchrun):
    with Cluster(job_file, round_batches=1, args={"fault": "kill"}, **EXACT) as cluster:
        group = torchrun("work", job_file, "--server", cluster.server.address, "--name", "pair", "--device", "cpu")
        output = group.finish(code=1)
        wait_until(lambda: cluster.seen("worker", worker="pair", state="left"), "the server to miss it")
        cluster.add_worker(name="other")
        summary = cluster.finish()
    assert "rank 0 lost another rank" in output
    assert not cluster.seen("failure")
    assert {name: worker["batches"] for name, worker in summary["workers"].items()} == {"pair": 3, "other": 18}
    assert_same_weights(read_model(cluster.folder), trained_alone(job_file))


def test_torchrun_brings_back_a_worker_whose_rank_died(job_file, torchrun):
    with Cluster(job_file, round_batches=1, args={"fault": "kill"}, **EXACT) as cluster:
        group = torchrun("work", job_file, "--server", cluster.server.address, "--device", "cpu", restarts=1)
        assert group.finish().count("joined the server") == 2
        cluster.finish()
    assert_same_weights(read_model(cluster.folder), trained_alone(job_file))


def test_only_torchruns_own_processes_are_ranks(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert not is_one_of_several_ranks()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert is_one_of_several_ranks()
    environments = []
    monkeypatch.setattr("subprocess.Popen", lambda words, env, **_: environments.append(env))
    start_child("work", TOY_JOB, {})
    monkeypatch.setattr(os, "environ", environments[0])
    assert not is_one_of_several_ranks()


@pytest.mark.parametrize(
    ("words", "cause"), [(["--restarts", "1"], "--max-restarts"), (["--device", "cuda:1"], "CUDA_VISIBLE_DEVICES")]
)
def test_flags_that_do_not_suit_ranks_are_named(words, cause, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["work", TOY_JOB, *words]) == 2
    assert cause in capsys.readouterr().err
