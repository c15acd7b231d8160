"""A server and its workers on Fashion-MNIST, as real processes. A worker may be faulty, slow or late."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from entrants import read_run, started
from network import free_port

BASE_JOB, _JOB, _SCRIPT, _SERVER = (
    str(Path(__file__).with_name(f"{name}.py")) for name in ("faulty_job", "slowed_job", "team_script", "guard_server")
)
_JOB_FLAGS = {
    "default": (),
    "sync": ("--mode", "sync"),
    "async": ("--mode", "async"),
    "sparse": ("--local-steps", 4, "--up", "topk:0.02", "--down", "topk:0.05"),
}
_SCRIPTS = ("shared", "silent", "private", "silent-private", "skewed", "silent-skewed")
SETTINGS = (*_JOB_FLAGS, *_SCRIPTS)
_PATIENCE_SECONDS = 1800
Row = dict[str, Any]


@dataclass(frozen=True)
class Member:
    name: str
    fault: str = ""
    slowdown: float = 1
    is_late: bool = False  # its process starts when the others have begun to train

    @property
    def effort(self) -> float:
        """Roughly, for a script, which must know its steps ahead."""
        return (0.5 if self.is_late else 1) / self.slowdown


def run_team(setting: str, team: Sequence[Member], steps: int, seed: int, guard: str = "on") -> Row:
    address, is_job = f"127.0.0.1:{free_port()}", setting in _JOB_FLAGS
    with contextlib.ExitStack() as stack:
        parent = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, figures, scored = parent / "run", parent / "guard.json", parent / "score.json"
        output = stack.enter_context((log := parent / "log.txt").open("w"))

        def start(*words: object) -> subprocess.Popen[str]:
            command = ["env", "FAULT=", *map(str, words)]
            return stack.enter_context(started([command], stdout=output, stderr=output))[0]

        options: list[object] = ["--bind", address, "--out", folder, "--min-workers", sum(not m.is_late for m in team)]
        if is_job:
            options += [_JOB, "--arg", f"base={BASE_JOB}", "--steps", steps, "--seed", seed, "--val-every", "1h"]
            options += _JOB_FLAGS[setting]
        server, workers = start(sys.executable, _SERVER, guard, figures, "serve", *options), []
        for index, member in enumerate(team):
            if member.is_late:
                _wait_for_training(folder, server)
            own = [f"FAULT={member.fault}", f"SLOWDOWN={member.slowdown}"]
            if is_job:
                work = ["-m", "gradwire", "work", _JOB, "--server", address, "--name", member.name, "--threads", 1]
            else:
                own += [f"GRADWIRE_SERVER={address}", f"GRADWIRE_NAME={member.name}", f"GRADWIRE_INDEX={index}"]
                own_steps = round(steps * member.effort / sum(each.effort for each in team))
                work = [_SCRIPT, setting, steps, own_steps, seed, scored]
            workers.append(start(*own, sys.executable, *work))
        if workers[0].wait(_PATIENCE_SECONDS) or server.wait(_PATIENCE_SECONDS):
            raise RuntimeError(f"the first worker or the server failed:\n{log.read_text()}")
        summary, events = read_run(folder)
        scores = summary["validation"]["metrics"] if is_job else json.loads(scored.read_text())
        return {"accuracy": scores["accuracy"], **_describe(summary, events), **json.loads(figures.read_text())}


def named(run: Row) -> list[str]:
    return [*run["set_aside"], *(f"{worker} (it stays)" for worker in run["doubted"])]


def _describe(summary: Row, events: list[Row]) -> Row:
    return {
        "seconds": summary["train_seconds"],
        "samples": summary["samples"],
        "batches": {name: worker["batches"] for name, worker in summary["workers"].items()},
        "findings": [each["text"] for each in summary["findings"]],
        "set_aside": {each["worker"]: each["text"] for each in summary["findings"] if each["kind"] == "set_aside"},
        "doubted": [each["worker"] for each in summary["findings"] if each["kind"] in ("stuck", "suspect")],
        "redone": sum(event["batches"] for event in events if event["event"] == "redo"),
        "plans": [event["plan"] for event in events if event["event"] == "plan"],
    }


def _wait_for_training(folder: Path, server: subprocess.Popen[str]) -> None:
    events = folder / "metrics.jsonl"
    while server.poll() is None and not (events.exists() and '"event":"loss"' in events.read_text()):
        time.sleep(0.1)
