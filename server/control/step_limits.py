"""Keeping loops on private data level, so that they end together. One that trains on alone wipes out the others' data.

A loop's place is its steps over its length. None may be more than a few rounds ahead of the last.
"""

from __future__ import annotations

import heapq
import math

from gradwire.core.plan import Plan
from gradwire.server.control import pacing
from gradwire.server.control.workers import Script, Workers, WorkerState

_ROUNDS_AHEAD = 3  # a loop runs up to two before an update stops it, and the server hears of steps a round late
_CATCHING_UP = 0.5  # the others' pace against that of a loop that came late, until it is level with them


def set_step_limits(workers: Workers, plan: Plan, timeout: float, is_training: bool, now: float) -> None:
    loops = [(worker, worker.script) for worker in workers.all if worker.script]
    level = [(worker, script) for worker, script in loops if _counts(worker, script, timeout, is_training, now)]
    are_lengths_known = all(script.site.length for _, script in level if script.site.steps)
    lengths = {script: (script.site.length if are_lengths_known else 0) or 1 for _, script in level}

    def place(script: Script) -> float:
        return (script.site.steps + _head_start(script)) / lengths[script]

    last = min((place(script) for script in lengths if script.level.is_counted), default=0.0)
    for _, script in loops:
        own = script.level
        if script in lengths and not own.is_counted:
            own.gap, own.since = max(0.0, last * lengths[script] - script.site.steps), script.site.steps
        own.is_counted, own.limit, own.pace = script in lengths, None, 0.0
    lowest = heapq.nsmallest(2, lengths, key=place)
    slowest = max(((worker.timing.pace or 0.0) * lengths[script] for worker, script in level), default=0.0)
    for worker, script in level if len(level) > 1 else ():
        other, own = lowest[lowest[0] is script], script.level
        own.pace = slowest / lengths[script]
        lag = 2 * worker.timing.link.round_trip / workers.pace_of(worker)
        level_at = (place(other) + bool(other.site.steps) / lengths[other]) * lengths[script] - _head_start(script)
        own.limit = math.ceil(max(0.0, level_at) + _ROUNDS_AHEAD * pacing.steps_for(worker, plan, workers) + lag) + 1


def _head_start(script: Script) -> float:
    """In steps. With it a late loop counts as level, so the others go on and it never trains alone."""
    return max(0.0, script.level.gap - (1 - _CATCHING_UP) * (script.site.steps - script.level.since))


def _counts(worker: WorkerState, script: Script, timeout: float, is_training: bool, now: float) -> bool:
    """One that validates or hangs is waited for only so long."""
    own, site = script.level, script.site
    is_waiting = not is_training or not worker.term.is_present or site.steps >= (own.limit or math.inf)
    if is_waiting or site.steps != own.steps:
        own.steps, own.active_at = site.steps, now
    is_private = not script.is_finished and not script.is_on_shared_data and (site.steps > 0 or not site.came_late)
    return is_private and worker.term.is_present and now - own.active_at <= pacing.patience(worker, timeout)
