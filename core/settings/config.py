"""Config files, and the order in which flags, the environment and a config file win."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from gradwire.core.errors import UsageError
from gradwire.core.files import read_text
from gradwire.core.settings.declared import DECLARED, Settings, read_settings
from gradwire.core.text import suggestion

CONFIG_FORMAT = 1
TOKEN_VARIABLE = "GRADWIRE_TOKEN"


def gather_settings(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user chose in any way, checked. `given` may name a file under `config`."""
    flags = {name: value for name, value in given.items() if name != "config"}
    chosen = read_config(Path(given["config"]), command) if given.get("config") else {}
    chosen |= read_settings(command, {"token": os.environ.get(TOKEN_VARIABLE, "").strip() or None})
    chosen = overlay(chosen, read_settings(command, flags))
    is_closed = command == "run" and "bind" not in chosen and not chosen.get("resume")  # or it may be remembered
    if is_closed and chosen.get("min_workers", 0) > (workers := Settings(**chosen).workers):
        raise UsageError(
            f"--min-workers {chosen['min_workers']}: `run` starts only {workers}, so it would wait for ever; "
            "raise --workers, or give --bind to let others join"
        )
    return chosen


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**lower, **upper}
    if "args" in lower and "args" in upper:
        merged["args"] = lower["args"] | upper["args"]
    return merged


def read_config(path: Path, command: str) -> dict[str, Any]:
    """One file may serve several commands, so the keys of another command are passed over."""
    try:
        content = tomlkit.parse(read_text(path)).unwrap()
    except UnicodeError:
        raise UsageError(f"cannot read the config file {path}: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, TOMLKitError) as error:
        raise UsageError(f"cannot read the config file {path}: {error}") from None
    version = content.pop("format", CONFIG_FORMAT)
    if str(version).strip() not in (str(CONFIG_FORMAT), f"{CONFIG_FORMAT}.0"):  # like any number here, it may be quoted
        raise UsageError(f"{path} has config format {version!r}, and this gradwire reads format {CONFIG_FORMAT}")
    chosen = {}
    for key, value in content.items():
        name = "args" if key == "arg" else key.replace("-", "_")
        if name not in DECLARED:
            raise UsageError(f"{path}: unknown key {key!r}{suggestion(name.lower(), DECLARED)}")
        if command in DECLARED[name].commands:
            chosen[name] = value
    try:
        return read_settings(command, chosen)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def format_config(chosen: Mapping[str, Any]) -> str:
    return tomlkit.dumps({"format": CONFIG_FORMAT, **chosen})
