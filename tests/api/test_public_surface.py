"""What programs and stored runs of earlier releases rely on. Add to these lists; never take away."""

import dataclasses
import inspect
import shutil

import pytest

import gradwire
import toy_job
from gradwire.cli.main import main
from harness import EXACT, TESTS, read_model, train
from reference import assert_same_weights, fixed_order, train_alone
from typed import command_named

SHARED = "--config --device --log --restarts --threads --timeout --token --up"
SERVER = """--arg --bind --checkpoint-every --deadline --down --early-stop --epochs --init-from --insecure
    --keep-checkpoints --loaders --local-steps --max-disk --max-time --milestone-every --min-workers --mlflow --mode
    --out --outer-lr --outer-momentum --plain --report-every --resume --round-batches --seed --skip-batches
    --staleness --tensorboard --val-batches --val-every --web --window --steps --scaling"""
OF_JOBS = "--best --export-best --ship --no-ship"
OF_SCRIPTS = "--best --data --ship --no-ship"
WORKER = "--cache --local-data --micro-batch --precision"
NOT_FOR_SCRIPTS = "--arg --loaders --round-batches --skip-batches --val-batches --val-every"
FLAGS = {
    "serve": f"{SHARED} {SERVER} {OF_JOBS} --stay",
    "work": f"{SHARED} {WORKER} --give-up-after --ignore-job-hash --name --server --stay --trust-code",
    "run": f"{SHARED} {SERVER} {OF_JOBS} {WORKER} --address --link --on --worker-cpus --worker-gpus --workers",
    "launch": " ".join({*f"{SHARED} {SERVER} {OF_SCRIPTS} --link --workers".split()} - {*NOT_FOR_SCRIPTS.split()}),
    "control": "",
    "demo": "--device --link --log --max-time --out --workers",
    "check": """--arg --config --device --down --init-from --link --local-steps --log --micro-batch --mode --precision
        --threads --up --ship --no-ship""",
    "status": "--json --server --timeout --token",
    "report": "--out",
    "export": "--base --best --merge --out",
    "token": "",
    "wizard": "",
    "estimate": """--arg --config --device --down --epochs --here --json --link --local-data --local-steps --max-time
        --micro-batch --mode --precision --round-batches --scaling --steps --threads --up --workers""",
    "bench speedup": "--arg --device --link --no-baselines --out --real --seeds --step --steps --workers",
    "bench compression": "--arg --device --epochs --out --seed --threads --train --val-batches --workers",
}
STORED_RUNS = sorted((TESTS / "stored_runs").glob("format-*"))


def test_the_public_names():
    assert sorted(gradwire.__all__) == [
        "CentralServer",
        "GradwireError",
        "Job",
        "LightningCallback",
        "TrainerCallback",
        "TrainingNode",
        "join",
        "run",
        "serve",
        "work",
    ]
    for function in (gradwire.serve, gradwire.work, gradwire.run):
        assert list(inspect.signature(function).parameters) == ["job", "settings"]
    fields = """model train val loss optimizer schedule batch_size warmup clip drop_last collate sampler transform
        metrics callbacks static export evaluate after_step"""
    assert [field.name for field in dataclasses.fields(gradwire.Job)] == fields.split()


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command):
    flags = {flag for each in command_named(command).params for flag in each.opts if flag.startswith("-")}
    assert flags == set(FLAGS[command].split())


def stored_job():
    return toy_job.job(samples=100, sampler=fixed_order(100))


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_a_run_stored_by_an_earlier_release_opens_whole(stored):
    """Each is `train(stored_job(), 1, **EXACT)`, as that release wrote it."""
    shutil.copytree(stored, "run")
    assert main(["report", "run"]) == 0
    assert train(stored_job(), 1, init_from="run", epochs=0.1, **EXACT)["first_validation"]["loss"] < 1.4
    summary = train(stored_job(), 1, out="run", resume=True, epochs=2)
    assert (summary["samples"], summary["attempts"], summary["workers"]["w0"]["batches"]) == (200, 2, 20)
    assert_same_weights(read_model("run"), train_alone(stored_job(), 1, epochs=2).state_dict(), tolerance=1e-4)
