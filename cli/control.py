"""The command `control`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from gradwire.cli.flags import add_command

_VERBS = ("pause", "resume", "stop", "checkpoint", "invite", "revoke")


def register(commands: Any) -> None:
    purpose = "steer a run that is under way, from the account that started it"
    parser = add_command(commands, "control", purpose, _control)
    parser.add_argument("folder", metavar="RUN_FOLDER", type=Path)
    parser.add_argument("verb", choices=_VERBS)
    parser.add_argument("name", metavar="NAME", nargs="?", help="the person to invite or revoke")


def _control(arguments: argparse.Namespace) -> None:
    from gradwire.launch.tools.control import steer

    print(steer(arguments.folder.expanduser(), arguments.verb, arguments.name))
