"""Runs a script for a few steps and then ends its process, so that it never comes to save anything.

Usage: python -m gradwire.launch.estimate.probe RESULT SCRIPT [ARGUMENT...]
"""

from __future__ import annotations

import inspect
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core.optimizers.rates import is_adaptive
from gradwire.launch.estimate.timing import StepTimer, Timed
from gradwire.launch.scripts import keep_saved_files, run_as_main
from gradwire.worker.script.watching.loop_length import Length, loop_length


class _Probe:
    def __init__(self, result: Path) -> None:
        self._result, self._timer, self._length = result, StepTimer(), Length(None)
        self._optimizers: list[Any] = []
        self._backward_passes = self._steps = 0

    def watch(self) -> None:
        backward = torch.autograd.backward

        def counted(*arguments: Any, **keywords: Any) -> None:
            self._backward_passes += 1
            backward(*arguments, **keywords)

        torch.autograd.backward = counted
        keep_saved_files()
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if optimizer is not self._optimizers[0]:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if not self._timer.has_steps and not self._steps:
            self._length = loop_length(inspect.currentframe(), self._backward_passes)
        self._steps += 1
        if self._timer.lap() or self._steps >= min(self._length.epoch_steps or 2**62, self._length.steps or 2**62) > 1:
            self.finish()

    def finish(self) -> None:
        if self._timer.has_steps:
            weights = {each for one in self._optimizers for group in one.param_groups for each in group["params"]}
            step_seconds, cpu_seconds = self._timer.seconds()
            timed = Timed(
                shapes=tuple(sorted(tuple(each.shape) for each in weights if each.requires_grad)),
                is_adaptive=is_adaptive(self._optimizers),
                unscaled=unknown_among(self._optimizers),
                steps_locally=True,
                step_seconds=step_seconds,
                cpu_seconds=cpu_seconds,
                steps=self._length.steps,
                epoch_steps=self._length.epoch_steps,
                is_divided=self._length.is_divided,
                is_script=True,
            )
            self._result.write_bytes(msgspec.json.encode(timed))
        os._exit(0)


def main() -> None:
    probe = _Probe(Path(sys.argv[1]))
    probe.watch()
    run_as_main(sys.argv[2:])
    probe.finish()


if __name__ == "__main__":
    main()
