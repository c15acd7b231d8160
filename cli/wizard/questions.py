"""The wizard's questions. Answers pass through the same readers as flags do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.text import Text

from gradwire.cli.wizard.starter import STARTER
from gradwire.core.errors import GradwireError
from gradwire.core.settings import values
from gradwire.core.settings.address import DEFAULT_PORT
from gradwire.core.settings.declared import DECLARED
from gradwire.core.text import printable

Answer = TypeVar("Answer")
_WEB_PORT = "8080"


class Interview:
    def __init__(self, console: Console) -> None:
        self._console = console

    def ask(self, question: str, default: str, read: Callable[[str], Answer]) -> Answer:
        """Raises click.Abort when the user leaves."""

        def checked(answer: str) -> Answer:
            try:
                return read(answer.strip() or default)
            except (ValueError, OSError, GradwireError) as error:
                raise click.UsageError(printable(str(error))) from None

        answer: Answer = click.prompt(question, default, value_proc=checked)
        return answer

    def choose(self, question: str, options: Mapping[str, str]) -> str:
        """By name or by number. The first is the default."""
        by_number = {str(number): name for number, name in enumerate(options, 1)}
        read = values.choice(*options)
        self._console.print()
        for number, name in by_number.items():
            self._console.print(Text.assemble(f"  {number}. ", (f"{name:<12}", "cyan"), options[name]))
        return self.ask(question, by_number["1"], lambda word: str(read(by_number.get(word, word))))

    def setting(self, question: str, name: str, default: object = None) -> dict[str, Any]:
        declared = DECLARED[name]
        return {name: self.ask(question, str(default or declared.default), declared.read)}

    def save(self, question: str, default: str, content: str) -> Path | None:
        """Nothing is overwritten unasked. None if the answer is `no`."""

        def write(answer: str) -> Path | None:
            if answer.lower() in ("n", "no"):
                return None
            path = Path(default if answer.lower() in ("y", "yes") else answer).expanduser()
            if path.is_file() and not click.confirm(f"{path} exists. Overwrite it?", default=False):
                raise ValueError("name another file")
            path.write_text(content, encoding="utf-8")
            return path

        default = _unused(Path(default))
        return self.ask(question, default, write)


def ask_for_run(interview: Interview) -> tuple[str, str, dict[str, Any]]:
    """The command, the job and the settings."""
    job = _ask_job(interview)
    places = {"this": "this machine alone", "several": "a server here, which workers on other machines join"}
    if interview.choose("Machines", places) == "this":
        command, chosen = "run", interview.setting("Workers", "workers")
    else:
        command, chosen = "serve", interview.setting("Workers to wait for", "min_workers", 2)
        chosen |= interview.setting("Listen on", "bind", f"0.0.0.0:{DEFAULT_PORT}")
    chosen |= _ask_compression(interview) | _ask_view(interview)
    chosen |= interview.ask("Run length, as a time (90s, 5m, 2h) or a number of epochs", "1m", _length)
    levels = {"normal": "progress and events", "quiet": "warnings and the final figures", "verbose": "every round"}
    return command, job, chosen | {"log": interview.choose("Logging", levels)}


def _ask_job(interview: Interview) -> str:
    kinds = {
        "text": "a small language model; needs no download",
        "fashion": "a convnet; needs Fashion-MNIST on this machine",
        "file": "a job file of yours",
        "new": "write a starter file, and run that",
    }
    while (kind := interview.choose("Job", kinds)) == "new":
        if path := interview.save("Write the starter to", "my_job.py", STARTER):
            return str(path)
    return interview.ask("Job file", "my_job.py", _job_file) if kind == "file" else kind


def _ask_compression(interview: Interview) -> dict[str, Any]:
    kinds = {
        "auto": "let gradwire choose",
        "int8": "8 bits a weight, both ways",
        "none": "exact, for fast links",
        "custom": "name the codecs",
    }
    kind = interview.choose("Compression", kinds)
    if kind == "custom":
        ways = (("up", "topk:0.05"), ("down", "topk:0.1"))
        return {way: interview.ask(f"Codec {way}", default, _codec) for way, default in ways}
    return {} if kind == "auto" else {"up": kind, "down": kind}


def _ask_view(interview: Interview) -> dict[str, Any]:
    kinds = {"dashboard": "live, in this terminal", "web": "the dashboard, and plots in a browser", "plain": "lines"}
    kind = interview.choose("Visualisation", kinds)
    if kind == "web":
        return interview.setting("Port", "web", _WEB_PORT)
    return {"plain": True} if kind == "plain" else {}


def _length(answer: str) -> dict[str, Any]:
    if answer[-1].isalpha() and "epoch" not in answer:
        DECLARED["max_time"].read(answer)
        return {"max_time": answer}
    return {"epochs": DECLARED["epochs"].read(answer.partition("epoch")[0])}


def _job_file(answer: str) -> str:
    from gradwire.core.job.source import open_job

    path = answer.strip("'\"")  # as a file dragged into a terminal arrives
    open_job(path)
    return str(Path(path).expanduser())


def _codec(answer: str) -> str:
    from gradwire.compression.registry import parse_codec

    return parse_codec(answer).spec


def _unused(path: Path) -> str:
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    return str(candidate)
