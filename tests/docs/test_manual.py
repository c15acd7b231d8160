"""The examples of the README and the manual run as they are written, and every link leads somewhere.

A `python` block runs, or is saved if its first line names a file. The commands of an `sh` block run, on loopback.
Those of a `console` block need other machines or take long, so only their flags are checked.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradwire
import toy_job
from gradwire.cli.main import main
from gradwire.core.settings.declared import read_settings
from harness import ROOT, free_port, read_summary
from typed import command_named, settings_in

PAGES = {str(path.relative_to(ROOT)): path for path in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
PROJECT = """import toy_job
job = toy_job.job(samples=640)
make_model, load_train, load_val = job.model, job.train, job.val
"""


def blocks(page, *kinds):
    return [text for kind, text in FENCE.findall(PAGES[page].read_text(encoding="utf-8")) if kind in kinds]


def commands(text):
    lines = (line.removeprefix("$ ") for line in text.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("gradwire ", "python "))]


def save_files(*pages):
    Path("project.py").write_text(PROJECT)
    for text in (text for page in pages for text in blocks(page, "python")):
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_and_paths_lead_somewhere(page):
    text = FENCE.sub("", PAGES[page].read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
    folders = "|".join(path.name for path in ROOT.iterdir() if (path / "__init__.py").exists())
    for path in re.findall(rf"`((?:{folders}|examples|tests)/[\w/.]*)`", text * (page != "CHANGELOG.md")):
        assert (ROOT / path).exists() or (ROOT / "tests" / path).exists(), path


@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands("".join(blocks(page, "sh", "console")))))
def test_every_command_exists_and_takes_its_flags(page):
    for program, *words in commands("".join(blocks(page, "sh", "console"))):
        if program == "python":
            assert (ROOT / words[0]).exists() or words[0] == "train.py"
        elif words[0] in ("bench", "control"):
            depth = 2 if words[0] == "bench" else 1
            command_named(" ".join(words[:depth])).make_context(words[0], words[depth:])
        elif "$" not in "".join(words):
            read_settings(words[0] if words[0] in ("serve", "work") else "run", settings_in(words))


class Terminals:
    """Runs each command to its end. A server gets a terminal of its own."""

    def __init__(self, shell, capsys):
        self._shell, self._capsys, self._port = shell, capsys, free_port()
        self._server = self._token = None

    def enter(self, words):
        words = [re.sub(r"(0\.0\.0\.0|HOST):5555", f"127.0.0.1:{self._port}", word) for word in words]
        words = [self._token if word == "TOKEN" else word for word in words]
        if words[0] == "serve":
            self._server = self._shell.start(*words)
            self._server.wait_for("Listening on")
        elif words[0] == "work":
            Path("empty").mkdir()
            self._shell.start(*words, "--trust-code", cwd="empty").finish()  # there is no terminal at which to agree
            assert "Saved in" in self._server.finish()
        else:
            assert main(words) == 0, words
            found = re.search(r"--token (\S+)", self._capsys.readouterr().out)
            self._token = found[1] if found else self._token


@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands("".join(blocks(page, "sh")))))
def test_the_commands_of_a_page_run(page, shell, capsys):
    save_files("docs/scripts.md", "docs/jobs.md", page)
    terminals = Terminals(shell, capsys)
    for program, *words in commands("".join(blocks(page, "sh"))):
        if program == "gradwire":  # `dev.py` is what runs these tests, and the demo has its own
            terminals.enter(words)
    runs = list(Path("runs").glob("*"))
    assert runs or page == "docs/speed.md"
    assert all(read_summary(run)["status"] == "completed" and (run / "model.pt").exists() for run in runs)


def names_for_fragments():
    """What the short examples take for granted."""
    job = toy_job.job(samples=64)
    names = {"gradwire": gradwire, "torch": torch, "F": torch.nn.functional, "model": job.model()}
    for name in ("model.pt", "best.pt"):
        torch.save(names["model"].state_dict(), name)
    return names | {"dataset": job.train()}


FRAGMENTS = [
    pytest.param(text, id=f"{page}, {number}")
    for page in sorted(PAGES)
    for number, text in enumerate(blocks(page, "python"))
    if not re.match(r"# [\w/]+\.py\n", text)
]


@pytest.mark.parametrize("text", FRAGMENTS)
def test_a_python_example_runs(text, monkeypatch):
    save_files("docs/jobs.md")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "project", raising=False)
    names, port = names_for_fragments(), free_port()
    model, dataset = names["model"], names["dataset"]
    names |= {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "best": model.state_dict()}
    if "transformers." in text:
        names |= {library: pytest.importorskip(library) for library in ("transformers", "lightning")}
        names["arguments"] = names["transformers"].TrainingArguments("out", report_to=[])
    exec(text.replace('ip="0.0.0.0"', f"port={port}").replace("5555", str(port)), names)
    if "def metrics" in text:
        assert set(names["metrics"](model, dataset.tensors)["recall"]) == set(range(10))
    if "loss = lambda" in text:
        assert names["loss"](model, (dataset.tensors[0], torch.rand(64, 4))) > 0


def test_the_documented_codec_algorithm_and_finding_each_take_one_file():
    for text in blocks("docs/architecture.md", "python"):
        if named := re.match(r"# ([\w/]+\.py)\n", text):
            Path(named[1]).parent.mkdir(parents=True)
            Path(named[1]).write_text(text)
    script = """
import importlib, toy_job
for folder in ("compression/codecs", "algorithms/modes", "server/stats/checks"):
    importlib.import_module("gradwire." + folder.replace("/", ".")).__path__.append("./" + folder)
from simulated import simulate
summary = simulate(toy_job.job(samples=600), 2, mode="periodic", up="bits")
assert summary["validation"]["loss"] < 0.7 * summary["first_validation"]["loss"]
print(summary["status"], summary["plan"], *(finding["text"] for finding in summary["findings"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("completed periodic, H=10, up bits") and "The first round is in." in printed
