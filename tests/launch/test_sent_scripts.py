"""`launch --bind`, and a friend who has nothing but the line that it prints."""

import os
import random
import re
import shlex
from pathlib import Path

import psutil
import pytest

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.bundle import make_script_bundle
from gradwire.core.job.source import script_source
from gradwire.core.settings.declared import Settings
from gradwire.launch.friends import fetched_data, fetched_job
from gradwire.launch.friends.packages import check_packages
from gradwire.protocol import messages
from gradwire.server.network.data_requests import DataRequests
from gradwire.server.run.setup import RunSetup
from gradwire.server.storage.keys import make_token
from gradwire.worker.fetcher import Fetcher
from harness import Cluster, free_port, read_events, read_summary, wait_until

SCRIPT = """
import argparse, json, os, pathlib, signal, torch, gradwire
from helper import rows_in

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows"), parser.add_argument("--log"), parser.add_argument("--dies", action="store_true")
    args = parser.parse_args()
    rate = json.loads(pathlib.Path("rate.json").read_text()) if os.path.exists("rate.json") else 1.0
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    loader = torch.utils.data.DataLoader(rows_in(args.rows), 4, shuffle=True)
    with gradwire.join(model, optimizer) as run:
        for epoch in range(3):
            for batch in run.batches(loader):
                if args.dies and epoch == 1 and not os.path.exists("died"):
                    open("died", "w").close(), os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad(), model(batch[:, None]).square().mean().backward(), optimizer.step()

if __name__ == "__main__":
    main()
"""
PROJECT = {
    "code/train.py": SCRIPT,
    "code/helper.py": "import pathlib\ndef rows_in(folder):\n"
    "    return [torch.tensor(float(p.read_text())) for p in sorted(pathlib.Path(folder).glob('*.txt'))]\nimport torch",
    "code/notes.md": "private",
    **{f"sets/rows/{number}.txt": f"0.{number}" for number in range(40)},
    **dict.fromkeys(["sets/rows/.hidden", "sets/rows/secrets.json"], "0"),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def launch_for_a_friend(shell, *flags):
    place = ("--bind", f"127.0.0.1:{free_port()}", "--token", make_token(), "--out", "run")
    owner = shell.start(
        "launch", "code/train.py", "--workers", 1, "--min-workers", 2, *place, *flags, "--", "--rows", "sets/rows"
    )
    owner.wait_for("Whoever does so")
    Path("empty").mkdir()
    return owner, shlex.split(re.search(r"gradwire (work .*)", owner.output)[1])


def test_a_friend_in_an_empty_folder_gets_the_script_its_arguments_and_its_data(shell):
    owner, line = launch_for_a_friend(shell, "--data", "sets/rows")
    assert "add --trust-code" in shell.start(*line, cwd="empty").finish(code=2)
    shell.start(*line, "--trust-code", "--name", "ada", cwd="empty").finish()
    assert "ada shares out each epoch" in owner.finish()
    summary = read_summary("run")
    assert (summary["status"], summary["samples"]) == ("completed", 120) and summary["workers"]["ada"]["samples"]
    assert len(list(Path("cache").rglob("*.txt"))) == 40 and not list(Path("cache").rglob("*secret*"))


def test_a_script_that_looks_for_a_file_that_was_not_sent_does_not_train(shell):
    Path("code/rate.json").write_text("0.5")
    _, line = launch_for_a_friend(shell, "--data", "sets/rows")
    output = shell.start(*line, "--trust-code", cwd="empty").finish(code=2)
    assert "the script looks for rate.json" in output and "--ship rate.json" in output


@pytest.mark.skipif(os.name == "nt", reason="a kill looks like any failure there")
def test_launch_restarts_a_copy_that_was_killed(shell):
    owner = shell.start(
        "launch", "code/train.py", "--workers", 1, "--out", "run", "--", "--rows", "sets/rows", "--dies"
    )
    assert "was killed by signal 9; starting it again" in owner.finish()
    assert (read_summary("run")["status"], read_summary("run")["samples"]) == ("completed", 120)
    assert len(read_events("run", "data")) == 2


def test_what_a_bundle_holds(tmp_path):
    for name in ("code/model.json", "elsewhere/book.txt"):
        Path(name).parent.mkdir(exist_ok=True), Path(name).write_text("{}")
    words = ["code/train.py", "--config=code/model.json", "--book", str(tmp_path / "elsewhere/book.txt"), "--rate", "1"]
    bundle = make_script_bundle(words, (), ["1*.txt"], ["sets", "elsewhere/book.txt"])
    assert set(bundle.files) == {"train.py", "helper.py"} and set(bundle.if_agreed.files) - set(bundle.files) == {
        "model.json"
    }
    assert bundle.arguments == ["--config=model.json", "--book", "elsewhere/book.txt", "--rate", "1"]
    assert len(bundle.data) == 1 + 40 - 11


@pytest.mark.parametrize("words", [["--hf-token", "abc"], ["--url", "https://me:hunter2@example.org"]])
def test_arguments_with_a_secret_are_not_sent(words):
    assert "secret" in make_script_bundle(["code/train.py", *words], (), (), ()).obstacle
    assert not make_script_bundle(["code/train.py", "--pad-token", "x", "--key-size", "3"], (), (), ()).obstacle


@pytest.mark.parametrize(
    ("named", "complaint"), [("set", "no such file"), (".", "holds the script"), ("sets/rows/.hidden", "no file")]
)
def test_data_that_cannot_be_sent_is_named(named, complaint):
    with pytest.raises(UsageError, match=complaint):
        make_script_bundle(["code/train.py"], (), (), [named])


@pytest.fixture
def served(monkeypatch):
    """The settings of a friend, with a server that offers 3 MB of data, and the offsets that it was asked for."""

    def offering(setup, *arguments):
        start(setup, script_source(["code/train.py"]), *arguments[1:])
        setup.send_script(make_script_bundle(["code/train.py"], (), (), ["big"]))

    Path("big").mkdir()
    for name in ("big/one.bin", "big/same.bin"):
        Path(name).write_bytes(random.Random(0).randbytes(3 * 10**6))
    Path("big/empty").touch()
    start, answer, asked, token = RunSetup.__init__, DataRequests.answer, [], make_token()
    monkeypatch.setattr(RunSetup, "__init__", offering)
    monkeypatch.setattr(DataRequests, "answer", lambda *given: asked.append(given[-1].offset) or answer(*given))
    with Cluster(None, token=token) as cluster:
        yield Settings(server=str(cluster.server.address), token=token), asked


def fetch(settings):
    code, _ = Fetcher(settings).fetch()
    fetched_data.fetch_data(code.data, Path("cache").resolve(), Path("friend").resolve(), settings)


def test_data_goes_on_after_a_break_and_is_fetched_once(served, monkeypatch):
    def take_a_few(download, piece, body):
        if piece.offset > 10**6:
            raise KeyboardInterrupt
        take(download, piece, body)

    (settings, asked), take = served, fetched_data._Download._take
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fetched_data._Download, "_take", take_a_few)
        fetch(settings)
    wait_until(lambda: len(asked) == 12)
    asked.clear(), fetch(settings)
    assert (len(asked), asked[0]) == (8, 2**20)
    asked.clear(), fetch(settings)
    assert not asked
    Path("friend/big/one.bin").write_bytes(b"a script has written to it")
    fetch(settings)
    for name in ("one.bin", "same.bin", "empty"):
        assert Path("friend/big", name).read_bytes() == Path("big", name).read_bytes()


@pytest.mark.parametrize("size", [3 * 10**6, 10])
def test_data_that_has_changed_since_the_start_is_refused(served, size):
    for name in ("big/one.bin", "big/same.bin"):
        Path(name).write_bytes(bytes(size))
    with pytest.raises(GradwireError, match="has changed on its owner's machine"):
        fetch(served[0])
    assert not Path("friend/big/one.bin").exists()


def test_nothing_runs_and_no_data_is_fetched_before_the_friend_agrees(served, monkeypatch, capsys):
    settings, asked = served
    monkeypatch.setattr("sys.stdin.isatty", lambda: True, raising=False)
    monkeypatch.setattr(fetched_job.click, "confirm", lambda *_, **__: False)
    monkeypatch.setattr(fetched_job, "run_fetched_script", lambda *_: pytest.fail("it ran"))
    with pytest.raises(UsageError, match="did not agree"):
        fetched_job.work_on_fetched_job({"server": settings.server, "token": settings.token}, None)
    assert not asked and "3 file(s) of data (3 MB)" in capsys.readouterr().out.replace(".00", "")


def test_packages_that_differ_are_listed_with_the_command_that_installs_them(capsys):
    def code(**versions):
        return messages.Code(
            "train.py", [], {name.strip("-"): name for name in versions}, arguments=[], versions=versions
        )

    check_packages(code(psutil=psutil.__version__), [])
    assert not capsys.readouterr().out
    check_packages(code(psutil="1.2.3+cpu"), [])
    assert f"psutil is {psutil.__version__} here, and 1.2.3 at the owner's" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"not_here is missing; the owner has 0\.4") as raised:
        check_packages(code(psutil="1.2.3", not_here="0.4; rm", **{"--evil": "1"}), ["--server", "a:1"])
    assert re.search(
        r"uvx --from \S+ --with not_here==0.4 --with psutil==1.2.3 gradwire work --server a:1$", str(raised.value)
    )
