"""A mode is only a Plan. Server and workers act on its fields and never on the mode's name."""

from typing import Annotated, Literal

import msgspec

Multiple = Annotated[float, msgspec.Meta(gt=0, le=1e18)]


class Scale(msgspec.Struct, frozen=True, array_like=True):
    """How an optimizer's step differs from the one that it takes on one machine."""

    gain: Multiple = 1.0  # it follows the gradient as far as so many of those steps
    span: Multiple = 1.0  # its momentum fades as over so many
    averaged: Multiple = 1.0  # the square of its gradient is so many times smaller


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    mode: str  # for people to read
    payload: Literal["gradient", "change"]
    closing: Literal["batches", "push", "deadline"]  # what ends a round: in sync, async and local mode
    up: str
    down: str
    local_steps: int = 1
    round_batches: int = 1
    staleness: int = 0
    waits: bool = False  # with local steps: a worker takes none between a push and its update
    overlaps: bool = False  # its next push may go up while that update comes down
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    drift_decay: float = 0.0  # for each step: how far the weights that it trains are drawn back to the view
    merge_power: float = 0.0  # from 0, the plain mean, to 1, each weight's mean over those who sent it

    def __str__(self) -> str:
        detail = {
            "batches": f"{self.round_batches} batches a round",
            "push": f"staleness {self.staleness}",
            "deadline": f"H={self.local_steps}{' and a wait' * self.waits}{' and an overlap' * self.overlaps}",
        }[self.closing]
        return f"{self.mode}, {detail}, up {self.up}, down {self.down}"
