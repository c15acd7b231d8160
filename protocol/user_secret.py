"""The secret by which one user's processes know each other, so that loopback needs no token and is not open."""

from __future__ import annotations

import hmac
import re
import secrets
from pathlib import Path

import filelock
import platformdirs
import zmq
from zmq.utils import z85

from gradwire.core.errors import UsageError
from gradwire.core.files import write_private
from gradwire.protocol.tokens import ServerKeys, Token

_FORMAT = "gradwire-user-secret-1"
_STORED = re.compile(rf"{_FORMAT} ([0-9a-f]{{64}})\s*".encode())


def config_folder() -> Path:
    return platformdirs.user_config_path("gradwire", appauthor=False)


def secret_path() -> Path:
    return config_folder() / "keys" / "user"


def own_keys() -> ServerKeys | None:
    """Made on first use. None where the user has no folder to keep them in, as in some containers."""
    path = secret_path()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):  # a server and its worker often start together
                if not path.exists():
                    write_private(path, f"{_FORMAT} {secrets.token_hex(32)}")
        stored = _STORED.fullmatch(path.read_bytes())
    except OSError:
        return None
    if not stored:
        raise UsageError(f"{path} is damaged, or of a later gradwire: remove it, and a new secret is made")
    server, client = (z85.encode(hmac.digest(stored[1], side, "sha256")) for side in (b"server", b"client"))
    return ServerKeys(Token(zmq.curve_public(server), client), server, is_own=True)
