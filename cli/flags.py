"""Flags, derived from the declared settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import click

from gradwire.core.errors import UsageError
from gradwire.core.settings import values
from gradwire.core.settings.declared import DECLARED, declared_for

F = TypeVar("F", bound=Callable[..., Any])


def settings(command: str, only: Collection[str] | None = None) -> Callable[[F], F]:
    """The flags of this command's settings. `config` counts as one of them."""

    def decorate(function: F) -> F:
        if only is None or "config" in only:
            told = "a TOML file of settings; flags win over it"
            function = click.option("--config", metavar="FILE", help=told)(function)
        for declared in reversed([each for each in declared_for(command) if only is None or each.name in only]):
            if declared.read is values.switch:
                options: dict[str, Any] = {"is_flag": True, "help": declared.help}
            else:
                default = "" if declared.default is None else f" (default: {declared.default})"
                repeats = declared.read in (values.pairs, values.patterns)
                options = {"metavar": declared.metavar, "multiple": repeats, "help": declared.help + default}
            function = click.option(declared.flag, declared.name, **options)(function)
        return function

    return decorate


def given_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were typed, so that a config file can supply the others."""
    given = {name: value for name, value in flags.items() if name in (*DECLARED, "config") and (value or value == "")}
    if context := click.get_current_context(silent=True):
        context.ensure_object(dict).update(given)
    return given


def worker_counts(default: str) -> Callable[[F], F]:
    def read(_: click.Context, __: click.Parameter, typed: str) -> list[int]:
        words = typed.replace(",", " ").split() or [""]
        return list(dict.fromkeys(read_flag("--workers", word, DECLARED["workers"].read) for word in words))

    told = f"the numbers of workers to compare (default: {default})"
    return click.option("--workers", "counts", metavar="N,N,...", default=default, callback=read, help=told)


def read_flag(flag: str, value: str, read: values.Reader) -> Any:
    """One that is no declared setting."""
    try:
        return read(value)
    except ValueError as error:
        raise UsageError(f"{flag} {value[:100]!r}: {error}") from None
