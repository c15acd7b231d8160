"""Plans in a user's words."""

from __future__ import annotations

from gradwire.algorithms.measurements import Route
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan
from gradwire.core.text import format_duration, format_rate

LIMITS = {
    "compute": "the workers' own speed",
    "link": "the link",
    "data": "the batches that the link must carry",
    "rounds": "the time that codecs and the server take for each round",
    "noise": "a batch that is past its useful size",
    "steps": "a run that has too few steps to share out",
}
UNDIVIDED = "loops that each take all of their own steps"


def describe(plan: Plan, reason: str) -> str:
    if plan.payload == "gradient":
        waiting = "at every step" if plan.closing == "batches" else "without waiting for each other"
        return f"workers send {_amount(plan.up, 'gradients')} {waiting} ({reason})"
    waiting = ", and wait for the update" if plan.waits else ""
    return f"workers send {_amount(plan.up, 'changes')} {_every(plan.local_steps)}{waiting} ({reason})"


def reason_for(route: Route, step_seconds: float | None) -> str:
    step = f"a step takes {format_duration(step_seconds)}; " if step_seconds else ""
    rates = f"{format_rate(route.up_rate)} up and {format_rate(route.down_rate)} down"
    return f"{step}each worker's link carries {rates}, round trip {format_duration(route.round_trip)}"


def warning_for(steps: int, up: str, route: Route, step_seconds: float, is_latency: bool) -> str:
    if is_latency:
        cause, remedy = f"A round trip of {format_duration(route.round_trip)}", "a server nearer to the workers"
    else:
        cause, remedy = f"A link of {format_rate(min(route.up_rate, route.down_rate))} for each worker", "a faster link"
        remedy += ", --local-data" if route.data_seconds > step_seconds / 2 else ""
    return (
        f"{cause} lets workers send only {_amount(up, 'changes')} {_every(steps)}, which costs quality: expect "
        "a higher loss than one machine reaches on the same samples. "
        f"Larger batches, {remedy} or a longer run would help."
    )


def left_alone(optimizers: str) -> str:
    return (
        f"gradwire does not know how to scale {optimizers} to several workers, and leaves it alone, so they gain "
        "less. It scales SGD, Adam, AdamW, Lion and Muon."
    )


def too_thin(workers: int, wanted: int, rate: float, speed_up: float) -> str:
    link = f"A link of {format_rate(rate)} for each worker"
    pace = f"{workers} workers would reach one machine's quality at {speed_up:.1f} times its speed"
    action = f"Only {wanted} will train, and the others stand by. " if wanted < workers else ""
    return f"{link} is too thin for so many: {pace}. {action}Larger batches, --local-data or a faster link would help."


def _amount(spec: str, what: str) -> str:
    density = parse_codec(spec).density
    return f"the largest {100 * density:.2g}% of their {what}" if density < 1 else f"all their {what}, as {spec},"


def _every(steps: int) -> str:
    return "at every step" if steps == 1 else f"every {steps} steps"
