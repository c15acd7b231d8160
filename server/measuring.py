"""What the planner needs to know of the workers and their links."""

from __future__ import annotations

import statistics

from gradwire.server.crew import Crew
from gradwire.server.master import Master
from gradwire.server.planner import Measurements

_OUTLIER = 4.0


def measure(crew: Crew, master: Master, batch_bytes: float) -> Measurements:
    links = [member.link for member in crew.members.values()]
    slowest = max(map(crew.pace_of, crew.present), default=0.0)
    return Measurements(
        weights=master.layout.size,
        is_adaptive=master.stepper.is_adaptive,
        workers=max(1, len(crew.present)),
        effective_workers=crew.effective_size,
        step_seconds=crew.pace if crew.fastest else None,
        pushes_per_slowest_step=max(1.0, slowest * crew.batches_per_second),
        up_rate=_rate_to_plan_for([link.up_rate for link in links if link.up_rate]),
        down_rate=_rate_to_plan_for([link.down_rate for link in links if link.down_rate]),
        round_trip=statistics.median_high([link.round_trip for link in links] or [0.0]),
        batch_bytes=batch_bytes,
        codec_seconds=crew.fastest.codec_seconds if crew.fastest else 0.0,
    )


def _rate_to_plan_for(rates: list[float]) -> float | None:
    """The slowest link, unless it is so far behind that serving it would cost all the others their quality."""
    return max(min(rates), statistics.median_high(rates) / _OUTLIER) if rates else None
