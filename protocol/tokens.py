"""A token is the server's public key, a random client secret and a checksum."""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from gradwire.core.errors import UsageError
from gradwire.core.files import read_text

_PREFIX = "gw1"
_KEY_BYTES = 32
_CHECK_BYTES = 6  # makes 70 bytes, which base 32 writes with no padding and no spare bits
_LENGTH = len(_PREFIX) + (2 * _KEY_BYTES + _CHECK_BYTES) * 8 // 5
_QUOTES = (
    "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u2039\u203a<>"  # also as mail and chat programs set them
)
_BREAKS = re.compile(
    r"[\s\u00ad\u200b-\u200f\u2060\ufeff]|\\(?=\s)"
)  # spaces, seen or not, and a shell's continued line
_MAX_FILE_LENGTH = 4096


@dataclass(frozen=True)
class Token:
    server_public: bytes  # keys are in Z85, as ZeroMQ takes them
    client_secret: bytes = field(repr=False)

    def text(self) -> str:
        keys = z85.decode(self.server_public) + z85.decode(self.client_secret)
        return _PREFIX + base64.b32encode(keys + _check(keys)).decode().lower()

    def present_on(self, socket: zmq.Socket[bytes]) -> None:
        """Before it connects."""
        socket.setsockopt(zmq.CURVE_SERVERKEY, self.server_public)
        socket.setsockopt(zmq.CURVE_SECRETKEY, self.client_secret)
        socket.setsockopt(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.client_secret))

    @classmethod
    def read(cls, given: str) -> Token:
        """From a token, or from the path of a file that holds one."""
        written, name = _bare(given), given.strip().strip(_QUOTES)
        is_path = not written.startswith(_PREFIX) or (len(written) < _LENGTH and re.search(r"[./\\]", written))
        if is_path or os.path.isfile(name):  # noqa: PTH113 - Path's raises for a name that is too long
            written = _bare(_read_file(name))
        try:
            raw = base64.b32decode(written.removeprefix(_PREFIX), casefold=True)
        except (binascii.Error, ValueError):
            raw = b""
        keys, check = raw[: 2 * _KEY_BYTES], raw[2 * _KEY_BYTES :]
        if check == _check(keys):
            return cls(z85.encode(keys[:_KEY_BYTES]), z85.encode(keys[_KEY_BYTES:]))
        if not written.startswith(_PREFIX):
            raise UsageError(f"the file given as --token must hold a token and nothing else; one begins with {_PREFIX}")
        if odd := re.search(r"[^a-z0-9]", written):
            raise UsageError(f"the token holds {odd[0]!a} at place {odd.start() + 1}: something was copied with it")
        if len(written) > _LENGTH:
            raise UsageError(f"the token has {len(written)} characters, not {_LENGTH}: something was copied with it")
        raise UsageError("the token has a typo or is cut short: its checksum does not match")


@dataclass(frozen=True)
class ServerKeys:
    token: Token
    secret: bytes = field(repr=False)
    is_own: bool = False  # the user's, for all their runs on loopback: never printed, and never kept with a run

    @classmethod
    def generate(cls) -> ServerKeys:
        public, secret = zmq.curve_keypair()
        return cls(Token(public, zmq.curve_keypair()[1]), secret)


def _bare(pasted: str) -> str:
    """Mail and terminals break long lines, cmd.exe's `echo` keeps its quotes, and a sentence adds its full stop."""
    return _BREAKS.sub("", pasted).lstrip(_QUOTES).rstrip(_QUOTES + ".,;").lower()


def _check(keys: bytes) -> bytes:
    return hashlib.sha256(keys).digest()[:_CHECK_BYTES]


def _read_file(name: str) -> str:
    try:
        return read_text(Path(name), _MAX_FILE_LENGTH)  # it may be some large file by mistake
    except UnicodeError:
        raise UsageError("the file given as --token is not text: save it as UTF-8") from None
    except (OSError, ValueError, RuntimeError):
        raise UsageError(
            f"--token is neither a token, which begins with {_PREFIX}, nor the path of a readable file"
        ) from None
