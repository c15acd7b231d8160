"""Each `join` block of a script is a run of its own, as with the folds of a cross-validation."""

from __future__ import annotations

import contextlib
import select
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from gradwire.core.settings.address import Address
from gradwire.server.storage.keys import private_folder
from gradwire.server.storage.run_folder import RunFolder, read_summary

_LOOK_SECONDS = 0.1


def is_called(address: Address, is_awaited: Callable[[], bool]) -> bool:
    """Whether anyone dials while that lasts. They dial again, and by then a server is there."""
    resolved = address.resolve()[0]
    family = socket.AF_INET6 if resolved.is_ipv6 else socket.AF_INET
    with contextlib.suppress(OSError), socket.create_server((resolved.host, resolved.port), family=family) as bell:
        while is_awaited():
            if select.select([bell], [], [], _LOOK_SECONDS)[0]:
                return True
    return False  # also if another program has taken the port


@contextlib.contextmanager
def block_folder(first: Path, number: int, resume: bool) -> Iterator[RunFolder]:
    """It has the first run's keys and invitations, and is gone again if no script brought a model."""
    path = first / f"block-{number}"
    is_new = not path.exists()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: shutil.rmtree(path, True) if is_new and not (path / "run.json").exists() else None)
        folder = stack.enter_context(contextlib.closing(RunFolder(str(path), "", resume)))
        if is_new and private_folder(first).exists():
            shutil.copytree(private_folder(first), private_folder(path))
        yield folder


def unfinished_block(first: Path) -> Path | None:
    later = sorted(path.parent for path in first.glob("block-*/run.json"))
    return next((path for path in later if (read_summary(path) or {}).get("status") != "completed"), None)
