"""`control`: asking a run's server for something, through its folder."""

from __future__ import annotations

import time
from pathlib import Path

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.settings.address import Address
from gradwire.launch.friends.commands import join_call, join_command
from gradwire.server.storage.guests import Guests
from gradwire.server.storage.keys import private_folder
from gradwire.server.storage.mailbox import Request, ask
from gradwire.server.storage.run_folder import is_served, read_summary

_POLL_SECONDS = 0.1


def steer(folder: Path, verb: str, name: str | None) -> str:
    """What to tell the user."""
    if (verb in ("invite", "revoke")) != (name is not None):
        raise UsageError(f"`{verb}` takes no name" if name else f"`{verb}` needs the person's name")
    if not (private_folder(folder).exists() or (folder / "run.json").exists()):
        raise UsageError(f"{folder} is not a run folder")
    try:
        if not is_served(folder):
            return _without_server(folder, verb, name or "")
    except PermissionError:
        raise UsageError(f"only the account that started the run in {folder} can steer it") from None
    reply = ask(folder, Request(verb, name or ""))
    if reply.exit_code:
        raise (UsageError if reply.exit_code == UsageError.exit_code else GradwireError)(reply.text)
    if reply.token:
        address = Address.parse(reply.address)
        line = join_command("", address, reply.token) if reply.has_job else join_call(address, reply.token)
        return f"{reply.text}\n  {line}"
    while verb == "stop" and is_served(folder) and read_summary(folder) is None:
        time.sleep(_POLL_SECONDS)
    summary = read_summary(folder) if verb == "stop" else None
    if summary and summary["error"]:
        raise GradwireError(f"the run failed: {summary['error']}")
    return f"The run has {summary['status']}, and is saved in {folder}." if summary else reply.text


def _without_server(folder: Path, verb: str, name: str) -> str:
    if verb != "revoke":
        raise GradwireError(f"no server is running in {folder}; --resume starts it again")
    Guests(folder).revoke(name)
    return f"Revoked {name}, who cannot join when the run is resumed."
