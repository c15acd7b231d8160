"""From timed steps to how long each number of workers would take."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Sequence

import msgspec
import torch

from gradwire.algorithms.measurements import Measurements, ModelFacts, Route
from gradwire.algorithms.planning import costs, memory, wording
from gradwire.algorithms.planning.forecast import best_count, forecast, limit_of
from gradwire.algorithms.planning.planner import is_left_to_gradwire, is_scaled
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.job.source import BUILT_IN, find_job, open_job
from gradwire.core.project.script_kind import is_script
from gradwire.core.records import Estimate
from gradwire.core.settings.declared import Settings
from gradwire.core.settings.values import link_figures
from gradwire.core.tensors.checksum import Checksum
from gradwire.core.tensors.devices import usable_cores
from gradwire.launch.estimate.job_timing import time_job
from gradwire.launch.estimate.script_timing import time_script
from gradwire.launch.estimate.timing import Timed
from gradwire.launch.processes.threads import cpu_threads
from gradwire.server.run.choices import check_settings
from gradwire.simulation.run import FAST_LINK

_MOST_TIMED_WEIGHTS = 1 << 22
_TIMED_CODEC, _TIMED_TURNS = "topk:0.05", 5
_COLD = 1.5  # after a step, a codec finds nothing of its own in the CPU's caches
_MIRROR_PASSES = 2  # of a script's step, to compare and to copy the weights
_PARALLEL = 1.2  # cores that a step keeps busy
_WORTH_IT = 0.2  # of a whole machine, that each further worker must add


def estimate(command: Sequence[str], settings: Settings, counts: Sequence[int], is_here: bool) -> list[Estimate]:
    """`command` is a job, or a script and its arguments. Unless `is_here`, each worker has a machine like this."""
    check_settings(settings)
    timed, cores = _time(command, settings), usable_cores()
    if is_here and max(counts) > 1 and not settings.threads and timed.cpu_seconds > _PARALLEL * timed.step_seconds:
        # Workers get fewer threads each, and those use the cores better.
        narrow = _time(command, dataclasses.replace(settings, threads=max(1, cores // max(counts))))
        timed = msgspec.structs.replace(timed, cpu_seconds=narrow.cpu_seconds)
    if timed.steps is None and not settings.max_time:
        raise UsageError(f"cannot tell how long {command[0]} trains: give --steps, the batches of the whole run")
    with cpu_threads(1):
        slowness = _codec_slowness(timed)
    return predict(timed, settings, counts, slowness, cores if is_here else None)


def predict(
    timed: Timed, settings: Settings, counts: Sequence[int], slowness: float, shared_cores: int | None = None
) -> list[Estimate]:
    estimates, before = [], (1, 1.0)
    for count in sorted(counts):
        measured = _measurements(timed, settings, count, slowness, shared_cores)
        limit = limit_of(settings, measured)
        if limit in ("link", "data") and is_left_to_gradwire(settings) and not timed.is_script:
            measured = _measurements(timed, settings, best_count(settings, measured, count), slowness, shared_cores)
        expected = forecast(settings, measured)
        speed_up = expected.speed_up * timed.step_seconds / expected.alone_seconds
        is_worth_it = count == 1 or speed_up >= before[1] + _WORTH_IT * (count - before[0])
        is_crowded = limit == "compute" and expected.alone_seconds > 1.25 * timed.step_seconds and shared_cores
        size, steps_on_server = measured.model.size, expected.plan.payload == "gradient"
        estimates.append(
            Estimate(
                workers=count,
                seconds=min(settings.max_time or math.inf, expected.seconds),
                speed_up=speed_up,
                limit="this machine's cores" if is_crowded else wording.LIMITS[limit],
                is_worth_it=is_worth_it,
                workers_used=measured.workers,
                plan=str(expected.plan),
                step_seconds=timed.step_seconds,
                batches=round(measured.run_steps * measured.workers),
                server_bytes=memory.server_bytes(size, timed.validates, steps_on_server, timed.is_adaptive),
                worker_bytes=memory.worker_bytes(size, timed.is_script),
            )
        )
        before = (count, speed_up) if is_worth_it and count > 1 else before
    return estimates


def _time(command: Sequence[str], settings: Settings) -> Timed:
    path = find_job(command[0])
    if command[0] not in BUILT_IN and is_script(path):
        if settings.args:
            raise UsageError("--arg needs a job; a script's own arguments come last, after --")
        return _with_given_length(time_script([str(path), *command[1:]], settings), settings)
    if command[1:]:
        raise UsageError(f"{command[0]} is a job, which takes --arg KEY=VALUE and nothing after --")
    return time_job(open_job(command[0]), settings)


def _with_given_length(timed: Timed, settings: Settings) -> Timed:
    by_epochs = settings.epochs * timed.epoch_steps if settings.epochs and timed.epoch_steps else math.inf
    if (steps := min(settings.steps or math.inf, by_epochs)) == math.inf:
        return timed
    return msgspec.structs.replace(timed, steps=steps, is_divided=timed.is_divided or steps == settings.steps)


def _measurements(timed: Timed, settings: Settings, count: int, slowness: float, cores: int | None) -> Measurements:
    model = ModelFacts(timed.shapes, timed.is_adaptive, steps_locally=timed.steps_locally, unscaled=timed.unscaled)
    down_rate, up_rate, round_trip = link_figures(settings.link or FAST_LINK)
    share = costs.PAYLOAD_SHARE / count
    route = Route(share * up_rate, share * down_rate, round_trip, timed.batch_bytes)
    crowded = count * timed.cpu_seconds / cores if cores else 0.0
    mirror = timed.is_script * _MIRROR_PASSES * costs.PASS_SECONDS * model.size
    computing = max(timed.step_seconds, crowded) + mirror
    step = max(computing, route.data_seconds)
    by_length = (timed.steps or math.inf) / (count if timed.is_divided else 1)
    return Measurements(
        model=model,
        workers=count,
        effective_workers=count,
        step_seconds=step,
        computing_seconds=computing,
        is_scaled=is_scaled(settings) and not timed.unscaled,
        worker_slowness=slowness,
        server_slowness=slowness,
        server_share=1 / cores if cores and crowded >= timed.step_seconds else 0.0,
        run_steps=min(by_length, (settings.max_time or math.inf) / step),
        slowest=route,
        typical=route,
    )


def _codec_slowness(timed: Timed) -> float:
    """Of one core here, against the planner's own figures."""
    size = min(_MOST_TIMED_WEIGHTS, ModelFacts(timed.shapes, False).size)
    model, codec, seconds = ModelFacts(((size,),), False), parse_codec(_TIMED_CODEC), []
    weights, view = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    for _ in range(_TIMED_TURNS):
        began = time.perf_counter()
        payload, _ = codec.encode_with_delta(weights - view, model.shapes)
        decode(payload, model.shapes).add_to(view)
        Checksum(size, view.device).refresh(view)
        seconds.append(time.perf_counter() - began)
    return _COLD * statistics.median(seconds) / (2 * costs.coding_seconds(model, _TIMED_CODEC))
