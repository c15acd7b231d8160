"""What differs between runs: in settings, in time and in quality."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradwire.core.records import Snapshot
from gradwire.core.settings.declared import DECLARED
from gradwire.core.text import format_bytes, format_duration
from gradwire.monitor.figures import Rows, number


def differences(runs: Mapping[str, Snapshot], settings: Mapping[str, Mapping[str, Any]]) -> Rows:
    """A column for each run. What is the same in all has no row."""
    names = dict.fromkeys(name for each in settings.values() for name in each)
    columns = [
        {_flag(name): _setting(name, settings[label]) for name in names} | _outcome(run) for label, run in runs.items()
    ]
    rows = [
        [subject, *(column.get(subject, "-") for column in columns)]
        for subject in dict.fromkeys(s for c in columns for s in c)
    ]
    return [["", *runs], *(row for row in rows if len(set(row[1:])) > 1)]


def _flag(name: str) -> str:
    return DECLARED[name].flag if name in DECLARED else name


def _setting(name: str, chosen: Mapping[str, Any]) -> str:
    value = chosen.get(name, DECLARED[name].default if name in DECLARED else None)
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={each}" for key, each in sorted(value.items()))
    return "default" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _outcome(run: Snapshot) -> dict[str, str]:
    figures = {
        "job": run.job,
        "status": run.status,
        "workers": str(sum(worker.samples > 0 for worker in run.workers.values())),
        "plan": run.plan or "-",
        "time": format_duration(run.train_seconds),
        "samples": f"{run.samples:,}",
        "samples/s": number(run.samples / run.train_seconds if run.train_seconds else None),
        "sent": format_bytes(run.model_bytes_up + run.model_bytes_down + run.pull_bytes + run.data_bytes),
        "training loss": number(run.loss),
    }
    for which, scored in (("validation", run.validation), ("best validation", run.best_validation)):
        figures |= (
            {f"{which} {name}": number(value) for name, value in {"loss": scored.loss, **scored.metrics}.items()}
            if scored
            else {}
        )
    return figures
