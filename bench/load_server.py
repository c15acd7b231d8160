"""The real server, for load.py, with a reading of its CPU time and memory at the end of each round.

python load_server.py READINGS.json SETTINGS
"""

import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire
from gradwire.core.model.fragments import fragment_count
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.run import arithmetic

TENSORS = 40
CONTEXT = 64
SAMPLES = 100_000


def make_job(weights: int) -> gradwire.Job:
    """Nobody computes with this model. Its batches are those of a small text job."""
    tokens = torch.randint(256, (SAMPLES, CONTEXT), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return gradwire.Job(
        model=lambda: nn.ParameterList(torch.ones(weights // TENSORS) for _ in range(TENSORS)),
        train=lambda: TensorDataset(tokens, tokens),
        batch_size=8,
    )


class Readings:
    """A push and a round are of the whole model, so one for each fragment."""

    def __init__(self, fragments: int) -> None:
        self._fragments, self._closed = fragments, 0
        self.rounds: list[dict[str, float | None]] = []
        self._totals: Counter[str] = Counter()
        self._process = psutil.Process()

    def time_calls(self, owner: type, name: str, total: str, then: Callable[[], None] = lambda: None) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time()
            result = method(*arguments, **keywords)
            self._totals[total] += time.thread_time() - began
            then()
            return result

        setattr(owner, name, timed)

    def count_push(self) -> None:
        self._totals["pushes"] += 1 / self._fragments

    def end_round(self) -> None:
        self._closed += 1
        if self._closed % self._fragments == 0:
            self.rounds.append(self.now())

    def now(self) -> dict[str, float | None]:
        cpu = sum(self._process.cpu_times()[:2])
        memory = {"resident_bytes": self._process.memory_info().rss, "peak_bytes": peak_bytes()}
        return {"seconds": time.monotonic(), "cpu_seconds": cpu, **memory, **self._totals}


def peak_bytes() -> int | None:
    """Linux only. getrusage would report the parent's peak, which a child inherits."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), None)


def main() -> None:
    out, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    readings = Readings(fragment_count(settings["weights"]))
    readings.time_calls(arithmetic, "decode_push", "payload_seconds")
    readings.time_calls(GlobalModel, "gather", "payload_seconds", readings.count_push)
    readings.time_calls(GlobalModel, "step", "closing_seconds", readings.end_round)
    job, serve = make_job(settings.pop("weights")), gradwire.serve
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # the first one imports much, which belongs to the bare process
    bare = readings.now()
    serve(job, **settings)
    out.write_text(json.dumps({"bare": bare, "rounds": readings.rounds, "end": readings.now()}))


if __name__ == "__main__":
    main()
