"""A real Ray on loopback, with no dashboard and no usage reporting."""

import contextlib
import importlib.util
import json
import shutil
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import UsageError
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.launch import placement
from gradwire.server.storage.keys import make_token
from harness import ROOT, TOY_JOB, free_port, is_gone, read_model, read_summary, wait_until
from reference import assert_same_weights, train_alone

ray = pytest.importorskip("ray")
from gradwire.launch.ray import cluster as ray_cluster  # noqa: E402
from gradwire.launch.ray import internals  # noqa: E402

DOOMED_JOB = """
import json, os, pathlib, sys
import psutil
import toy_job

NOTES = pathlib.Path(os.environ["NOTES"])
is_doomed, batches = not any(NOTES.glob("killed-*")), 0

def die_once(batch, training):
    global batches
    batches += training
    if is_doomed and batches == 3:
        name = sys.argv[sys.argv.index("--name") + 1]
        shipped = [path.name for path in pathlib.Path(__file__).parent.rglob("*")]
        (NOTES / f"killed-{name}").write_text(json.dumps({"job": __file__, "shipped": shipped}))
        if name == "worker-1":
            psutil.Process().parent().kill()  # Ray's own process, as when a node is lost
        psutil.Process().kill()
    return batch

job = toy_job.job(samples=400, sampler=lambda epoch: range(400), transform=die_once)
"""


@pytest.fixture(autouse=True)
def ray_folder(monkeypatch):
    """Of this test alone, so that no other Ray is found. Its path is short enough to hold Unix sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        yield Path(folder)


def test_workers_get_the_job_are_restarted_and_are_cleaned_up(shell, tmp_path, monkeypatch, ray_folder):
    project, token = tmp_path / "project", make_token()
    private = ["old run/run.json", "env/pyvenv.cfg", ".venv/large", ".git/HEAD", "token.txt"]
    for name, text in {"job.py": DOOMED_JOB, **dict.fromkeys(private, token)}.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    shutil.copy(TOY_JOB, project)
    monkeypatch.setenv("NOTES", str(tmp_path))
    exact = ("--mode", "sync", "--up", "none", "--down", "none", "--round-batches", 2)
    on_ray = ("--on", "ray", "--worker-cpus", 0.5, "--token", project / "token.txt")
    run = shell.start("run", project / "job.py", "--out", "out", *exact, *on_ray)
    processes, command_lines, listening = set(), set(), set()

    def watch():
        for process in run.children():
            with contextlib.suppress(psutil.Error):
                processes.add(process)
                command_lines.add(" ".join(process.cmdline()))
        return run.process.poll() is not None or "joined" in run.output

    wait_until(watch, "a worker to join")
    for process in processes:
        with contextlib.suppress(psutil.Error):
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    run.wait_for("starting it again")
    watch()
    output = run.finish()

    assert "worker-1 was lost by Ray (WorkerCrashedError); starting it again" in output
    assert "worker-2 was killed by signal 9; starting it again" in output
    expected = train_alone(toy_job.job(samples=400, sampler=lambda epoch: range(400)), round_batches=2)
    assert_same_weights(read_model("out"), expected.state_dict())
    seen = json.loads((tmp_path / "killed-worker-1").read_text())
    assert Path(seen["job"]).is_relative_to(ray_folder.resolve())
    assert not {Path(name).name for name in private} & set(seen["shipped"])
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert any("gradwire work" in line for line in command_lines)
    assert token not in output + "".join(command_lines)
    assert not [path for path in ray_folder.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    wait_until(lambda: all(map(is_gone, processes)), "Ray and the workers to end")


def test_a_running_cluster_is_used_and_left_running(shell):
    with ray_cluster.connected(None, {}):
        on_ray = ("--on", "ray", "--address", ray.get_runtime_context().gcs_address)
        shell.start("run", TOY_JOB, "--workers", 1, "--arg", "samples=100", "--out", "out", *on_ray).finish()
        assert read_summary("out")["workers"]["worker-1"]["batches"] == 10
        wait_until(lambda: ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"], "the CPU to be freed")
        with pytest.raises(UsageError, match="room for 0 of 2 workers with 1 CPUs and 99 GPUs each"):
            ray_cluster.check_resources(Settings(worker_gpus=99))


@pytest.fixture
def two_nodes(monkeypatch):
    """Only described: nothing is sent to these addresses."""
    nodes = [
        {"Alive": True, "NodeManagerAddress": "198.51.100.1", "Resources": {"CPU": 3}},
        {"Alive": True, "NodeManagerAddress": "198.51.100.2", "Resources": {"CPU": 3, "GPU": 1}},
        {"Alive": False, "NodeManagerAddress": "198.51.100.3", "Resources": {"CPU": 64, "GPU": 8}},
    ]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "198.51.100.1")


@pytest.mark.usefixtures("two_nodes")
def test_other_nodes_are_given_an_address_they_can_reach():
    settings = Settings(on="ray")
    assert placement.default_address(settings) == Address("198.51.100.1", 0)
    assert placement._address_to_dial(Address("0.0.0.0", 7), settings) == Address("198.51.100.1", 7)
    with pytest.raises(UsageError, match="cannot reach 127"):
        placement._address_to_dial(Address("127.0.0.1", 7), settings)


@pytest.mark.usefixtures("two_nodes")
@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"workers": 3, "worker_cpus": 2}, "room for 2 of 3"),  # six CPUs, but not two more on either node
        ({"workers": 3, "worker_gpus": 0.5}, "room for 2 of 3"),
        ({"worker_gpus": 1.5}, "a whole number"),
        ({"device": "cuda"}, "needs --worker-gpus"),
        ({"link": "20mbit"}, "nodes on others"),
    ],
)
def test_what_the_cluster_cannot_give_is_named(chosen, cause):
    with pytest.raises(UsageError, match=cause):
        placement.default_address(Settings(on="ray", **chosen))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--worker-gpus", "1"], "--worker-gpus applies to --on ray"),
        (["--address", "127.0.0.1:6379"], "the server's own address is --bind"),
        (["--on", "ray", "--address", "127.0.0.1:{port}"], "no Ray cluster at 127.0.0.1:{port}"),
        (["--on", "ray", "--address", "ray://127.0.0.1:{port}"], "give its head as HOST:PORT"),
    ],
)
def test_a_mistake_names_its_cause(words, cause, tmp_path, capsys):
    port = free_port()
    assert main(["run", TOY_JOB, *(word.format(port=port) for word in words)]) == 2
    assert cause.format(port=port) in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_the_internals_of_a_later_ray_are_left_alone(monkeypatch):
    major, minor = internals.NEWEST_KNOWN
    assert f",<{major}.{minor + 1}\n" in (ROOT / "setup.cfg").read_text()
    started = []
    monkeypatch.setattr(ray, "__version__", f"{major}.{minor + 1}.0")
    monkeypatch.setattr(ray, "init", lambda address, **_: started.append(address))
    for address in (None, "auto", "local"):
        with pytest.raises(UsageError, match="--address HOST:PORT, or install"), ray_cluster.connected(address, {}):
            pass
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with ray_cluster.connected(address, {}):
            assert started == [address]


def test_without_ray_the_extra_is_named(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "ray" else find_spec(name))
    assert main(["run", TOY_JOB, "--on", "ray"]) == 2
    assert ".[ray]" in capsys.readouterr().err
