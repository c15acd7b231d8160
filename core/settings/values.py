"""Readers for the values of settings. Each takes what a flag, a config file or a keyword gives."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from typing import Any

from gradwire.core.settings.address import Address
from gradwire.core.text import suggestion

Reader = Callable[[Any], Any]
LARGEST = 1e19  # takes sys.maxsize, a common way to say "never", and still fits the 64 bits of a message
MAX_TEXT_LENGTH = 4096
_QUANTITY = re.compile(r"(\d+(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BIT_RATES = {"kbit": 1e3 / 8, "mbit": 1e6 / 8, "gbit": 1e9 / 8}
_LONGEST_ROUND_TRIP = 3  # seconds; a handshake takes several
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True)
class Range:
    """A reader of numbers. `parse` turns what was written into one."""

    kind: str
    least: float
    most: float
    parse: Callable[[Any], float]
    whole: bool = False
    unit: str = ""
    inclusive: bool = True  # of `least`
    reaches_most: bool = True

    def __call__(self, value: Any) -> float:
        parsed = self.parse(value)
        is_enough = parsed >= self.least if self.inclusive else parsed > self.least
        fits = parsed <= self.most if self.reaches_most else parsed < self.most
        if not (is_enough and fits) or (self.whole and parsed % 1):
            raise ValueError(f"expected {self.kind} {'of ' * self.inclusive}{self}")
        return int(parsed) if self.whole else parsed

    def __str__(self) -> str:
        least, most = (
            f"{bound:,}" if isinstance(bound, int) else f"{bound:g}".replace("e+", "e").replace("e-0", "e-")
            for bound in (self.least, self.most)
        )
        start, end = "at least" if self.inclusive else "above", "at most" if self.reaches_most else "below"
        return f"{start} {least} and {end} {most}{self.unit}"


def number(
    minimum: float, most: float = LARGEST, *, whole: bool = False, inclusive: bool = True, below: float | None = None
) -> Range:
    kind = "a whole number" if whole else "a number"
    return Range(kind, minimum, below or most, _as_float, whole, inclusive=inclusive, reaches_most=below is None)


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def choice(*options: str) -> Reader:
    def read(value: Any) -> str:
        typed = str(value).strip().lower()
        if typed not in options:
            raise ValueError(f"expected one of {', '.join(options)}{suggestion(typed, options)}")
        return typed

    return read


def word(value: Any) -> str:
    """One of some choices that are known only further up."""
    return text(value).lower()


def quantity(value: Any, units: Mapping[str, float], example: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {example}")
    return float(match[1]) * units[match[2]]


def _seconds(value: Any) -> float:
    parts = re.split(r"(?<=[dhmDHM])\s*(?=\d)", str(value))  # also 1h30m
    return sum(quantity(part, _SECONDS, "a duration such as 90s, 5m or 2h") for part in parts)


def _bytes(value: Any) -> float:
    return quantity(value, _BYTES, "a size such as 500MB or 2GB") // 1


duration = Range("a duration", 0, LARGEST, _seconds, unit=" s", inclusive=False)
timeout = replace(duration, least=0.2, inclusive=True)  # a link looks at its peers every 0.1 s
size = Range("a size", 0, LARGEST, _bytes, whole=True, unit=" bytes")


def link_figures(value: Any) -> tuple[float, float, float]:
    """Bytes a second down and up, and the round trip in seconds."""
    example = "a link such as 20mbit, 50mbit/10mbit or 20mbit,50ms"
    rates, _, delay = str(value).partition(",")
    down, _, up = rates.partition("/")
    figures = quantity(down, _BIT_RATES, example), quantity(up or down, _BIT_RATES, example)
    round_trip = quantity(delay or "0ms", {"ms": 0.001, "s": 1}, example)
    if not all(_BIT_RATES["kbit"] <= rate <= LARGEST for rate in figures) or round_trip > _LONGEST_ROUND_TRIP:
        raise ValueError(f"expected {example}, of at least 1kbit and at most {_LONGEST_ROUND_TRIP}s")
    return (*figures, round_trip)


def link(value: Any) -> str:
    link_figures(value)
    return text(value)


def moment(value: Any) -> str:
    """A date and time, or the next such time of day, as ISO 8601 with its offset."""
    written = str(value).strip().replace("Z", "+00:00")
    try:
        if not re.fullmatch(r"\d{1,2}:\d\d(:\d\d)?", written):
            return datetime.fromisoformat(written).astimezone().isoformat()
        hour, minute, *second = map(int, written.split(":"))
        today = datetime.combine(datetime.now(), time(hour, minute, sum(second)))
    except (ValueError, OverflowError, OSError):
        raise ValueError("expected a time such as 07:30 or 2030-01-31T07:30") from None
    return (today if today > datetime.now() else today + timedelta(days=1)).astimezone().isoformat()


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value


def path(value: Any) -> str:
    """Unlike `text`, it takes a file's name in any encoding, so it cannot be stored or sent."""
    if not isinstance(value, str | os.PathLike) or not (written := os.fsdecode(value).strip()):
        raise ValueError("expected some text")
    if len(written) > MAX_TEXT_LENGTH:
        raise ValueError(f"expected at most {MAX_TEXT_LENGTH:,} characters")
    if any(char < " " for char in written):  # "C:\new" in TOML or Python holds a line break
        raise ValueError("it holds a control character; write a Windows path with / or doubled backslashes")
    return written


def token(value: Any) -> str:
    """Or its file. A pasted one may run over several lines."""
    return path(re.sub(r"[\t\r\n]", " ", value) if isinstance(value, str) else value)


def text(value: Any) -> str:
    return _sendable(path(value))


def _sendable(written: str) -> str:
    if re.search("[\0\ud800-\udfff]", written):
        raise ValueError("it holds bytes that are not text")
    return written


def criterion(value: Any) -> str:
    name, _, direction = text(value).rpartition(":")
    if not name.strip() or direction.strip().lower() not in ("min", "max"):
        raise ValueError("expected a metric and a direction, such as f1:max or loss:min")
    return f"{name.strip()}:{direction.strip().lower()}"


def patterns(value: Any) -> list[str]:
    return [text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def address(value: Any) -> str:
    if isinstance(value, tuple | list) and len(value) == 2:
        value = Address(str(value[0]).strip("[]"), int(number(0, 65535, whole=True)(value[1])))
    return text(str(Address.parse(str(value))))


def address_to_dial(value: Any) -> str:
    if (written := address(value)).endswith(":0"):
        raise ValueError("port 0 cannot be dialled; give the port that the server printed")
    return written


def pairs(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        split = [(str(key), "=", str(item)) for key, item in value.items()]
    else:
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        split = [str(item).partition("=") for item in (value if is_several else [value])]
    if not all(key and equals and "=" not in key for key, equals, _ in split):
        raise ValueError("expected key=value")
    return {_sendable(key).replace("-", "_"): _sendable(item) for key, _, item in split}
