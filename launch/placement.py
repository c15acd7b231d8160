"""Where the workers of `run` go, and what they are told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gradwire.core.address import Address
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job_file import JobSource
from gradwire.core.settings import DECLARED, WORKER, Settings
from gradwire.core.values import link_figures
from gradwire.launch.commands import from_this_machine
from gradwire.launch.pool import LocalPool
from gradwire.launch.shaper import Shaper
from gradwire.server.server import Server

_PASSED_ON = {name for name, it in DECLARED.items() if it.commands == WORKER} | {"device", "threads", "timeout"}


@contextlib.contextmanager
def default_address(settings: Settings) -> Iterator[Address]:
    """Where `run` listens when --bind is not given."""
    yield Address("127.0.0.1", 0)


@contextlib.contextmanager
def placed_workers(
    server: Server, source: JobSource, chosen: Mapping[str, Any], others_may_join: bool
) -> Iterator[None]:
    settings = Settings(**chosen)
    lost: list[GradwireError] = []

    def on_lost(error: GradwireError) -> None:
        lost.append(error)
        needed = (settings.min_workers or 1) if server.snapshot.status == "starting" else 1
        if isinstance(error, UsageError) or (settings.workers - len(lost) < needed and not others_may_join):
            server.fail(error)

    with contextlib.ExitStack() as stack:
        address = from_this_machine(server.address)
        if settings.link:
            address = stack.enter_context(contextlib.closing(Shaper(address, *link_figures(settings.link)))).address
        shared = {name: value for name, value in chosen.items() if name in _PASSED_ON}
        shared |= {"server": str(address), "log": "quiet", "token": server.keys.token.text() if server.keys else None}
        workers = [{**shared, "name": f"worker-{number}"} for number in range(1, settings.workers + 1)]
        stack.callback(LocalPool(source.argument, workers, settings.restarts, on_lost).close)
        yield
