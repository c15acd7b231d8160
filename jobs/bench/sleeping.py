"""Another job, whose every step also sleeps. That stands in for an accelerator, so a few cores can run many workers."""

import dataclasses
import json
import time
from typing import Any

import gradwire
from gradwire.core.job.source import open_job


def job(path: str, seconds: float, args: str = "{}") -> gradwire.Job:
    inner = open_job(path).build(json.loads(args))

    def transform(batch: Any, training: bool) -> Any:
        time.sleep(seconds * training)
        return inner.transform(batch, training) if inner.transform else batch

    return dataclasses.replace(inner, transform=transform)
