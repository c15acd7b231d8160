"""What the coordinator asks of the global model, and the answers. They come back in the order of the requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.algorithms.scaling.noise import Noise
from gradwire.core.plan import Plan, Scale
from gradwire.core.records import Finding
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol.messages import Edit, Push

MAJORITY = 3  # the fewest workers among whom one can be outvoted


class StepLoss(NamedTuple):
    loss: float
    version: int  # of the view on which the step was taken


@dataclass(frozen=True)
class Publication:
    fragment: int | None
    payload: Chunk
    buffers: list[int]
    buffer_bytes: bytes
    checksum: int
    is_echo: bool = False  # the payload is that of the round's only push
    edit_step: int | None = None  # if the payload is a script's edit
    kept: float = 1.0  # see Leaving


@dataclass(frozen=True)
class PushedBatch:
    """One that a push covers: what the server needs to run it again."""

    epoch: int
    index: int
    samples: int
    indices: NDArray[np.int64] | None
    content: Any  # of a stream
    told: tuple[float, float] | None  # the worker's loss and weight, unless the push overtook them


@dataclass(frozen=True)
class AddPush:
    round: int
    plan: Plan
    push: Push
    body: memoryview
    samples: int  # that its buffers have seen
    is_believed: bool  # however large it is
    sender: str = ""
    workers: int = 1  # in the run
    version: int = 0  # the rounds applied so far
    fragments: int = 1
    batches: Sequence[PushedBatch] = ()
    left: Sequence[str] = ()  # senders, since the last push; other workers may take their names
    losses: Sequence[StepLoss] = ()  # that the sender has told of since its last push
    is_on_shared_data: bool = True
    is_slow: bool = False  # the sender, against the fastest
    has_remainder: bool = False
    is_sampled: bool = False  # for the measurement of the gradient noise


@dataclass(frozen=True)
class PushAdded:
    refusal: str | None = None
    is_absurd: bool = False
    is_harmful: bool = False  # the refusal is the evidence on which its sender is to be set aside
    doubt: Finding | None = None  # a sign against its sender that is too weak for that


@dataclass(frozen=True)
class Leaving:
    """Remainders from the same data hold much the same, so they count as their mean, whenever each comes."""

    share: float = 1.0  # of the round's mean that is added
    kept: float = 1.0  # of their own remainders, by those who go on


@dataclass(frozen=True)
class CloseRound:
    round: int
    plan: Plan
    rate_factor: float
    codec: str | None  # with which to publish at once
    position: int = 0  # the run's batches before it
    scale: Scale | None = None  # of the server's step
    leaving: Leaving = Leaving()


@dataclass(frozen=True)
class RoundClosed:
    publication: Publication | None
    rate: float | None
    seconds: float  # of arithmetic, since the last round
    changed: Sequence[str] = ()  # frozen weights that the server's step has thawed or moved
    attributes: dict[str, Any] | None = None  # all that its hooks have set, if they set any now
    noise: Noise | None = None


@dataclass(frozen=True)
class DiscardRound:
    round: int


@dataclass(frozen=True)
class Publish:
    codec: str


@dataclass(frozen=True)
class ApplyEdit:
    body: memoryview
    edit: Edit


@dataclass(frozen=True)
class EditApplied:
    publication: Publication | None
    refusal: str = ""


@dataclass(frozen=True)
class CopyView:
    pass


@dataclass(frozen=True)
class ViewCopy:
    checksum: int
    digests: bytes
    tensors: list[Chunk]  # in the order of the layout's `pulled`


Request = AddPush | CloseRound | DiscardRound | Publish | ApplyEdit | CopyView
Answer = PushAdded | RoundClosed | Publication | EditApplied | ViewCopy
