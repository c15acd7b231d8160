"""The benchmark's finished runs. A grid takes hours, so it can be stopped and taken up again."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from gradwire.core.errors import UsageError
from gradwire.core.files import write_json
from gradwire.launch.bench.speedup import Outcome, Trial
from gradwire.launch.bench.workloads import Workload


class _Stored(msgspec.Struct):
    format: Literal[1]
    args: dict[str, dict[str, str]]  # by workload
    outcomes: list[Outcome]


class Results:
    def __init__(self, path: Path, workloads: Sequence[Workload]) -> None:
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=_Stored) if path.exists() else _Stored(1, {}, [])
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"cannot read the earlier runs in {path}: {error}") from None
        for workload in workloads:
            if stored.args.setdefault(workload.name, workload.args) != workload.args:
                raise UsageError(f"{path} has runs of {workload.name} with other --arg; name another --out")
        self._path, self._stored, self.outcomes = path, stored, stored.outcomes

    def has(self, trial: Trial) -> bool:
        return any(outcome.trial == trial for outcome in self.outcomes)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        write_json(self._path, msgspec.to_builtins(self._stored))
