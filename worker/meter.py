"""A worker's running totals, which several readers take differences of."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import psutil
import torch

from gradwire.core import clock
from gradwire.core.records import Figures, Memory
from gradwire.protocol.stream import Traffic


class Meter:
    def __init__(self, traffic: Traffic) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.traffic = traffic
        self._taken: dict[str, dict[str, float]] = defaultdict(dict)
        self._cpu = deque([(time.process_time(), clock.now())], maxlen=8)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = clock.now()
        try:
            yield
        finally:
            self.totals[name] += clock.now() - began

    def busy_cores(self) -> float:
        """Of the whole process, over about the last few calls."""
        self._cpu.append((time.process_time(), clock.now()))
        (used_then, then), (used, now) = self._cpu[0], self._cpu[-1]
        return (used - used_then) / (now - then) if now > then else 0.0

    def take(self, reader: str) -> Figures:
        """What has happened since this reader last asked."""
        totals = {**self.totals, "sent_bytes": sum(self.traffic.sent), "received_bytes": sum(self.traffic.received)}
        before, self._taken[reader] = self._taken[reader], totals
        amounts = {name: total - before.get(name, 0) for name, total in totals.items()}
        return Figures(**amounts)


def memory_in_use(device: torch.device) -> Memory:
    process = psutil.Process().memory_info().rss
    if device.type == "mps":
        return Memory(process, torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory())
    if device.type != "cuda":
        return Memory(process)
    utilisation = None
    with contextlib.suppress(Exception):  # it takes nvidia-ml-py, and a driver that answers
        utilisation = torch.cuda.utilization(device) / 100
    return Memory(process, torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device), utilisation)
