"""What the plan means for each worker: its steps, how old its pushes may be, and how long it may take."""

from __future__ import annotations

import math

from gradwire.algorithms.registry import ALGORITHMS
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan
from gradwire.protocol.messages import Flush, Orders
from gradwire.server.control.state.workers import NEARLY_AS_FAST, Workers, WorkerState

_UNNOTICED_SECONDS = 0.25
_PATIENCE_STEPS = 10
_SILENT_SECONDS_IN_FLUSH = 10.0  # a spot instance gives only half a minute
_NO_LIMIT = 2**31


def period(plan: Plan, workers: Workers) -> float:
    """The usual seconds between two rounds of local steps."""
    return plan.local_steps * workers.pace


def steps_for(worker: WorkerState, plan: Plan, workers: Workers) -> int:
    """A slow worker takes fewer steps, so that it is done when the others are."""
    speed = workers.pace / workers.pace_of(worker)
    return plan.local_steps if speed >= NEARLY_AS_FAST else max(1, round(plan.local_steps * speed))


def transfer_seconds(worker: WorkerState, update_bytes: int) -> float:
    return worker.timing.link.round_trip + worker.timing.link.seconds_for(update_bytes, update_bytes)


def keeps_step(worker: WorkerState, plan: Plan, workers: Workers, update_bytes: int) -> bool:
    """Whether a round should wait for this worker. The pushes of the others join whichever round is open."""
    quickest = transfer_seconds(workers.fastest, update_bytes) if workers.fastest else math.inf
    allowed = 1.5 * period(plan, workers)
    return workers.pace_of(worker) <= allowed and transfer_seconds(worker, update_bytes) <= 2 * quickest + allowed


def can_wait_for_updates(worker: WorkerState, steps: int, update_bytes: int) -> bool:
    """A loop that a slower one holds back has the time, and then takes no step on old weights."""
    pace = worker.timing.pace
    return bool(pace and steps * (worker.level.pace - pace / NEARLY_AS_FAST) > transfer_seconds(worker, update_bytes))


def allowed_staleness(worker: WorkerState, plan: Plan, workers: Workers, as_set: int | None) -> float:
    if plan.closing == "batches":
        return math.inf  # a round takes only pushes of its own version
    if as_set is not None or plan.closing == "push":
        return plan.staleness
    if not worker.loop.is_on_shared_data:
        return math.inf  # nobody can take its steps again
    own_delay = 3 * workers.pace_of(worker) + 2 * worker.timing.link.round_trip  # which may span many rounds
    return plan.staleness + math.floor(own_delay / period(plan, workers))


def patience(worker: WorkerState, timeout: float) -> float:
    """Seconds without progress before leases lapse. It doubles with each lapse, so a long step gets through."""
    return max(timeout, _PATIENCE_STEPS * (worker.timing.pace or 0)) * 2.0 ** min(worker.status.lapses, 10)


def patience_in_flush(worker: WorkerState, workers: Workers) -> float:
    return _SILENT_SECONDS_IN_FLUSH + 2 * workers.pace_of(worker)


def owes_work(worker: WorkerState, plan: Plan, round_end: int | None) -> bool:
    """Whether the server is waiting for this worker, and not the other way round."""
    status, is_lockstep = worker.status, plan.closing == "batches"
    if worker.cursor.awaited or (worker.pushes.unsettled and not is_lockstep):
        return False
    holds_due_batch = min(worker.leases.numbers, default=math.inf) < ((round_end or 0) if is_lockstep else math.inf)
    return holds_due_batch or (status.is_present and not status.is_ready and not status.is_restart_due)


def leaves_remainder(worker: WorkerState, plan: Plan) -> bool:
    """Whether its pushes leave out more than rounding does."""
    return not parse_codec(worker.codec or plan.up).is_fine


def owes_flush(worker: WorkerState, plan: Plan) -> bool:
    has_unpushed = bool(worker.leases.numbers) and plan.closing != "batches"
    return worker.status.is_ready and (plan.payload == "change" or worker.pushes.has_remainder or has_unpushed)


def flush_seconds(plan: Plan, workers: Workers, weights: int) -> float:
    """About how long a flush would take. The remainder travels at a byte a weight."""
    owing = [(w, w.timing.link) for w in workers.present if plan.payload == "change" or leaves_remainder(w, plan)]
    return max((workers.pace_of(w) + link.round_trip + link.seconds_for(weights, 0) for w, link in owing), default=0.0)


def orders_for(worker: WorkerState, plan: Plan, workers: Workers, round_end: int | None) -> Orders:
    if plan.closing == "batches":
        return Orders(plan, _NO_LIMIT, _NO_LIMIT, round_end or 0)  # between two rounds, no batch is to be computed
    steps = steps_for(worker, plan, workers)
    return Orders(plan, steps, ALGORITHMS[plan.mode].steps_ahead(plan, steps, len(workers.present)))


def final_flush(worker: WorkerState) -> Flush:
    rate = worker.timing.link.up.value
    return Flush(True) if rate is None else Flush(True, min(Flush().free_bytes, int(rate * _UNNOTICED_SECONDS)))
