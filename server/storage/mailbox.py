"""How `gradwire control` reaches a server: by files in the part of the run folder that only its owner can open."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.files import patiently, remove, write_private
from gradwire.server.storage.keys import private_folder
from gradwire.server.storage.run_folder import LOCK_FILE, is_served

_POLL_SECONDS = 0.05


class Request(msgspec.Struct, frozen=True):
    verb: str
    name: str = ""


class Reply(msgspec.Struct, frozen=True):
    text: str
    exit_code: int = 0
    address: str = ""  # these three for an invitation
    token: str = ""
    has_job: bool = True


class Mailbox:
    """The server's end."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = private_folder(run_folder)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._owner = (run_folder / LOCK_FILE).stat().st_uid
        with contextlib.suppress(OSError):  # a copy may have widened it; some file systems have no modes
            self._folder.chmod(0o700)
        for stale in (*self._folder.glob("*.request"), *self._folder.glob("*.reply")):
            remove(stale)

    def take(self) -> Iterator[tuple[Request, Path]]:
        """And where each one's reply goes."""
        for path in sorted(self._folder.glob("*.request")):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                content, sender = path.read_bytes(), path.stat().st_uid
                path.unlink()
                request = msgspec.json.decode(content, type=Request)
                if sender == self._owner:
                    yield request, path.with_suffix(".reply")
                else:
                    reply(path.with_suffix(".reply"), Reply("only the account that started the run can steer it", 2))


def reply(path: Path, answer: Reply) -> None:
    with contextlib.suppress(OSError):
        write_private(path, msgspec.json.encode(answer).decode())


def ask(run_folder: Path, request: Request) -> Reply:
    """Waits for as long as the server lives."""
    path = private_folder(run_folder) / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
    answer = path.with_suffix(".reply")
    try:
        write_private(path, msgspec.json.encode(request).decode())
        while is_served(run_folder) and not answer.exists():
            time.sleep(_POLL_SECONDS)
        if not answer.exists():
            raise GradwireError("the server ended before it could answer")
        return msgspec.json.decode(patiently(answer.read_bytes, answer), type=Reply)
    except PermissionError:
        raise UsageError(
            f"only the account that started the run can steer it, and this one cannot open {path.parent}"
        ) from None
    except OSError as error:
        raise GradwireError(f"cannot reach the server through {path.parent}: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            answer.unlink(missing_ok=True)
