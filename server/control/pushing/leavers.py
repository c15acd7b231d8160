"""What the remainder of a worker counts for, if it flushes while others go on."""

from __future__ import annotations

import math
import statistics
from collections import deque

from gradwire.protocol.limits import MAX_WORKERS
from gradwire.server.control.pushing.rounds import Round, Rounds
from gradwire.server.control.state.workers import Workers
from gradwire.server.model.requests import Leaving


class Leavers:
    def __init__(self, workers: Workers, rounds: Rounds) -> None:
        self._workers, self._rounds = workers, rounds
        self._earlier: deque[tuple[int, int, float]] = deque(maxlen=MAX_WORKERS)  # (base version, fragment, kept)

    def weigh(self, closing: Round, is_training: bool) -> Leaving:
        """What a script has learnt from private data is in no other remainder, and counts whole."""
        fragment, pushes = closing.fragment, [held.push for held in closing.pushes]
        if not closing.is_final or fragment is None or not pushes or any(push.own_total for push in pushes):
            return Leaving()
        others = set(self._workers.present) - {held.worker for held in closing.pushes}
        holding = sum(each.pushes.has_remainder and each.pushes.final <= fragment for each in others) * is_training
        kept = holding / (holding + len(pushes))
        # A remainder that was on its way when another came in has not been shrunk.
        unshrunk = statistics.fmean(
            math.prod(part for base, place, part in self._earlier if place == fragment and base >= push.base)
            for push in pushes
        )
        if holding:
            self._earlier.append((self._rounds.applied + len(self._rounds.closing), fragment, kept))
        return Leaving((1 - kept) * unshrunk, kept or 1.0)
