"""Runs a script as one copy of a trial. The process ends with the run, so the script never comes to save its result.

Usage: python -m gradwire.launch.tools.trial_copy RESULT SCRIPT [ARGUMENT...]
"""

from __future__ import annotations

import gc
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
from torch.optim.lr_scheduler import LRScheduler

from gradwire.core.optimizers.rates import innermost
from gradwire.launch.scripts import keep_saved_files, run_as_main
from gradwire.worker.script.joining import ScriptHooks
from gradwire.worker.script.loop import Loop

_LEAST_STEPS = 3  # of a scheduler, for it to be one that counts batches
_SAVERS = {
    "transformers": ("Trainer", "_save_checkpoint"),
    "lightning.pytorch": ("Trainer", "save_checkpoint"),
    "pytorch_lightning": ("Trainer", "save_checkpoint"),
}


class Seen(msgspec.Struct):
    """Inside one copy."""

    unfollowed: list[str]  # schedulers that step with the batches and were not given to `join`
    length: int


def _look() -> Seen:
    objects = gc.get_objects()
    loop = next(each for each in objects if type(each) is Loop)
    followed = {id(innermost(each.optimizer)) for each in loop.schedule.schedulers if hasattr(each, "optimizer")}
    schedulers = [
        each
        for each in objects
        if issubclass(type(each), LRScheduler) and getattr(each, "last_epoch", 0) >= _LEAST_STEPS
    ]
    by_batch = (each for each in schedulers if each.last_epoch > loop.reader.epoch + 1)
    return Seen(
        sorted({type(each).__name__ for each in by_batch if id(innermost(each.optimizer)) not in followed}), loop.total
    )


def main() -> None:
    result, prepare = Path(sys.argv[1]), ScriptHooks.prepare

    def prepare_unsaved(hooks: ScriptHooks, offer: Any) -> int:
        for library, (owner, method) in _SAVERS.items():  # a new checkpoint may push an old one out
            if library in sys.modules:
                setattr(getattr(sys.modules[library], owner), method, lambda *_, **__: None)
        return prepare(hooks, offer)

    def end(*_: Any) -> None:
        result.with_name(f"{result.name}-{os.getpid()}.json").write_bytes(msgspec.json.encode(_look()))
        os._exit(0)

    keep_saved_files()
    ScriptHooks.prepare, ScriptHooks.on_end = prepare_unsaved, end  # type: ignore[method-assign, assignment]
    run_as_main(sys.argv[2:])


if __name__ == "__main__":
    main()
