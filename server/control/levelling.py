"""Keeping loops on private data level. A few steps of one alone make the model forget the others' data.

A loop's place is its steps over its length. All push at the same place, and the round waits for each of them.
"""

from __future__ import annotations

from gradwire.core.plan import Plan
from gradwire.protocol.messages import Push
from gradwire.server.control import pacing
from gradwire.server.control.rounds import Rounds
from gradwire.server.control.workers import Level, Script, Workers, WorkerState

_CATCHING_UP = 0.5  # the others' pace against that of a loop that came late, until it is level with them


def keep_level(workers: Workers, rounds: Rounds, plan: Plan, timeout: float, is_training: bool, now: float) -> None:
    """Once all have pushed, they are told where to push next."""
    loops = [(worker, worker.script) for worker in workers.all if worker.script]
    level = {script: worker for worker, script in loops if _counts(worker, script, timeout, is_training, now)}
    rounds.wait_only_for(level.values())
    for _, script in loops:
        if script not in level or len(level) == 1:
            script.level.push_at, script.level.pace = None, 0.0
    if len(level) < 2:
        return
    are_lengths_known = all(script.site.length for script in level if script.site.steps)
    longest = max(script.site.length for script in level) if are_lengths_known else 0
    lengths = {script: (script.site.length or longest if longest else 1) for script in level}
    stride = max(plan.local_steps / max(lengths.values()), 1 / min(lengths.values()))
    earlier = [script for script in level if script.level.push_at is not None]
    is_next = not any(script.level.is_owing for script in earlier)
    newcomers = [script for script in level if script not in earlier]
    for script in newcomers:
        script.level.pushed, script.level.gap = script.site.steps, 0.0
    place = max((s.level.pushed + _head_start(s.level)) / lengths[s] for s in earlier or newcomers)
    for script in newcomers:
        script.level.gap, script.level.since = place * lengths[script] - script.site.steps, script.site.steps
    slowest = max((worker.timing.pace or 0.0) * lengths[script] for script, worker in level.items())
    for script in level if is_next else newcomers:
        own = script.level
        own.push_at = max(own.pushed + 1, round((place + stride) * lengths[script] - _head_start(own)))
        own.pace = slowest / lengths[script]


def note_push(script: Script, push: Push, fragments: int) -> None:
    """Of the last fragment, whatever becomes of it."""
    if push.fragment == fragments - 1 and not push.is_final:
        script.level.pushed = max(script.level.pushed, push.own_total)


def _head_start(own: Level) -> float:
    """In steps. With it a late loop counts as level, so the others go on and it never trains alone."""
    return max(0.0, own.gap - (1 - _CATCHING_UP) * (own.pushed - own.since)) if own.gap > 0 else own.gap


def _counts(worker: WorkerState, script: Script, timeout: float, is_training: bool, now: float) -> bool:
    """One that validates or hangs is waited for only so long."""
    own, site = script.level, script.site
    is_waiting = not is_training or not worker.term.is_present or (own.push_at is not None and not own.is_owing)
    if is_waiting or site.steps != own.steps:
        own.steps, own.active_at = site.steps, now
    is_private = not script.is_finished and not script.is_on_shared_data and (site.steps > 0 or not site.came_late)
    return is_private and worker.term.is_present and now - own.active_at <= pacing.patience(worker, timeout)
