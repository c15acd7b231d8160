"""Where loops on private data are told to push, when one of two is gone."""

import pytest

from gradwire.core.plan import Plan
from gradwire.protocol.messages import Push
from gradwire.server.control.pushing import levelling
from gradwire.server.control.pushing.rounds import HeldPush, Rounds
from gradwire.server.control.state.actions import Outbox
from gradwire.server.control.state.workers import Loop, Site, Workers, WorkerState, WorkerStatus

PLAN = Plan(mode="local", payload="change", closing="deadline", up="none", down="none")


class TwoLoops:
    """One round before their ends."""

    def __init__(self):
        self.workers, self.rounds = Workers(), Rounds(0, Outbox())
        for index, length in enumerate((10, 80)):
            loop, site = Loop(index, is_on_shared_data=False), Site(steps=length * 9 // 10, length=length)
            self.workers.add(
                WorkerState(index, str(index), str(index), loop, site, status=WorkerStatus(is_present=True))
            )
        self.short, self.long = self.workers.all
        assert self.push_at() == [10, 80]

    def push_at(self):
        levelling.keep_level(self.workers, self.rounds, PLAN, 30.0, True, 0.0)
        return [worker.level.push_at for worker in self.workers.all]

    def push(self, worker, is_final=False):
        worker.site.steps = worker.site.length
        push = Push("", 0, 1, 0, [], 1.0, [], 0, [], fragment=0, is_final=is_final, own_total=worker.site.steps)
        levelling.note_push(worker, push, 1)
        opened = self.rounds.open.get((0, is_final)) or self.rounds.begin(PLAN, push, set(), set(self.workers.all))
        self.rounds.enter(opened, HeldPush(worker, push, [], 0), 0.0, 1.0)


@pytest.mark.parametrize("is_final", [False, True])
def test_a_loop_keeps_to_the_round_that_holds_the_last_push_of_the_other(is_final):
    two = TwoLoops()
    two.push(two.short, is_final)
    two.short.loop.is_finished = True
    assert two.push_at() == [None, 80]
    two.push(two.long, is_final)
    assert two.push_at() == [None, None]


def test_a_loop_is_let_go_at_once_when_the_other_leaves_no_push():
    two = TwoLoops()
    two.workers.remove(two.short.peer)
    assert two.push_at() == [None]
