"""Where the server's keys are kept: made ahead of time in the user's config folder, or with a run in its folder."""

from __future__ import annotations

import hashlib
from pathlib import Path

import filelock

from gradwire.core.errors import UsageError
from gradwire.core.files import write_private
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.protocol.tokens import ServerKeys, Token
from gradwire.protocol.user_secret import config_folder, own_keys

_KEY_FORMAT = "gradwire-server-key-1"


def make_token() -> str:
    keys = ServerKeys.generate()
    _write_secret(_ahead_of_time_path(keys.token), keys)
    return keys.token.text()


def users_token() -> str:
    """What `secure=True` uses on both sides. People hand it to others, so it is not the user's secret."""
    path = config_folder() / "token"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_private(path, make_token())
    except OSError as error:
        raise UsageError(f"cannot keep a token in {path.parent}: {error}") from None
    return str(path)


def private_folder(run_folder: Path) -> Path:
    return run_folder / "private"


def token_path(run_folder: Path) -> Path:
    return private_folder(run_folder) / "token"


def keys_for_run(settings: Settings, address: Address, run_folder: Path) -> ServerKeys | None:
    """None means an open port, which takes --insecure."""
    if settings.token:
        token = Token.read(settings.token)
    elif settings.insecure:
        return None
    elif token_path(run_folder).exists():
        token = Token.read(str(token_path(run_folder)))
    else:
        return (own_keys() if address.is_loopback() else None) or ServerKeys.generate()
    for path in (_secret_path(run_folder), _ahead_of_time_path(token)):
        words = path.read_bytes().split() if path.exists() else []
        if words[:2] == [_KEY_FORMAT.encode(), token.server_public] and len(words) == 3:
            return ServerKeys(token, words[2])
    raise UsageError("this machine lacks the secret half of that token: make one here with `gradwire token`")


def store_with_run(keys: ServerKeys, run_folder: Path) -> None:
    """So that waiting workers can rejoin a resumed run, also where the folder has moved to another machine."""
    if not keys.is_own:
        _write_secret(_secret_path(run_folder), keys)
        write_private(token_path(run_folder), keys.token.text())


def _secret_path(run_folder: Path) -> Path:
    return private_folder(run_folder) / "server-key"


def _ahead_of_time_path(token: Token) -> Path:
    name = hashlib.sha256(token.server_public).hexdigest()[:16]
    return config_folder() / "keys" / name


def _write_secret(path: Path, keys: ServerKeys) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, f"{_KEY_FORMAT} {keys.token.server_public.decode()} {keys.secret.decode()}")
    except OSError as error:
        raise UsageError(f"cannot store the server's key in {path.parent}: {error}") from None
