"""The settings of a run: those that it remembers, and those that do not go together."""

from collections.abc import Mapping
from typing import Any

from gradwire.algorithms.planning.planner import choose_mode
from gradwire.algorithms.registry import MODE_OPTIONS
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.settings.config import overlay
from gradwire.core.settings.declared import DECLARED, Settings, read_settings
from gradwire.server.storage.run_folder import RunFolder


def with_remembered(folder: RunFolder, chosen: Mapping[str, Any]) -> dict[str, Any]:
    stored = folder.manifest.settings if folder.manifest else {}
    if "mode" in chosen and chosen["mode"] != stored.get("mode", "auto"):  # another mode's options would be refused
        stored = {name: value for name, value in stored.items() if name not in MODE_OPTIONS}
    try:  # the file may have been edited
        known = read_settings(
            "run", {k: v for k, v in stored.items() if k in DECLARED and "run" in DECLARED[k].commands}
        )
    except UsageError as error:
        raise UsageError(f"{folder.path / 'run.json'}: {error}") from None
    return overlay(known, chosen)


def check_settings(settings: Settings) -> None:
    choose_mode(settings)
    for spec in filter(None, (settings.up, settings.down)):
        parse_codec(spec)


def check_without_job(settings: Settings) -> None:
    if choose_mode(settings) not in ("auto", "local"):
        raise UsageError("scripts step their own optimizers, so their run takes --mode auto or local")
    for name in ("args", "export_best"):
        if getattr(settings, name):
            raise UsageError(f"{DECLARED[name].flag} needs a job")
