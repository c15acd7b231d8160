"""Using fewer workers, where the link that they share is so thin that all of them would be slower than one machine."""

from __future__ import annotations

import math

from gradwire.algorithms.planning import wording
from gradwire.algorithms.planning.forecast import CLEARLY, best_count, forecast
from gradwire.algorithms.planning.planner import is_all_set, is_left_to_gradwire
from gradwire.core.events import Notice
from gradwire.core.records import Finding
from gradwire.core.settings.declared import Settings
from gradwire.server.control.actions import Outbox
from gradwire.server.control.membership import Membership
from gradwire.server.control.steering import Steering
from gradwire.server.control.workers import Workers

_REVIEW_SECONDS = 1.0
_REVIEWS = 3  # in a row that must agree, since a flush and a catch-up are costly on such a link


class Spares:
    def __init__(
        self, settings: Settings, workers: Workers, steering: Steering, membership: Membership, outbox: Outbox
    ) -> None:
        self._settings, self._workers, self._steering = settings, workers, steering
        self._membership, self._outbox = membership, outbox
        self._reviewed_at, self._agreeing, self._is_too_many = -math.inf, 0, False
        self._has_said_slower = False

    def review(self, now: float) -> None:
        workers = self._workers
        spare = [worker for worker in workers.all if worker.term.is_spare]
        working = sorted((worker for worker in workers.present if not worker.term.is_spare), key=workers.pace_of)
        if spare and not working:  # those that trained have left
            self._membership.recall(spare[0], now)
        if now - self._reviewed_at < _REVIEW_SECONDS or len(working) != self._steering.measured.workers:
            return
        self._reviewed_at, (wanted, speed_up) = now, self._wanted(len(working), len(working) + len(spare))
        is_notable, is_too_many = wanted != len(working) or speed_up < 1 / CLEARLY, wanted < len(working)
        self._agreeing = is_notable * (1 + self._agreeing * (is_too_many == self._is_too_many))
        self._is_too_many = is_too_many
        if self._agreeing < _REVIEWS:
            return
        self._agreeing = 0
        for worker in spare[: max(0, wanted - len(working))]:
            self._membership.recall(worker, now)
        for worker in working[wanted:]:
            self._membership.make_spare(worker, now)
        if is_too_many or (wanted == len(working) > 1 and not self._has_said_slower):
            self._has_said_slower, route = True, self._steering.measured.typical
            assert route
            self._outbox.add(Notice(Finding("too thin", wording.too_thin(len(working), wanted, route, speed_up))))

    def _wanted(self, working: int, most: int) -> tuple[int, float]:
        """And the present speed-up, as far as the link is to blame for it."""
        settings, measured = self._settings, self._steering.measured
        if most < 2 or not measured.step_seconds or not measured.typical or is_all_set(settings):  # it has no probes
            return working, 1.0
        present = forecast(settings, measured).speed_up
        if working == most and (present >= 1 or not self._steering.is_link_the_limit()):
            return working, 1.0
        if not is_left_to_gradwire(settings) or any(worker.script for worker in self._workers.all):
            return working, present  # a script's steps are its own
        return best_count(settings, measured, most), present
