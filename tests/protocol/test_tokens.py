"""Tokens as people save and paste them."""

import os
from pathlib import Path

import pytest

from gradwire.core.errors import UsageError
from gradwire.core.settings.config import gather_settings
from gradwire.protocol.tokens import Token

TOKEN = Token(b"a" * 40, b"b" * 40)
TEXT = TOKEN.text()


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("written", [TEXT, f'"{TEXT}" \r\n', f"{TEXT[:72]}\r\n{TEXT[72:]}\r\n\r\n", TEXT.upper()])
def test_a_token_reads_the_same_in_any_form(written, encoding):
    Path("my token").write_bytes(written.encode(encoding))
    assert Token.read("my token") == Token.read(written) == TOKEN


@pytest.mark.parametrize(
    "pasted",
    [
        f"{TEXT[:72]}\n{TEXT[72:]}\n",
        f"{TEXT[:72]}\r\n\t{TEXT[72:]}",
        f"{TEXT[:72]} \\\n  {TEXT[72:]}",
        f"\u201c{TEXT}\u201d.",
        f"\u2018{TEXT[:2]}\n{TEXT[2:]}\u2019",
        f"\u00ab\u00a0{TEXT}\u00a0\u00bb",
        f"\ufeff{TEXT[:50]}\u200b{TEXT[50:90]}\u00ad{TEXT[90:]}",
        f"<{TEXT}>",
    ],
    ids=range(8),
)
def test_a_pasted_token_reads_the_same_from_a_flag_the_environment_and_a_file(pasted, monkeypatch):
    Path("gw1-token").write_text(pasted, encoding="utf-8")
    monkeypatch.setenv("GRADWIRE_TOKEN", pasted)
    for given in ({"token": pasted}, {}, {"token": "gw1-token"}, {"token": "\u201cgw1-token\u201d"}):
        assert Token.read(gather_settings("work", given)["token"]) == TOKEN


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_a_token_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        pipe.write(TEXT)
        pipe.close()
        assert Token.read(f"/dev/fd/{reading}") == TOKEN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "must hold a token and nothing else"),
        (f"gradwire work --token {TEXT}".encode(), "must hold a token and nothing else"),
        (f"{TEXT}\n{TEXT}".encode(), "230 characters, not 115"),
        (b"PK\x03\x04\xff" * 100, "not text"),
        (TEXT[:-1].encode("utf-16"), "typo or is cut short"),
        (f"{TEXT[:60]}\u2026{TEXT[-9:]}".encode(), r"holds '\\u2026' at place 61"),
    ],
    ids=["empty", "command", "two", "binary", "short", "shortened"],
)
def test_the_real_cause_is_named(content, cause):
    Path("token").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        Token.read("token")
