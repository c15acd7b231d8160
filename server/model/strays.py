"""Finds a script whose pushes never point where the others' do: on one dataset, or against its own loss."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from gradwire.server.model.checking import Contribution
from gradwire.server.model.directions import Directions
from gradwire.server.model.requests import AddPush
from gradwire.server.model.reversals import Reversals

_CLEAR_AGREEMENT = 0.3  # a cosine; no audit checks this verdict, so it takes more than a suspicion does
_COMPARISONS = 5
_BLIND_COMPARISONS = 12  # with no losses to go by, as where gradients are computed by hand
_LIKE_PACE = 2.0  # a far slower, faster or later loop is at another point of its training


class Strays:
    def __init__(self, true_weights: Callable[[], Tensor]) -> None:
        self._directions, self._steps, self._apart = Directions(), Counter[str](), Counter[str]()
        self._private, self._reversals = Directions(), Reversals(true_weights)
        self._doubt: str | None = None

    def check(self, request: AddPush, push: Contribution) -> str | None:
        """The evidence, if the sender is to be set aside."""
        sender = push.sender
        is_shared = not request.push.own_batches and bool(request.batches or sender in self._steps)
        if is_shared:
            self._steps[sender] += len(request.batches)
        apart = (self._directions if is_shared else self._private).note(push)
        apart = apart if apart and apart.theirs >= _CLEAR_AGREEMENT else None
        if (reversal := self._reversals.check(request, push, apart)) or not (apart and is_shared):
            return reversal
        usual = statistics.median_high(steps for name, steps in self._steps.items() if name != sender)
        is_alike = usual / _LIKE_PACE <= self._steps[sender] <= usual * _LIKE_PACE
        self._apart[sender] += is_alike
        sign = (
            f"its pushes do not go the others' way on the same dataset: their cosine is {apart.own:.2f}, "
            f"against {apart.theirs:.2f} between two others"
        )
        if request.do_others_learn is None and is_alike and self._apart[sender] == _BLIND_COMPARISONS:
            self._doubt = sign
        # Near an optimum, two loops agree and a third does not by mere chance.
        return sign if request.do_others_learn and self._apart[sender] >= _COMPARISONS else None

    def take_doubt(self) -> str | None:
        doubt, self._doubt = self._doubt, None
        return doubt

    def forget(self, sender: str) -> None:
        for each in (self._directions, self._private, self._reversals):
            each.forget(sender)
        del self._steps[sender], self._apart[sender]
