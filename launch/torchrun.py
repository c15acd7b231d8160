"""`work` under torchrun: its processes are one worker."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

import torch

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import pick_device
from gradwire.launch import working
from gradwire.launch.processes import interrupts
from gradwire.launch.processes.children import TORCHRUN_VARIABLE
from gradwire.launch.processes.threads import cpu_threads
from gradwire.worker.job.group import GroupEngine, dismiss_followers, follow
from gradwire.worker.job.ranks import LEADER, RankLost, Ranks


def is_one_of_several_ranks() -> bool:
    return TORCHRUN_VARIABLE in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def work_as_rank(source: JobSource, chosen: Mapping[str, Any]) -> None:
    settings = Settings(**chosen)
    if settings.restarts:
        raise UsageError("ranks can only restart together: drop --restarts, and give torchrun --max-restarts")
    with contextlib.closing(Ranks(_device_of_rank(settings.device))) as ranks:
        if interrupts.owns_process:  # torchrun ends all ranks when one dies, which must not cut off the error's text
            signal.signal(signal.SIGTERM, lambda number, _: None if ranks.is_broken else sys.exit(128 + number))
        try:
            if ranks.rank == LEADER:
                _lead(ranks, source, chosen)
            else:
                # torchrun signals every rank. The leader ends its batch and pushes first, and needs the others for it.
                with cpu_threads(settings.threads), interrupts.stopping_on_signal(lambda: None):
                    follow(ranks, source, settings)
        except RankLost as error:
            raise GradwireError(f"rank {ranks.rank} lost another rank of this worker: {error}") from error


def _lead(ranks: Ranks, source: JobSource, chosen: Mapping[str, Any]) -> None:
    try:
        working.work(source, {**chosen, "device": str(ranks.device)}, functools.partial(GroupEngine, ranks))
    finally:
        dismiss_followers(ranks)


def _device_of_rank(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name not in ("auto", "cuda"):
        raise UsageError(
            f"--device {name}: under torchrun use auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    return pick_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
