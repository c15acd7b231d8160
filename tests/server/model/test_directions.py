"""Comparing where new workers' pushes point."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from gradwire.compression.delta import DenseDelta
from gradwire.server.model.directions import Directions
from gradwire.server.model.strays import Strays

SIZE = 100_000
FRAGMENT = SimpleNamespace(index=0, span=slice(0, SIZE))


class Pushes:
    """Each is its share of a common direction, noise, and a mean that Adam's steps on ReLUs have whichever way."""

    def __init__(self):
        self.lots, self.expansions = torch.Generator().manual_seed(0), 0
        self.common = torch.randn(SIZE, generator=self.lots)

    def of(self, sender, share):
        values = share * self.common + torch.randn(SIZE, generator=self.lots) + 0.7

        def pieces():
            self.expansions += 1
            return [values]

        return SimpleNamespace(sender=sender, fragment=FRAGMENT, delta=DenseDelta(SIZE, pieces, []))


def request_for(steps, is_shared, do_others_learn=None, loss_course=None):
    push, batches = SimpleNamespace(own_batches=0 if is_shared else steps), [None] * steps * is_shared
    return SimpleNamespace(push=push, batches=batches, do_others_learn=do_others_learn, loss_course=loss_course)


def unmoved():
    return torch.zeros(SIZE)


def apart_among(shares, rounds, directions, pushes):
    turns = itertools.product(range(rounds), shares.items())
    return {sender: found for _, (sender, share) in turns if (found := directions.note(pushes.of(sender, share)))}


@pytest.mark.parametrize(("share", "cosine"), [(-1, -0.9), (0, 0)])
def test_a_mean_that_all_pushes_share_does_not_hide_a_wrong_direction(share, cosine):
    apart = apart_among({"a": 1, "b": 1, "c": share}, 10, Directions(), Pushes())
    assert list(apart) == ["c"] and (apart["c"].own, apart["c"].theirs) == pytest.approx((cosine, 0.9), abs=0.1)


def test_workers_that_have_agreed_cost_nothing_more_until_a_new_one_comes():
    directions, pushes, honest = Directions(), Pushes(), dict.fromkeys("abc", 1)
    assert apart_among(honest, 40, directions, pushes) == {} and pushes.expansions == 21
    assert list(apart_among(honest | {"late": -1}, 4, directions, pushes)) == ["late"]


@pytest.mark.parametrize(
    ("is_shared", "steps", "do_others_learn", "is_named"),
    [(True, 3, True, True), (False, 3, True, False), (True, 1, True, False), (True, 3, False, False)],
)
def test_a_script_is_named_by_direction_only_beside_like_ones_that_learn(is_shared, steps, do_others_learn, is_named):
    strays, pushes, named = Strays(unmoved), Pushes(), set()
    for _, (sender, share, own) in itertools.product(range(20), [("a", 1, 3), ("b", 1, 3), ("c", 0, steps)]):
        request = request_for(own, is_shared, do_others_learn)
        named |= {sender} if strays.check(request, pushes.of(sender, share)) else set()
    assert named == ({"c"} if is_named else set())


@pytest.mark.parametrize(("share", "do_others_learn", "doubted"), [(-1, None, ["c"]), (-1, False, []), (1, None, [])])
def test_where_no_losses_are_known_a_stray_script_is_doubted_once_and_stays(share, do_others_learn, doubted):
    strays, pushes, found = Strays(unmoved), Pushes(), []
    request = request_for(1, True, do_others_learn)
    for _, (sender, own) in itertools.product(range(40), [("a", 1), ("b", 1), ("c", share)]):
        assert strays.check(request, pushes.of(sender, own)) is None
        found += [sender] if strays.take_doubt() else []
    assert found == doubted


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("share", "course", "drift", "is_named"),
    [
        pytest.param(-1, "climbs", 0, True, id="its steps raise its loss"),
        pytest.param(-1, "falls", 1, True, id="being overruled lowers its loss"),
        pytest.param(-1, None, 1, False, id="a minority whose loss rises"),
        pytest.param(-1, "falls", 0, False, id="a minority that holds its ground and learns"),
        pytest.param(0, "climbs", 0, False, id="noise near an optimum"),
    ],
)
def test_opposed_pushes_are_evidence_only_with_a_loss_that_contradicts_them(is_shared, share, course, drift, is_named):
    pushes, weights, named = Pushes(), torch.zeros(SIZE), set()
    strays, elsewhere = Strays(lambda: weights), torch.randn(SIZE, generator=pushes.lots)
    for _, (sender, own) in itertools.product(range(12), [("a", 1), ("b", 1), ("c", share)]):
        weights += drift * pushes.common + elsewhere
        request = request_for(2, is_shared, False, course)
        named |= {sender} if strays.check(request, pushes.of(sender, own)) else set()
    assert named == ({"c"} if is_named else set())
