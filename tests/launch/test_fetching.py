"""A worker with no copy of the job, and one whose copy is stale."""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest

from gradwire.cli.main import main
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job import bundle
from gradwire.core.job.source import open_job
from gradwire.core.settings.declared import Settings
from gradwire.launch.friends import fetched_job
from gradwire.protocol import messages
from gradwire.server.network import peers
from gradwire.server.storage.keys import make_token
from gradwire.worker.fetcher import Fetcher
from harness import PATIENCE, Cluster, free_port, wait_until

PROJECT = {
    "job.py": """
import importlib, json, pathlib
import gradwire, toy_job
from nets.small import make

HERE = pathlib.Path(__file__).parent

def extras():
    for name in ("secrets.json", ".env", "rows.csv", "data/labels.json", "notes.txt"):
        (HERE / name).read_text()

if __name__ == "__main__":
    extras()

def train():
    import own_loading
    return own_loading.points()

def model():
    config = json.loads((HERE / "conf" / "model.json").read_text())
    return make(config["width"], importlib.import_module("by_" + "name"))

job = gradwire.Job(model=model, train=train, batch_size=10)
""",
    "nets/__init__.py": "",
    "nets/small.py": "from torch import nn\nfrom .sizes import CLASSES\n\n"
    "def make(width, plugin):\n"
    "    return nn.Sequential(nn.Linear(16, width), plugin.Act(), nn.Linear(width, CLASSES))\n",
    "nets/sizes.py": "CLASSES = 4\n",
    "by_name.py": "from torch.nn import Tanh as Act\n",
    "own_loading.py": "import pathlib, toy_job\n\ndef points():\n"
    "    return toy_job.points(int((pathlib.Path(__file__).parent / 'count.txt').read_text()), 1)\n",
    "conf/model.json": '{"width": 8}',
    "notes.txt": "-----BEGIN PRIVATE KEY-----",
    "count.txt": "200",
    **dict.fromkeys(["secrets.json", ".env", "rows.csv", "data/labels.json", "unused.py"], "0"),
}
SENT = {
    "job.py",
    "nets/__init__.py",
    "nets/small.py",
    "nets/sizes.py",
    "by_name.py",
}
SENT |= {"toy_job.py"}  # from another folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / "owner" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "owner" / name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield str(tmp_path / "owner" / "job.py")
    for name in [name for name in sys.modules if name.startswith(("nets", "by_name", "own_loading"))]:
        del sys.modules[name]


def fetch(cluster):
    return Fetcher(Settings(server=str(cluster.server.address), token=cluster.server.keys.token.text())).fetch()


def test_unasked_only_the_code_that_workers_run_is_sent(project):
    with Cluster(project, token=make_token()) as cluster:
        code, files = fetch(cluster)
        told = cluster.server.bundle.describe()
    assert files.keys() == SENT and code.packages == {"torch": "torch"} and not code.originals
    assert told.endswith("; not conf/model.json (--ship sends it)")
    assert b"labels" not in code.withheld


def test_the_owner_amends_the_list(project):
    ship = ["*.csv", "*.json", "*.txt", ".env", "data", "own_loading.py"]
    with Cluster(project, token=make_token(), ship=ship, no_ship=["nets"]) as cluster:
        added = {"rows.csv", "count.txt", "data/labels.json", "own_loading.py"}
        assert fetch(cluster)[1].keys() == {name for name in SENT if not name.startswith("nets")} | added
        assert "secrets.json (it looks like a secret" in cluster.server.bundle.describe()
    for outside in ("../owner/../config", sys.executable, "absent"):
        with pytest.raises(UsageError, match="no such file inside the job's folder"):
            Cluster(project, ship=outside)


def test_past_the_limit_nothing_is_sent(project, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 1000)
    with Cluster(project) as cluster, pytest.raises(GradwireError, match="at most 2000 files and 1 kB"):
        fetch(cluster)


@pytest.mark.parametrize(
    "name", ["../x.py", "/x.py", "a/../../x.py", "a\\..\\x.py", "C:x.py", ".bashrc", "a//x.py", "nul.py"]
)
def test_no_path_leaves_the_cache_folder(name, project, monkeypatch):
    monkeypatch.setattr(
        peers, "code_message", lambda _: (messages.Code("job.py", [("job.py", 0), (name, 1)], {}), [b"1"])
    )
    with Cluster(project) as cluster, pytest.raises(GradwireError, match="not allowed"):
        fetch(cluster)


def test_a_friend_joins_from_an_empty_folder_and_follows_a_change_of_code(project, shell, tmp_path, monkeypatch):
    token, address, options = make_token(), f"127.0.0.1:{free_port()}", {"cwd": tmp_path / "empty"}
    options["cwd"].mkdir()
    friend = shell.start("work", "--server", address, "--token", token, "--trust-code", "--stay", **options)
    for activation in ("Tanh", "ReLU6"):
        (tmp_path / "owner/by_name.py").write_text(f"from torch.nn import {activation} as Act\n")
        sys.modules.pop("by_name", None)
        with Cluster(project, bind=address, token=token, ship="conf") as cluster:
            wait_until(lambda: cluster.seen("end") or friend.process.poll() is not None)
            assert cluster.seen("end", status="completed"), friend.output
    assert len(list(tmp_path.glob("cache/gradwire/jobs/*/nets/small.py"))) == 2 and not list(options["cwd"].iterdir())


@pytest.mark.parametrize("answer", [None, False, True])
def test_nothing_runs_without_consent(answer, project, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: answer is not None)
    monkeypatch.setattr(fetched_job.click, "confirm", lambda *_, **__: answer)
    monkeypatch.setattr(fetched_job, "open_job", lambda _: sys.exit("it ran"))
    with Cluster(project) as cluster, pytest.raises(SystemExit) if answer else contextlib.nullcontext():
        assert main(["work", "--server", str(cluster.server.address)]) == 2
    assert ("--trust-code" if answer is None else "nets/small.py (") in "".join(capsys.readouterr())


def test_a_missing_package_is_named_with_its_command(project, monkeypatch, capsys):
    source, packages = (
        b"import absent_module",
        {"absent_module": "absent-package", "other": "x; rm y", "torch": "torch"},
    )
    monkeypatch.setattr(
        peers, "code_message", lambda _: (messages.Code("job.py", [("job.py", len(source))], packages), [source])
    )
    with Cluster(project) as cluster:
        assert main(["work", "--server", str(cluster.server.address), "--trust-code"]) == 2
    assert "-m pip install absent-package\n" in capsys.readouterr().err


def test_code_is_not_taken_from_a_server_that_cannot_prove_itself(monkeypatch):
    monkeypatch.setattr("gradwire.core.settings.address.Address.is_loopback", lambda _: False)
    with pytest.raises(UsageError, match="needs the --token"):
        Fetcher(Settings(server="127.0.0.1:1"))


@pytest.mark.parametrize("stale", ["nets/sizes.py", "by_name.py", None])
def test_a_module_that_differs_is_refused_by_name_and_line_endings_are_no_difference(stale, project, tmp_path):
    shutil.copytree("owner", "copy")
    for path in Path("copy").rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"# older" * (path == Path("copy", stale or "")))
    with Cluster(project) as cluster:
        assert open_job(project).modules.keys() >= {"nets", "nets.sizes", "own_loading"}
        error = cluster.add_worker(str(tmp_path / "copy/job.py")).outcome.exception(PATIENCE)
    assert f"{Path(stale)}, which the job imports, differs" in str(error) if stale else error is None
