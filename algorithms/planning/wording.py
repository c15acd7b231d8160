"""Plans in a user's words."""

from __future__ import annotations

from gradwire.algorithms.planning.measurements import Route
from gradwire.compression.registry import parse_codec
from gradwire.core.plan import Plan
from gradwire.core.text import format_duration, format_rate


def describe(plan: Plan, reason: str) -> str:
    if plan.payload == "gradient":
        waiting = "at every step" if plan.closing == "batches" else "without waiting for each other"
        return f"workers send {_amount(plan.up, 'gradients')} {waiting} ({reason})"
    return f"workers send {_amount(plan.up, 'changes')} {_every(plan.local_steps)} ({reason})"


def reason_for(route: Route, step_seconds: float | None) -> str:
    step = f"a step takes {format_duration(step_seconds)}; " if step_seconds else ""
    rates = f"{format_rate(route.up_rate)} up and {format_rate(route.down_rate)} down"
    return f"{step}each worker's link carries {rates}, round trip {format_duration(route.round_trip)}"


def warning_for(steps: int, up: str, route: Route, is_latency: bool) -> str:
    if is_latency:
        cause, remedy = f"A round trip of {format_duration(route.round_trip)}", "a server nearer to the workers"
    else:
        cause, remedy = f"A link of {format_rate(min(route.up_rate, route.down_rate))} for each worker", "a faster link"
        remedy += ", --local-data" if route.spare < 0.5 else ""
    return (
        f"{cause} lets workers send only {_amount(up, 'changes')} {_every(steps)}, which costs quality: expect "
        "a higher loss than dense training reaches in as many steps. "
        f"Larger batches, {remedy} or a longer run would help."
    )


def _amount(spec: str, what: str) -> str:
    density = parse_codec(spec).density
    return f"the largest {100 * density:.2g}% of their {what}" if density < 1 else f"all their {what}, as {spec},"


def _every(steps: int) -> str:
    return "at every step" if steps == 1 else f"every {steps} steps"
