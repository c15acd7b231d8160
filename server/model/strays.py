"""Finds a script whose pushes never point where the others' do, although all draw on one dataset."""

from __future__ import annotations

import statistics
from collections import Counter

from gradwire.server.model.checking import Contribution
from gradwire.server.model.directions import Directions
from gradwire.server.model.requests import AddPush

_CLEAR_AGREEMENT = 0.3  # a cosine; no audit checks this verdict, so it takes more than a suspicion does
_COMPARISONS = 5
_BLIND_COMPARISONS = 12  # with no losses to go by
_LIKE_PACE = 2.0  # a far slower, faster or later loop is at another point of its training


class Strays:
    def __init__(self) -> None:
        self._directions, self._steps, self._apart = Directions(), Counter[str](), Counter[str]()
        self._doubt: str | None = None

    def check(self, request: AddPush, push: Contribution) -> str | None:
        """The evidence, if the sender is to be set aside. Private data may rightly pull any way."""
        sender = push.sender
        if request.push.own_batches or not (request.batches or sender in self._steps):
            return None
        self._steps[sender] += len(request.batches)
        if not (apart := self._directions.note(push)) or apart.theirs < _CLEAR_AGREEMENT:
            return None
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
        self._directions.forget(sender)
        del self._steps[sender], self._apart[sender]
