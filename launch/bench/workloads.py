"""What the benchmark trains."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.job.source import built_in_path, find_job


@dataclass(frozen=True)
class Workload:
    name: str
    path: str
    steps: int  # of one machine
    args: dict[str, str] = field(default_factory=dict)
    loop: str = ""  # if the job is trained as a script: a function of jobs/bench/scripts.py

    def sleeping(self, seconds: float) -> Workload:
        args = {"path": self.path, "seconds": str(seconds), "args": json.dumps(self.args)}
        return replace(self, path=_path("sleeping"), args=args)


def _path(name: str) -> str:
    return str(built_in_path(f"bench/{name}"))


_CODE = {"task": "code", "vocabulary": "256"}
_LARGE = {"width": "448", "layers": "6", "context": "256", "batch_size": "16", "rate": "1e-3"}
WORKLOADS = {
    each.name: each
    for each in (
        Workload("gpt", _path("gpt"), 2000, _CODE | {"batches": "2000"}),
        Workload("convnet", _path("convnet"), 2000),
        Workload("recall", _path("gpt"), 4000, {"batches": "4000"}),
        Workload("lora", _path("lora"), 800),
        Workload("gpt-loop", _path("gpt"), 2000, _CODE | {"batches": "2000"}, "loop"),
        Workload("convnet-loop", _path("convnet"), 2000, loop="loop"),
        Workload("lora-trainer", _path("lora"), 800, loop="trainer"),
        Workload("gpt-14m", _path("gpt"), 6000, _CODE | _LARGE),
    )
}


def workload_named(name: str, chosen: Mapping[str, Any]) -> Workload:
    """With the user's --steps and --arg."""
    known = WORKLOADS.get(name) or Workload(name, str(find_job(name)), 0)
    if not (steps := chosen.get("steps", known.steps)):
        raise UsageError(f"give --steps, the number of batches that one machine trains {name} on")
    return replace(known, steps=steps, args=known.args | chosen.get("args", {}))
