import io
import os
import shlex
import sys
from pathlib import Path

import pytest

from gradwire.cli.main import main
from gradwire.cli.wizard import command as wizard_command
from gradwire.core.errors import GradwireError
from gradwire.core.settings.config import gather_settings
from gradwire.launch import entry
from harness import PATIENCE, TOY_JOB, as_in_a_terminal, read_summary
from typed import settings_in

in_a_terminal = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")


@pytest.fixture
def answering(monkeypatch):
    """Runs the wizard on these answers, and gives its exit code and the runs that it would have started."""
    monkeypatch.setattr(wizard_command, "_show_estimate", lambda *_: None)  # the starter's test waits for the real one

    def answer(*lines, serve=lambda: None):
        started = []
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        monkeypatch.setattr(entry, "serve", lambda *run: (started.append(run), serve()))
        monkeypatch.setattr(entry, "launch", lambda *run: started.append(("launch", *run)))
        return main(["wizard"]), started

    return answer


def spawn():
    import pexpect

    environment = os.environ | {"TERM": "xterm-256color"}
    words = ["-m", "gradwire", "wizard"]
    return pexpect.spawn(
        sys.executable,
        words,
        env=environment,
        encoding="utf-8",
        timeout=PATIENCE,
        dimensions=(24, 80),
        preexec_fn=as_in_a_terminal,
    )


def test_enter_takes_every_default(answering):
    assert answering(*[""] * 10) == (0, [("run", "text", {"workers": 2, "max_time": "1m", "log": "normal"})])
    assert Path("gradwire.toml").exists()


def test_bad_answers_are_asked_again_and_command_config_and_run_agree(answering, capsys):
    job = ["9", "file", "missing.py", TOY_JOB]
    machines = ["several", "0", "3", "no such:address", "0.0.0.0:7000"]
    rest = [
        "custom",
        "topq",
        "int8",
        "",
        "web",
        "99999",
        "9000",
        "soon",
        "-1",
        "2.5 epochs",
        "quiet",
        "",
        "",
        "maybe",
        "y",
    ]
    code, [(command, path, chosen)] = answering(*job, *machines, *rest)
    output = capsys.readouterr().out
    assert (code, command, path) == (0, "serve", TOY_JOB)
    assert (chosen["min_workers"], chosen["epochs"], chosen["up"], chosen["web"]) == (3, 2.5, "int8", "127.0.0.1:9000")
    typed = next(line for line in output.splitlines() if line.startswith("  gradwire serve"))
    flags = settings_in(shlex.split(typed)[1:])
    assert gather_settings("serve", flags) == gather_settings("serve", {"config": "gradwire.toml"}) == chosen
    assert "gradwire work" in output and "invalid input" in output


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("loss.backward(); scheduler.step()", "with gradwire.join(model, optimizer, scheduler=scheduler) as run:"),
        ("from transformers import Trainer", "callbacks=[gradwire.TrainerCallback()]"),
        ("import lightning as L; L.Trainer()", "callbacks=[gradwire.LightningCallback()]"),
    ],
)
@pytest.mark.parametrize("kind", ["", "file"])
def test_a_script_is_not_run_and_gets_the_line_to_add(answering, capsys, code, line, kind):
    Path("my_job.py").write_text(f"open('ran', 'w')\n{code}")
    assert answering(kind, "") == (0, [])
    output = capsys.readouterr().out
    assert "1. script      your own training script, such as my_job.py" in output and line in output
    assert not Path("ran").exists()


def test_a_script_that_joins_is_launched_with_its_arguments(answering, capsys):
    Path("train.py").write_text("open('ran', 'w')\nimport gradwire as gw\nwith gw.join(m, o):\n    loss.backward()")
    code, started = answering("", "", "--text 'my book.txt'", "several", *[""] * 8)
    chosen = {"workers": 1, "bind": "0.0.0.0:5555", "log": "normal"}
    assert (code, started) == (0, [("launch", ["train.py", "--text", "my book.txt"], chosen)])
    assert "--log normal -- --text 'my book.txt'" in capsys.readouterr().out and not Path("ran").exists()


def test_nothing_is_overwritten_unasked(answering):
    for name in ("gradwire.toml", "my_job.py"):
        Path(name).write_text("precious")
    code, started = answering("new", "my_job.py", "", "", *[""] * 6, "gradwire.toml", "no", "", "", "no")
    assert (code, started) == (0, [])
    assert {Path(name).read_text() for name in ("gradwire.toml", "my_job.py")} == {"precious"}
    assert Path("my_job_2.py").exists() and Path("gradwire_2.toml").exists()
    answering(*[""] * 7, "gradwire.toml", "yes")
    assert "workers = 2" in Path("gradwire.toml").read_text()


def test_it_runs_again_and_a_failure_decides_the_exit_code(answering):
    def fail():
        raise GradwireError("no luck")

    code, started = answering(*[""] * 7, "no", "", "same", "change", "fashion", *[""] * 6, "no", "", serve=fail)
    assert (code, [job for _, job, _ in started]) == (1, ["text", "text", "fashion"])


@in_a_terminal
@pytest.mark.parametrize("key", ["c", "d"])
def test_ctrl_c_and_the_end_of_input_leave_cleanly(key):
    with spawn() as wizard:
        wizard.expect("Job")
        wizard.sendline("")
        wizard.expect("Machines")
        wizard.sendcontrol(key)
        rest = wizard.read()
    assert wizard.exitstatus == 0 and "Left the wizard" in rest and "Traceback" not in rest
    assert not list(Path().glob("*.toml"))


@in_a_terminal
def test_the_starter_trains_under_the_dashboard():
    answers = {"Job": "new", "starter to": "", "Machines": "", "Workers": "1", "Compression": "", "Visualisation": ""}
    answers |= {"Run length": "5s", "Logging": "", "Save these": "", "Run a few steps": "", "Start now": ""}
    with spawn() as wizard:
        for question, answer in answers.items():
            wizard.expect(f"speed-up.*{question}" if question == "Start now" else question)
            wizard.sendline(answer)
        for shown in ("█", "worker-1 +training", "Run completed", "Verifiably improving", "Run again"):
            wizard.expect(shown)
        wizard.sendline("")
        wizard.read()
    assert wizard.exitstatus == 0
    assert read_summary("runs/my_job-1")["status"] == "completed"
