"""The wizard's questions. Answers pass through the same readers as flags do."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.text import Text

from gradwire.cli.wizard.starter import STARTER
from gradwire.core.errors import GradwireError
from gradwire.core.project.script_kind import advice_for, is_script, joins_a_run, scripts_in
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

    def choose(self, question: str, options: Mapping[str, str], default: str | None = None) -> str:
        """By name or by number. The default is the first, unless one is given."""
        by_number = {str(number): name for number, name in enumerate(options, 1)}
        read = values.choice(*options)
        self._console.print()
        for number, name in by_number.items():
            self._console.print(Text.assemble(f"  {number}. ", (f"{name:<12}", "cyan"), options[name]))
        return self.ask(question, default or by_number["1"], lambda word: str(read(by_number.get(word, word))))

    def tell(self, text: str) -> None:
        self._console.print(printable(text, keep_lines=True))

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


def ask_for_run(interview: Interview) -> tuple[str, list[str], dict[str, Any]]:
    """The command, the job or the script with its arguments, and the settings."""
    what, is_launched = _ask_what(interview)
    places = {"this": "this machine alone", "several": "a server here, which workers on other machines join"}
    is_here = interview.choose("Machines", places) == "this"
    command = "launch" if is_launched else "run" if is_here else "serve"
    if command == "serve":
        chosen = interview.setting("Workers to wait for", "min_workers", 2)
    else:
        chosen = interview.setting(
            "Workers" if is_here else "Workers on this machine", "workers", None if is_here else 1
        )
    if not is_here:
        chosen |= interview.setting("Listen on", "bind", f"0.0.0.0:{DEFAULT_PORT}")
    chosen |= _ask_compression(interview) | _ask_view(interview)
    if not is_launched:  # a script has a length of its own
        chosen |= interview.ask("Run length, as a time (90s, 5m, 2h) or a number of epochs", "1m", _length)
    levels = {"normal": "progress and events", "quiet": "warnings and the final figures", "verbose": "every round"}
    return command, what, chosen | {"log": interview.choose("Logging", levels)}


def _ask_what(interview: Interview) -> tuple[list[str], bool]:
    """And whether it is a script."""
    nearby = [str(path) for path in scripts_in(Path())]
    kinds = {
        "script": f"your own training script{f', such as {nearby[0]}' if nearby else ''}",
        "text": "a small language model; needs no download",
        "fashion": "a convnet; needs Fashion-MNIST on this machine",
        "file": "a job file of yours",
        "new": "write a starter job file, and run that",
    }
    while (kind := interview.choose("Job or script", kinds, "script" if nearby else "text")) == "new":
        if starter := interview.save("Write the starter to", "my_job.py", STARTER):
            return [str(starter)], False
    if kind not in ("script", "file"):
        return [kind], False
    question, default = ("Script", (*nearby, "train.py")[0]) if kind == "script" else ("Job file", "my_job.py")
    path = interview.ask(question, default, _python_file)
    if not is_script(path):
        return [str(path)], False
    while not joins_a_run(path):
        interview.tell(f"{path} does not join a run yet. {advice_for(path)}")
        path = interview.ask("Once you have saved it, the script", str(path), _python_file)
    return [str(path), *interview.ask("Its arguments", "none", _arguments)], True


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


def _python_file(answer: str) -> Path:
    """It is only read: to load a script is to train it."""
    path = Path(answer.strip("'\"")).expanduser()  # as a file dragged into a terminal arrives
    is_script(path)
    return path


def _arguments(answer: str) -> list[str]:
    return [] if answer == "none" else shlex.split(answer.replace("\\", "\\\\") if os.name == "nt" else answer)


def _codec(answer: str) -> str:
    from gradwire.compression.registry import parse_codec

    return parse_codec(answer).spec


def _unused(path: Path) -> str:
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    return str(candidate)
