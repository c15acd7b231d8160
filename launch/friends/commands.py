"""The commands that gradwire prints for people to copy."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from gradwire.core.job.bundle import Bundle
from gradwire.core.job.source import JobSource
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import DECLARED, as_flags
from gradwire.core.text import command_line

_NOT_REPEATED = ("out", "resume", "token", "deadline")  # the folder keeps the token, and the deadline will have passed
_WHO_CAN_JOIN = ("bind", "insecure")
_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr", "vmnet", "vEthernet")


def ways_to_join(source: JobSource, address: Address, token: str | None, bundle: Bundle | None) -> str:
    if not source.has_job and bundle and not bundle.obstacle:
        line = join_command("", address, token)
        return f"A friend joins with this, in any folder:\n  {line}\nWhoever does so is sent {bundle.describe()}."
    if not source.has_job:
        unsent = f"\nFriends need their own copy: {bundle.obstacle}." if bundle else ""
        return f"Join from a script with:\n  {join_call(address, token)}{unsent}"
    own_copy = f"Join with:\n  {join_command(source.argument, address, token)}"
    if bundle is None or bundle.obstacle:
        return f"{own_copy}\nWorkers need their own copy: {bundle.obstacle}." if bundle else own_copy
    fetching = f"or, on a machine that has no copy of the job:\n  {join_command('', address, token)}"
    return f"{own_copy}\n{fetching}\nWhoever joins that way with a token is sent {bundle.describe()}."


def join_command(job: str, address: Address, token: str | None) -> str:
    words = ["gradwire", "work", *filter(None, [_nearby(job)]), "--server", str(reachable(address))]
    return command_line([*words, *(["--token", token] if token else [])])


def join_call(address: Address, token: str | None) -> str:
    return f"gradwire.join(model, optimizer, server={str(reachable(address))!r}{f', token={token!r}' if token else ''})"


def invite_command(folder: Path) -> str:
    return command_line(["gradwire", "control", str(folder), "invite", "NAME"])


def resume_command(
    command: str,
    job: str,
    folder: Path,
    given: Mapping[str, Any],
    chosen: Mapping[str, Any],
    script: Sequence[str] = (),
) -> str:
    """With what was `given` and the run folder does not remember. Who can join is shown, even if only remembered."""
    forgotten = {name: given[name] for name in given if not DECLARED[name].remembered and name not in _NOT_REPEATED}
    flags = as_flags({name: chosen[name] for name in _WHO_CAN_JOIN if name in chosen} | forgotten)
    words = ["launch", script[0]] if script else [command, *filter(None, [_nearby(job)])]
    own = ["--", *script[1:]] if script[1:] else []
    return command_line(["gradwire", *words, *flags, "--out", str(folder), "--resume", *own])


def reachable(address: Address) -> Address:
    """For a wildcard, this machine's likeliest address on the network."""
    if not address.is_wildcard:
        return address
    states = psutil.net_if_stats()
    candidates = [
        (name.startswith(_VIRTUAL_INTERFACES), ipaddress.ip_address(entry.address).is_link_local, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup
        if not ipaddress.ip_address(entry.address).is_loopback
    ]
    return Address(min(candidates, key=lambda c: c[:2])[2] if candidates else socket.gethostname(), address.port)


def from_this_machine(address: Address) -> Address:
    return Address("::1" if address.is_ipv6 else "127.0.0.1", address.port) if address.is_wildcard else address


def _nearby(job: str) -> str:
    path = Path(job)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else job
