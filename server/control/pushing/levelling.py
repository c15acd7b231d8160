"""Keeping loops on private data level. A few steps of one alone make the model forget the others' data.

A loop's place is its steps over its length. All push at the same place, and the round waits for each of them.
"""

from __future__ import annotations

from gradwire.core.plan import Plan
from gradwire.protocol.messages import Push
from gradwire.server.control.pushing.rounds import Rounds
from gradwire.server.control.state import pacing
from gradwire.server.control.state.workers import Workers, WorkerState

_CATCHING_UP = 0.5  # the others' pace against that of a loop that came late, until it is level with them


def keep_level(workers: Workers, rounds: Rounds, plan: Plan, timeout: float, is_training: bool, now: float) -> None:
    """Once all have pushed, they are told where to push next."""
    level = [worker for worker in workers.all if _counts(worker, timeout, is_training, now)]
    rounds.wait_only_for(level)
    if len(level) == 1 and not rounds.waits_for(level[0]):  # an open round may hold the last push of one that has ended
        level = []
    for worker in workers.all:
        if worker not in level:
            worker.level.push_at, worker.level.pace = None, 0.0
    if not level:
        return
    are_lengths_known = all(worker.site.length for worker in level if worker.site.steps)
    longest = max(worker.site.length for worker in level) if are_lengths_known else 0
    lengths = {worker: (worker.site.length or longest if longest else 1) for worker in level}
    stride = max(plan.local_steps / max(lengths.values()), 1 / min(lengths.values()))
    earlier = [worker for worker in level if worker.level.push_at is not None]
    is_next = not any(worker.level.is_owing for worker in earlier)
    newcomers = [worker for worker in level if worker not in earlier]
    for worker in newcomers:
        worker.level.pushed, worker.level.gap = worker.site.steps, 0.0
    place = max((w.level.pushed + _head_start(w)) / lengths[w] for w in earlier or newcomers)
    for worker in newcomers:
        worker.level.gap, worker.level.since = (
            place * lengths[worker] - worker.site.steps - worker.data.skipped,
            worker.site.steps,
        )
    slowest = max((worker.timing.pace or 0.0) * lengths[worker] for worker in level)
    for worker in level if is_next else newcomers:
        own = worker.level
        own.push_at = max(own.pushed + 1, round((place + stride) * lengths[worker] - _head_start(worker)))
        own.pace = slowest / lengths[worker]


def note_push(worker: WorkerState, push: Push, fragments: int) -> None:
    """Of the last fragment, whatever becomes of it."""
    if push.fragment == fragments - 1 and not push.is_final:
        worker.level.pushed = max(worker.level.pushed, push.own_total)


def _head_start(worker: WorkerState) -> float:
    """In steps. With it a late loop counts as level, so the others go on and it never trains alone."""
    own = worker.level
    gap = max(0.0, own.gap - (1 - _CATCHING_UP) * (own.pushed - own.since)) if own.gap > 0 else own.gap
    return gap + worker.data.skipped


def _counts(worker: WorkerState, timeout: float, is_training: bool, now: float) -> bool:
    """One that validates or hangs is waited for only so long."""
    own, site, loop = worker.level, worker.site, worker.loop
    is_waiting = not is_training or not worker.status.is_present or (own.push_at is not None and not own.is_owing)
    if is_waiting or site.steps != own.steps:
        own.steps, own.active_at = site.steps, now
    is_private = not loop.is_finished and not loop.is_on_shared_data and (site.steps > 0 or not site.came_late)
    return is_private and worker.status.is_present and now - own.active_at <= pacing.patience(worker, timeout)
