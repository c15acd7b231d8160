"""Finds what limits the pace, and writes `run.bottleneck`."""

import statistics
from collections.abc import Iterator

from gradwire.core import events
from gradwire.core.records import Finding, WorkerSnapshot
from gradwire.core.text import format_duration
from gradwire.server.stats.health import Evidence

_NOTABLE_SHARE = 0.25
_STRAGGLER = 2.0
_LASTING = 3  # assessments in a row before a bottleneck is a finding


def check(event: events.Event, seen: Evidence) -> Iterator[Finding]:
    run, health = seen.run, seen.health
    if not isinstance(event, events.Assessed):
        return
    if limit := bottleneck([worker for worker in run.workers.values() if worker.state == "training"]):
        is_same, run.bottleneck = run.bottleneck and run.bottleneck.kind == limit.kind, limit
        health.same_bottleneck = health.same_bottleneck + 1 if is_same else 1
        if health.same_bottleneck == _LASTING and limit.kind not in ("compute", "rounds"):
            yield limit


def bottleneck(workers: list[WorkerSnapshot]) -> Finding | None:
    timed = [worker for worker in workers if worker.rates.pace]
    if not timed:
        return None
    slowest = max(timed, key=_pace)
    others = [worker for worker in timed if worker is not slowest]
    if others:
        usual = statistics.median(map(_pace, others))
        held_up = statistics.fmean(worker.rates.waiting for worker in others)
        if _pace(slowest) > _STRAGGLER * usual and held_up > _NOTABLE_SHARE and slowest.rates.compute > 0.5:
            text = (
                f"{slowest.name} holds the others up: {format_duration(_pace(slowest))} a batch, against "
                f"{format_duration(usual)}. Use --mode local or async, or raise --round-batches."
            )
            return Finding("straggler", text, slowest.name)
    compute, codecs, waiting, for_data, for_rounds = (
        statistics.fmean(getattr(worker.rates, name) for worker in timed)
        for name in ("compute", "codecs", "waiting", "data_waiting", "round_waiting")
    )
    if waiting > _NOTABLE_SHARE and for_data > waiting / 2:
        advice = "Raise --loaders, or spare the link with static=True or --local-data."
        return Finding("data", f"Data is the bottleneck: workers wait {for_data:.0%} of the time for batches. {advice}")
    if waiting > _NOTABLE_SHARE and for_rounds > (waiting - for_data) / 2:
        cause = f"workers wait {waiting:.0%} of the time for each other and for the server's arithmetic"
        advice = "Larger batches, or cores of their own for the server and each worker, would help."
        return Finding("rounds", f"Rounds set the pace: {cause}. {advice}")
    if waiting > _NOTABLE_SHARE:
        advice = "Use larger batches or, at a cost in quality, --mode local with sparser codecs or more --local-steps."
        return Finding("link", f"The link is the bottleneck: workers wait {waiting:.0%} of the time. {advice}")
    advice = " Larger batches would help: codecs take the most." if codecs > compute else ""
    return Finding("compute", f"Compute is the limit: workers are busy {max(0, 1 - waiting):.0%} of the time.{advice}")


def _pace(worker: WorkerSnapshot) -> float:
    return worker.rates.pace or 0.0
