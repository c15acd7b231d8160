"""What the planner needs to know of the workers and their links."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from gradwire.compression.codec import Shapes
from gradwire.server.crew import Crew
from gradwire.server.ledger import Ledger
from gradwire.server.master import Master
from gradwire.server.member import Member
from gradwire.server.progress import Progress

_SHARE_BESIDE_DATA = 0.2


@dataclass(frozen=True)
class Path:
    """A link as updates find it, in bytes a second."""

    up_rate: float
    down_rate: float
    round_trip: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Measurements:
    shapes: Shapes
    is_adaptive: bool
    workers: int = 1
    effective_workers: float = 1.0
    step_seconds: float | None = None  # of the fastest worker
    pushes_per_slowest_step: float = 1.0
    codec_seconds: float = 0.0  # that a round costs a worker
    run_steps: float = math.inf  # for each worker, over the whole run
    slowest: Path | None = None
    typical: Path | None = None


def measure(crew: Crew, master: Master, ledger: Ledger, progress: Progress) -> Measurements:
    paths = [path for member in crew.members.values() if not member.stalled and (path := _path(member, crew))]
    paths.sort(key=lambda path: -1 / path.up_rate - 1 / path.down_rate)
    slowest_pace = max(map(crew.pace_of, crew.present), default=0.0)
    codec_seconds = crew.fastest.codec_history if crew.fastest else None
    workers, share_done = max(1, len(crew.present)), progress.at(ledger.epochs_done)
    return Measurements(
        shapes=master.layout.shapes,
        is_adaptive=master.stepper.is_adaptive,
        workers=workers,
        effective_workers=crew.effective_size,
        step_seconds=crew.pace if crew.fastest else None,
        pushes_per_slowest_step=max(1.0, slowest_pace * crew.batches_per_second),
        codec_seconds=statistics.median_low(codec_seconds) if codec_seconds else 0.0,
        run_steps=ledger.done / share_done / workers if ledger.done and share_done else math.inf,
        slowest=paths[0] if paths else None,
        typical=paths[len(paths) // 2] if paths else None,
    )


def _path(member: Member, crew: Crew) -> Path | None:
    link = member.link
    if link.down_rate is None:
        return None
    shared = link.down_rate / len(crew.members)  # until updates show better, assume that all share the server's link
    # Where batches fill the link, updates queue whatever their size, and thinner ones would buy almost no time.
    beside_data = _SHARE_BESIDE_DATA * member.batch_bytes / crew.pace_of(member)
    return Path(link.up_rate or shared, max(link.delivery_rate or shared, beside_data), link.round_trip)
