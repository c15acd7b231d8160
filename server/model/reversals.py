"""Finds a script that trains in reverse, on any data.

Private data may rightly pull against the others'. But then its own steps lower its loss, and a model that moves
against its pushes raises it. A reversed script has both the other way round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gradwire.compression.delta import DenseDelta, Floats
from gradwire.server.model.checking import Contribution
from gradwire.server.model.directions import Apart, cosine, sketch_of
from gradwire.server.model.requests import AddPush

_OVERRULED = -0.3  # the cosine of its pushes with the model's move
_LEAST_OPPOSED, _OPPOSED_SHARE = 4, 0.75  # of its comparisons


@dataclass
class _Record:
    pushes: int = 0
    opposed: int = 0  # comparisons in which they pointed against the others'
    first: tuple[Floats, Floats] | None = None  # sketches of its pushes and of the weights, at the first of those


class Reversals:
    def __init__(self, true_weights: Callable[[], Tensor]) -> None:
        self._true_weights = true_weights
        self._records: dict[str, _Record] = defaultdict(_Record)

    def check(self, request: AddPush, push: Contribution, apart: Apart | None) -> str | None:
        """The evidence, if the sender is to be set aside."""
        record = self._records[push.sender]
        record.pushes += not push.fragment.index
        if not apart or apart.own > -apart.theirs / 2:
            return None
        cosines = f"their cosine is {apart.own:.2f}, against {apart.theirs:.2f} between two others"
        if request.loss_course == "climbs":
            return f"its steps raise the loss that the others lower, and its pushes point against theirs: {cosines}"
        record.opposed += 1
        record.first = record.first or (apart.sketch, self._sketch_weights(push))
        comparisons = (record.pushes - 1) // 2
        if request.loss_course != "falls" or record.opposed < max(_LEAST_OPPOSED, _OPPOSED_SHARE * comparisons):
            return None
        # A convex loss can only fall along a move that its first gradient favours.
        first_pushes, first_weights = record.first
        move = self._sketch_weights(push) - first_weights
        if max(cosine(move, first_pushes), cosine(move, apart.sketch)) > _OVERRULED:
            return None
        return f"its loss falls as the model moves against its pushes, which point against the others': {cosines}"

    def forget(self, sender: str) -> None:
        self._records.pop(sender, None)

    def _sketch_weights(self, push: Contribution) -> Floats:
        true = self._true_weights()[push.fragment.span]
        return sketch_of(DenseDelta(len(true), lambda: [true], [true]))
