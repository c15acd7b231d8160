"""The command `control`."""

from __future__ import annotations

from pathlib import Path

import click

_VERBS = ("pause", "resume", "stop", "checkpoint", "invite", "revoke")


@click.command()
@click.argument("folder", metavar="RUN_FOLDER", type=Path)
@click.argument("verb", type=click.Choice(_VERBS))
@click.argument("name", required=False)
def control(folder: Path, verb: str, name: str | None) -> None:
    """Steer a run that is under way, from the account that started it.

    NAME is the person to invite or revoke.
    """
    from gradwire.launch.tools.control import steer

    print(steer(folder.expanduser(), verb, name))
