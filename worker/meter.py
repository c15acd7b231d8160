"""A worker's running totals, which several readers take differences of."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from gradwire.core.records import Figures
from gradwire.protocol.stream import Traffic


class Meter:
    def __init__(self, traffic: Traffic) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.traffic = traffic
        self._taken: dict[str, dict[str, float]] = defaultdict(dict)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.totals[name] += time.perf_counter() - began

    def take(self, reader: str) -> Figures:
        """What has happened since this reader last asked."""
        totals = {**self.totals, "sent_bytes": sum(self.traffic.sent), "received_bytes": sum(self.traffic.received)}
        before, self._taken[reader] = self._taken[reader], totals
        amounts = {name: total - before.get(name, 0) for name, total in totals.items()}
        return Figures(**amounts)
