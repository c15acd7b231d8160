import socket
import subprocess
import sys

import pytest

import gradwire
import toy_job
from gradwire.cli.main import main
from harness import TOY_JOB, free_port, in_thread, is_gone, read_events, read_model, read_summary, wait_until

JOB_HEAD = "import torch, gradwire\nfrom torch import nn\npairs = [(torch.ones(2), 0)] * 4\n"


def test_a_server_and_workers_in_any_order(shell):
    address = f"127.0.0.1:{free_port()}"
    early = shell.start("work", TOY_JOB, "--server", address, "--name", "early")
    early.wait_for(f"waiting for a server at {address}")
    server = shell.start("serve", TOY_JOB, "--bind", address, "--min-workers", 2, "--arg", "width=48", "--out", "out")
    server.wait_for(f"--server {address}")
    late = shell.start("work", TOY_JOB, "--server", address, "--name", "late")
    output = server.finish()
    early.finish(), late.finish()
    summary = read_summary("out")
    assert (summary["format"], summary["status"], summary["samples"]) == (1, "completed", 2000)
    assert set(summary["workers"]) == {"early", "late"}
    assert read_model("out")["0.weight"].shape == (48, 16)
    assert read_events("out")[-1]["event"] == "end"
    assert "than fp32 both ways at every step" in output


def test_the_demo_learns_saves_bytes_and_leaves_no_process(shell):
    demo = shell.start("demo", "--max-time", "6s", "--link", "10mbit")  # on loopback, `auto` rightly stays dense
    demo.wait_for("worker-2 joined")
    workers = demo.children()
    output = demo.finish()
    summary = read_summary("runs/text-1")
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"] - 1
    assert summary["compression"]["ratio"] > 10
    assert "The model continues 'def '" in output
    assert len(workers) == 2
    assert all(map(is_gone, workers))


def test_workers_end_when_run_is_killed(shell):
    run = shell.start("run", TOY_JOB, "--workers", 1, "--max-time", "10m")
    run.wait_for("worker-1 joined")
    workers = run.children()
    run.process.kill()
    assert len(workers) == 1
    wait_until(lambda: is_gone(workers[0]), "the worker to end")


def test_the_functions_do_what_the_commands_do():
    job, address = toy_job.job(samples=200), f"localhost:{free_port()}"
    working = in_thread(gradwire.work, job, server=address)
    summary = gradwire.serve(job, bind=address, mode="sync")
    working.result(60)
    assert summary == read_summary("runs/job-1")
    assert summary["samples"] == 200
    assert gradwire.run(TOY_JOB, workers=1, args={"samples": 50})["samples"] == 50


def test_a_new_run_never_overwrites_an_old_one(tmp_path, capsys):
    for name in ("runs/toy_job-1", "runs/toy_job-7"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.pt").write_text("precious")
    assert main(["serve", TOY_JOB, "--out", "runs/toy_job-1"]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert main(["serve", TOY_JOB, "--bind", "127.0.0.1:0", "--deadline", "2001-01-01T00:00"]) == 0
    assert read_summary("runs/toy_job-8")["status"] == "stopped"
    assert (tmp_path / "runs/toy_job-1/model.pt").read_text() == "precious"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("job = (", "SyntaxError"),
        ("import no_such_module", "No module named 'no_such_module' ({path}, line 4)"),
        ("x = 1", "must define `job`"),
        ("def job(): return 3", "returned a int"),
        ("job = gradwire.Job(model=lambda: 1 / 0, train=lambda: pairs)", "model() failed: ZeroDivisionError"),
        ("job = gradwire.Job(model=nn.Linear(2, 2), train=lambda: pairs)", "not the model itself"),
        ("job = gradwire.Job(model=lambda: nn.Linear(2, 2), train=pairs)", "takes a function, not a list"),
        ("job = gradwire.Job(model=lambda: nn.Linear(2, 2), train=list)", "train() returned is empty"),
        ("job = gradwire.Job(model=lambda: nn.Linear(2, 2), train=lambda: pairs, drop_last=True)", "drop_last leaves"),
        ("job = gradwire.Job(model=nn.ReLU, train=lambda: pairs)", "no weights to train"),
    ],
)
def test_a_mistake_in_the_job_gets_a_short_message(source, cause, tmp_path, capsys):
    path = tmp_path / "broken.py"
    path.write_text(JOB_HEAD + source)
    assert main(["serve", str(path), "--bind", "127.0.0.1:0"]) == 2
    message = capsys.readouterr().err
    assert cause.format(path=path) in message
    assert len(message.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["serve", "fasion"], "did you mean 'fashion'"),
        (["serve", TOY_JOB, "--up", "topq"], "topq"),
        (["work", TOY_JOB, "--up", "topk:7"], "topk"),
        (["run", TOY_JOB, "--workers", "0"], "--workers '0': expected a whole number of at least 1"),
        (["serve", TOY_JOB, "--max-time", "soon"], "such as 90s"),
        (["serve", TOY_JOB, "--mode", "sync", "--local-steps", "4"], "--local-steps applies to --mode local"),
        (["serve", "text", "--arg", "train_window=4"], "did you mean 'train_windows'"),
        (["serve", "fashion", "--arg", "data=nowhere"], "dataset-fashion-mnist"),
        (["work", TOY_JOB, "--device", "cuda:99"], "no device 'cuda:99'"),
    ],
)
def test_a_mistake_in_the_command_names_its_cause(words, cause, capsys):
    assert main(words) == 2
    assert cause in capsys.readouterr().err


def test_a_port_in_use_is_named(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", TOY_JOB, "--bind", f"127.0.0.1:{port}"]) == 1
    assert f"port {port} is in use" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_help_does_not_load_torch():
    check = "import sys, gradwire.cli.main as cli; cli.main(['--help']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_the_functions_check_their_keywords():
    with pytest.raises(gradwire.GradwireError, match="no setting 'epoch' \\(did you mean 'epochs'"):
        gradwire.serve(TOY_JOB, epoch=2)
    with pytest.raises(gradwire.GradwireError, match="takes a job file"):
        gradwire.run(toy_job.job())
