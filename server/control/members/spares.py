"""Using fewer workers, where the link that they share is so thin that all of them would be slower than some.

Before its first push, a worker can stand by at no cost. Later it must flush, which takes such a link for a long time.
"""

from __future__ import annotations

import math
import weakref

from gradwire.algorithms.measurements import Measurements
from gradwire.algorithms.planning import wording
from gradwire.algorithms.planning.forecast import CLEARLY, best_count, forecast, is_link_the_limit, with_workers
from gradwire.algorithms.planning.planner import is_all_set, is_left_to_gradwire
from gradwire.core.events import Notice
from gradwire.core.records import Finding
from gradwire.core.settings.declared import Settings
from gradwire.server.control.members.membership import Membership
from gradwire.server.control.planning.replanning import Replanner
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Workers, WorkerState

_REVIEW_SECONDS = 1.0
_REVIEWS = 3  # in a row that must agree, since a flush and a catch-up are costly on such a link
_SECONDS_TO_SHOW = 5.0  # what the link carries for those that go on
_LEAST_GROWTH_TO_SHOW = 2.0  # less would drown in the noise
_SHOWN_GROWTH = 1.05  # of any one worker; no more, since first probes often have more than their share of a link


class Spares:
    def __init__(
        self, settings: Settings, workers: Workers, replanner: Replanner, membership: Membership, outbox: Outbox
    ) -> None:
        self._settings, self._workers, self._replanner = settings, workers, replanner
        self._membership, self._outbox = membership, outbox
        self._screened: weakref.WeakSet[WorkerState] = weakref.WeakSet()
        self._next_review_at, self._agreeing, self._is_too_many = -math.inf, 0, False
        self._has_said_slower, self._is_link_shared = False, True
        self._before: Measurements | None = None  # some began to stand by
        self._rates_before: dict[int, float] = {}  # by peer

    def review(self, now: float) -> None:
        workers, measured = self._workers, self._replanner.measured
        spare = [worker for worker in workers.all if worker.status.is_spare]
        working = [worker for worker in workers.present if not worker.status.is_spare]
        working.sort(key=lambda worker: worker.timing.pace or math.inf)
        if spare and not working:  # those that trained have left
            self._membership.recall(spare[0], now)
        has_probes = measured.typical and not is_all_set(self._settings)
        if len(working) != measured.workers or len(workers.all) < 2 or not measured.step_seconds or not has_probes:
            return
        fresh = [worker for worker in working if not worker.pushes.last_id and worker not in self._screened]
        self._screened.update(fresh)
        if self._before:
            self._share_out_link(self._before, working, now)
        elif fresh:
            wanted, speed_up = self._wanted(len(working), len(working))
            if excess := fresh[max(0, len(fresh) + wanted - len(working)) :]:
                self._stand_by(excess, working, speed_up, now)
        elif now >= self._next_review_at:
            self._next_review_at = now + _REVIEW_SECONDS
            if self._has_own_links(working):
                self._is_link_shared = False
                for worker in spare:
                    self._membership.recall(worker, now)
            else:
                self._adjust(working, spare, now)
            self._rates_before = {}

    @property
    def _rate(self) -> float:
        route = self._replanner.measured.typical
        assert route
        return min(route.up_rate, route.down_rate)

    def _adjust(self, working: list[WorkerState], spare: list[WorkerState], now: float) -> None:
        wanted, speed_up = self._wanted(len(working), len(working) + len(spare))
        is_too_many = speed_up < 1 / CLEARLY and wanted <= len(working)
        is_notable = is_too_many or wanted > len(working)
        self._agreeing = is_notable * (1 + self._agreeing * (is_too_many == self._is_too_many))
        self._is_too_many = is_too_many
        if self._agreeing < _REVIEWS:
            return
        self._agreeing = 0
        for worker in spare[: max(0, wanted - len(working))]:
            self._membership.recall(worker, now)
        if working[wanted:]:
            self._stand_by(working[wanted:], working, speed_up, now)
        elif is_too_many and len(working) > 1 and not self._has_said_slower:
            self._tell(len(working), wanted, speed_up)

    def _stand_by(self, excess: list[WorkerState], working: list[WorkerState], speed_up: float, now: float) -> None:
        self._tell(len(working), len(working) - len(excess), speed_up)
        self._before = self._replanner.measured
        if self._is_link_shared and len(working) >= _LEAST_GROWTH_TO_SHOW * (len(working) - len(excess)):
            self._rates_before = {worker.peer: _rate_of(worker) for worker in working}
        for worker in excess:
            self._membership.make_spare(worker, now)

    def _share_out_link(self, before: Measurements, working: list[WorkerState], now: float) -> None:
        """Those that go on are taken to get all of it. If traffic shows otherwise, each has a link of its own."""
        assert before.typical
        growth = before.workers / len(working) if self._is_link_shared else 1.0
        rates = (growth * before.typical.up_rate, growth * before.typical.down_rate)
        for worker in working:  # what was measured meanwhile is of a link that flushes had filled
            worker.timing.link.assume(*rates)
        self._before, self._next_review_at = None, now + _SECONDS_TO_SHOW

    def _has_own_links(self, working: list[WorkerState]) -> bool:
        before = self._rates_before
        growths = [_rate_of(each) / before[each.peer] for each in working if each.peer in before]
        return bool(growths) and max(growths) < _SHOWN_GROWTH

    def _tell(self, working: int, wanted: int, speed_up: float) -> None:
        self._has_said_slower = True
        self._outbox.add(Notice(Finding("too thin", wording.too_thin(working, wanted, self._rate, speed_up))))

    def _wanted(self, working: int, most: int) -> tuple[int, float]:
        """And the present speed-up, as far as the link is to blame for it."""
        settings, measured = self._settings, self._replanner.measured
        if working == most and not is_link_the_limit(settings, measured):
            return working, 1.0
        present = forecast(settings, measured).speed_up
        if not is_left_to_gradwire(settings) or any(worker.loop.sets_own_pace for worker in self._workers.all):
            return working, present  # such a loop cannot be told to stand by
        if self._is_link_shared:
            return best_count(settings, measured, most), present
        with_all = forecast(settings, with_workers(measured, most, is_link_shared=False)).speed_up
        return most if with_all >= (1 if working < most else 1 / CLEARLY) else 1, present


def _rate_of(worker: WorkerState) -> float:
    link = worker.timing.link
    return min(link.up.value or math.inf, link.down.value or math.inf)
