"""Keeping a machine from going to sleep while it trains."""

import contextlib
from collections.abc import Iterator

from wakepy import keep


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    """The screen may still lock. A machine with no desktop has no way to ask, and does not sleep either."""
    with keep.running(on_fail="pass"):
        yield
