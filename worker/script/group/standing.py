"""What the leader tells the other ranks each time that the loop has paused."""

from __future__ import annotations

import msgspec

from gradwire.core.plan import Scale
from gradwire.protocol.messages import Offer


class Assume(msgspec.Struct, tag=True):
    gaps: list[int]


class BeginStep(msgspec.Struct, tag=True):
    number: int
    position: int
    after: int | None


class EndPass(msgspec.Struct, tag=True):
    position: int | None


class Standing(msgspec.Struct, tag=True):
    index: int = 0
    steps: int = 0
    has_ended: bool = False
    offer: Offer | None = None  # only the first time
    written: list[str] = []  # tensors, whose values follow
    scheduled: list[Assume | BeginStep | EndPass] = []  # the calls that the leader's schedule has had
    scale: Scale | None = None  # these two are for the optimizer's next step
    rate_factor: float = 1.0
    epoch: int = 0  # these two are the reader's
    position: int = 0
    has_share: bool = False
    is_last_share: bool = False
    share_position: int = 0
    leaves: bool = False  # its block, since the run has ended
    error: str = ""
