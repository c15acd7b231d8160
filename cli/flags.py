"""Flags, derived from the declared settings."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.settings import values
from gradwire.core.settings.declared import DECLARED, declared_for


def add_command(commands: Any, name: str, purpose: str, execute: Callable[[Any], None]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(execute=execute)
    return parser


def add_job(parser: argparse.ArgumentParser, without: str = "") -> None:
    """`without` says what the command does with no job, if it can."""
    told = "a job file, or a built-in job: text or fashion" + (f"; with none, {without}" if without else "")
    parser.add_argument("job", metavar="JOB", nargs="?" if without else None, help=told)


def add_settings(parser: argparse.ArgumentParser, command: str, only: Collection[str] | None = None) -> None:
    """`config` counts as one of them."""
    for declared in (each for each in declared_for(command) if only is None or each.name in only):
        options: dict[str, Any] = {"dest": declared.name, "default": None, "help": declared.help.replace("%", "%%")}
        if declared.read is values.switch:
            options["action"] = "store_true"
        else:
            repeats = declared.read in (values.pairs, values.patterns)
            options |= {"metavar": declared.metavar, "action": "append" if repeats else "store"}
            if declared.default is not None:
                options["help"] += f" (default: {declared.default})"
        parser.add_argument(declared.flag, **options)
    if only is None or "config" in only:
        parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags win over it")


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = (*DECLARED, "config")
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def add_counts(parser: argparse.ArgumentParser, default: str) -> None:
    told = f"the numbers of workers to compare (default: {default})"
    parser.add_argument("--workers", dest="counts", metavar="N,N,...", default=default, help=told)


def given_counts(arguments: argparse.Namespace) -> list[int]:
    words = arguments.counts.replace(",", " ").split() or [""]
    return list(dict.fromkeys(read_flag("--workers", word, DECLARED["workers"].read) for word in words))


def read_flag(flag: str, value: str, read: values.Reader) -> Any:
    """One that is no declared setting."""
    try:
        return read(value)
    except ValueError as error:
        raise UsageError(f"{flag} {value[:100]!r}: {error}") from None


def pass_on_rest(parser: argparse.ArgumentParser) -> None:
    """As `passed_on`. argparse cannot take what follows `--` when flags stand between that and the first positional."""
    parse = parser.parse_known_args

    def parse_own(words: list[str], namespace: Any) -> tuple[Any, list[str]]:
        end = words.index("--") if "--" in words else len(words)
        arguments, unknown = parse(words[:end], namespace)
        arguments.passed_on = words[end + 1 :]
        return arguments, unknown

    parser.parse_known_args = parse_own  # type: ignore[method-assign, assignment]
