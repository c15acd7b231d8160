"""A gradwire command whose guard is on, off or switched by turns: guard_server.py GUARD RESULT.json ARGUMENTS...

Off, each push is treated as one of a run with a single worker. The result has the guard's CPU time and its audits,
and the time and the batches of each turn.
"""

import collections
import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradwire.cli.main import main
from gradwire.server.guard.guard import Guard
from gradwire.server.job.recomputing import Recomputer
from gradwire.server.model.requests import AddPush, PushAdded
from gradwire.server.run.arithmetic import Arithmetic

PUSHES_A_TURN = 12


def is_on(turn: int) -> bool:
    return turn % 4 in (1, 2)  # off, on, on, off: a drift of the machine cancels out


def time_calls(owner: type, method: str, seconds: list[float]) -> None:
    original: Callable[..., Any] = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.thread_time()
        try:
            return original(*arguments, **options)
        finally:
            seconds.append(time.thread_time() - began)

    setattr(owner, method, timed)


def serve(guard: str, result: str, *arguments: str) -> int:
    pushes, add = itertools.count(), Arithmetic._add
    starts, batches, guarding, audits = dict[int, float](), collections.Counter[int](), list[float](), list[float]()

    def add_by_turns(arithmetic: Arithmetic, request: AddPush) -> PushAdded:
        turn = next(pushes) // PUSHES_A_TURN
        starts.setdefault(turn, time.perf_counter())
        batches[turn] += len(request.batches) + request.push.own_batches
        is_guarded = is_on(turn) if guard == "switched" else guard == "on"
        return add(arithmetic, request if is_guarded else dataclasses.replace(request, workers=1))

    Arithmetic._add = add_by_turns
    time_calls(Guard, "admit", guarding)
    time_calls(Guard, "release", guarding)
    time_calls(Recomputer, "__call__", audits)
    exit_code = main(arguments)
    turns = [(starts[turn + 1] - starts[turn], batches[turn]) for turn in range(len(starts) - 1)]
    Path(result).write_text(json.dumps({"guard_seconds": sum(guarding), "audits": len(audits), "turns": turns}))
    return exit_code


if __name__ == "__main__":
    sys.exit(serve(*sys.argv[1:]))
