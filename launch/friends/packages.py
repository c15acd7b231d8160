"""What a script's owner has installed and this machine has not, and the command that mends that."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence

from gradwire.core.errors import UsageError
from gradwire.core.text import command_line
from gradwire.protocol.messages import Code

_DISTRIBUTION = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_VERSION = re.compile(r"\d[\w.!]{0,49}", re.ASCII)  # without a build's own part, such as +cpu


def named_packages(code: Code) -> dict[str, str]:
    """By module. A name that could be taken for an option or an address is left out."""
    return {
        module: name
        for module, name in code.packages.items()
        if module.isidentifier() and _DISTRIBUTION.fullmatch(name)
    }


def check_packages(code: Code, flags: Sequence[str]) -> None:
    """It prints which have other versions, and raises UsageError if any is missing. `flags` are those of `work`."""
    packages, lines, is_missing = named_packages(code), [], False
    versions = {name: found[0] for name in packages.values() if (found := _VERSION.match(code.versions.get(name, "")))}
    for module, name in sorted(packages.items()):
        own, theirs = _installed(name), versions.get(name, "")
        if own is None and not importlib.util.find_spec(module):
            lines.append(f"  {name} is missing; the owner has {theirs or 'it'}")
            is_missing = True
        elif own and theirs and own.split(".")[:2] != theirs.split(".")[:2]:
            lines.append(f"  {name} is {own} here, and {theirs} at the owner's")
    if not lines:
        return
    pinned = sorted(f"{name}=={versions[name]}" if name in versions else name for name in set(packages.values()))
    words = [
        "uvx",
        "--from",
        _own_source(),
        *(word for each in pinned for word in ("--with", each)),
        "gradwire",
        "work",
    ]
    report = "\n".join(["the script's packages differ on this machine:", *lines])
    report += (
        f"\nThis installs the owner's into an environment of their own, and joins:\n  {command_line([*words, *flags])}"
    )
    if is_missing:
        raise UsageError(report)
    print(report[0].upper() + report[1:])


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _own_source() -> str:
    """Where this gradwire was installed from, as its installer has recorded that."""
    installed = (each.read_text("direct_url.json") for each in importlib.metadata.distributions(name="gradwire"))
    origin = json.loads(next(filter(None, installed), "{}"))
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    url = urllib.parse.urlparse(origin.get("url", "SOURCE"))
    return urllib.request.url2pathname(url.path) if url.scheme == "file" else str(url.geturl())
