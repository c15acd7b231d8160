"""Which losses and directions are signs against a worker, and how strong."""

import itertools
import math
import random

import pytest
import torch

from gradwire.compression.delta import DenseDelta
from gradwire.server.guard import detector as detecting
from gradwire.server.guard.detector import Detector, Observation, Sign, Strength
from gradwire.server.guard.directions import Direction, sketch_of
from gradwire.server.guard.losses import Losses, course
from gradwire.server.model.requests import StepLoss

SIZE = 100_000


def push(detector, name, losses, is_shared, **fields):
    detector.note_losses(name, [StepLoss(loss, 0) for loss in losses], is_shared, "change")
    usual = {"extreme": None, "is_cut": False, "is_slow": False, "has_remainder": False, "steps": 1, "sketch": None}
    return detector.check(Observation(name, **usual | {"sketch_weights": lambda: sketch(torch.zeros(SIZE))} | fields))


def sketch(values):
    return sketch_of(DenseDelta(SIZE, lambda: [values], []))


def learning(step):
    return 0.3 + 2 * math.exp(-step / 20)


def signs(third, is_shared, others=learning, every=(1, 1, 1), joins_at=0, noise=0.2):
    """Three loops, each of which steps at `every`th tick. The curves give a loop's loss at a step of its own."""
    lots, detector, steps, found = random.Random(0), Detector(), dict.fromkeys("abc", 0), []
    for tick, (name, gap) in itertools.product(range(600), zip("abc", every, strict=True)):
        if tick % gap == 0 and name in steps and (name != "c" or tick >= joins_at):
            loss = (third if name == "c" else others)(steps[name]) * lots.lognormvariate(0, noise)
            steps[name] += 1
            if (sign := push(detector, name, [loss], is_shared, is_slow=gap > 3)) and sign.strength > Strength.HINT:
                found.append((name, steps[name] if sign.strength is Strength.DOUBT else steps.pop(name), sign))
    return found


def verdicts(*given, **named):
    found = signs(*given, **named)
    return {name: (steps, sign.text) for name, steps, sign in found if sign.strength >= Strength.PROOF}


@pytest.mark.parametrize(
    ("third", "is_shared", "within", "words"),
    [
        (lambda step: -2.3 * 1.3**step, False, 20, "ran from -"),
        (lambda step: 2.3 * 1.3**step, False, 20, "ran from"),
        (lambda step: 2.3 + step, False, 40, "ran from"),
        (lambda step: learning(step) * 1.3 ** max(0, step - 300), False, 330, "ran from"),
        (lambda step: -2.3 - step / 10, False, 130, "ran from -"),
        (lambda step: 0.0, False, 32, "exactly zero"),
        (lambda step: 2.4, True, 100, "stayed at about 2."),
        (lambda step: learning(step) if step < 300 else 2.4, True, 340, "stayed at about 2."),
    ],
)
def test_a_loss_that_runs_away_is_void_or_is_stuck_on_shared_data_is_evidence(third, is_shared, within, words):
    found = verdicts(third, is_shared, noise=0.05)
    assert list(found) == ["c"] and found["c"][0] <= within and words in found["c"][1]


def overshooting(step):
    return learning(step) + (2.0 ** (step - 3) if 3 < step < 10 else 0)


@pytest.mark.parametrize(
    ("third", "is_shared", "fields"),
    [
        pytest.param(lambda step: 2.3, False, {}, id="private data that stays hard"),
        pytest.param(lambda step: 1000 * learning(step), False, {}, id="private data of another scale"),
        pytest.param(lambda step: 4 * learning(step) - 8, False, {}, id="a log density that turns negative"),
        pytest.param(lambda step: max(0.0, 1 - step / 10), False, {}, id="a margin that is met"),
        pytest.param(lambda step: learning(step) + 200 * (step > 50), False, {}, id="a loss that gains a term"),
        pytest.param(lambda step: 2.3 + step / 30, False, {}, id="data that gets harder"),
        pytest.param(lambda step: 2.3 + step, False, {"every": (1, 1, 10)}, id="a slow loop's classes are forgotten"),
        pytest.param(overshooting, False, {"others": overshooting, "every": (2, 2, 1), "joins_at": 6}, id="overshoot"),
        pytest.param(lambda step: 0.0, False, {"others": lambda step: 0.0}, id="nobody has a loss"),
        pytest.param(learning, True, {"every": (1, 1, 10)}, id="a slow loop that the updates do not help"),
        pytest.param(learning, True, {"joins_at": 300}, id="a late one"),
        pytest.param(lambda step: 8 * learning(step), True, {}, id="others divide by their accumulation"),
        pytest.param(lambda step: 8 * 0.5, True, {"joins_at": 300}, id="the same for a late one"),
    ],
)
def test_honest_losses_are_no_evidence(third, is_shared, fields):
    assert verdicts(third, is_shared, **fields) == {}


@pytest.mark.parametrize(
    ("third", "every", "is_doubted"),
    [
        pytest.param(lambda step: 2.4, 1, True, id="it stays at its start"),
        pytest.param(lambda step: 2.4, 5, False, id="a slow loop's classes are forgotten"),
        pytest.param(lambda step: learning(step / 10), 1, False, id="it learns ten times slower"),
        pytest.param(lambda step: 10 * learning(step), 1, False, id="another scale"),
    ],
)
def test_private_data_on_which_nothing_is_learnt_is_only_doubted(third, every, is_doubted):
    found = signs(third, False, every=(1, 1, every), noise=0.05)
    assert [(name, sign.kind) for name, _, sign in found] == [("c", "stuck")] * is_doubted


@pytest.mark.parametrize(
    ("scale", "is_shared", "fields", "is_odd"),
    [
        (100, True, {}, True),
        (8, True, {}, False),
        (100, False, {}, False),
        (100, True, {"every": (1, 1, 5)}, False),
        (1, True, {"joins_at": 300}, False),
    ],
)
def test_a_loss_far_out_of_scale_on_shared_data_is_only_doubted(scale, is_shared, fields, is_odd):
    found = signs(lambda step: scale * learning(step), is_shared, **fields)
    assert [(name, sign.strength) for name, _, sign in found] == [("c", Strength.DOUBT)] * is_odd


def test_a_loop_on_shared_data_is_not_held_against_loops_on_private_data():
    detector = Detector()
    for step in range(200):
        push(detector, "a", [learning(step)], False), push(detector, "b", [learning(step)], False)
        assert push(detector, "c", [2.4], True) is None


def test_of_two_loops_neither_is_accused():
    detector = Detector()
    for step in range(100):
        assert push(detector, "a", [learning(step)], True) is push(detector, "b", [1.3**step], True) is None


def test_a_push_that_is_cut_is_a_hint_unless_it_is_the_workers_first():
    detector = Detector()
    assert [push(detector, "a", [], True, is_cut=True) for _ in range(2)] == [None, Sign(Strength.HINT)]


def courses(third, steps, lag=0, has_remainder=False):
    """All that the third loop shows. Its curve takes the step, and the loop's own steps since the last update."""
    lots, loops, found = random.Random(0), [Losses(), Losses(), Losses()], set()
    for step, (index, own) in itertools.product(range(lag, 200), enumerate(loops)):
        loss = third(step - lag, (step - lag) % steps) if index == 2 else learning(step)
        others = [each for each in loops if each is not own]
        own.extend([StepLoss(loss * lots.lognormvariate(0, 0.05), step // steps)])
        found |= {course(own, others, has_remainder)} if index == 2 else set()
    return found - {None}


@pytest.mark.parametrize("lag", [0, 1, 2])
@pytest.mark.parametrize(
    ("third", "steps", "has_remainder", "wanted"),
    [
        pytest.param(lambda step, own: -learning(step), 2, True, {"climbs"}, id="negated"),
        pytest.param(lambda step, own: 2.3 + own / 20, 24, False, {"climbs"}, id="its steps raise it"),
        pytest.param(lambda step, own: 2.3 + step / 20, 4, True, {"climbs"}, id="they pile up in its remainder"),
        pytest.param(lambda step, own: learning(step / 3), 2, False, {"falls"}, id="the updates lower it"),
        pytest.param(lambda step, own: learning(step / 3), 2, True, set(), id="its remainder may be what lowers it"),
        pytest.param(lambda step, own: -9 + learning(step), 2, True, set(), id="a log density"),
        pytest.param(lambda step, own: 2.3 + step / 20, 24, False, set(), id="data that gets harder"),
        pytest.param(lambda step, own: 2.3 + step / 20 - own, 2, True, set(), id="a minority that is forgotten"),
        pytest.param(lambda step, own: 2.3 - own * step / 4000, 24, False, set(), id="a minority under a warm-up"),
    ],
)
def test_the_course_of_a_loss_tells_a_reversed_loop_from_a_minority(third, steps, has_remainder, wanted, lag):
    assert courses(third, steps, lag, has_remainder) == wanted


class Pushes:
    """Each is its share of a common direction, noise, and a mean that Adam's steps on ReLUs have whichever way."""

    def __init__(self):
        self.lots, self.sketched = torch.Generator().manual_seed(0), 0
        self.common = torch.randn(SIZE, generator=self.lots)

    def of(self, share):
        values = share * self.common + torch.randn(SIZE, generator=self.lots) + 0.7

        def sketched():
            self.sketched += 1
            return sketch(values)

        return sketched


def apart_among(shares, rounds, directions, pushes):
    found = {}
    for _, (name, share) in itertools.product(range(rounds), shares.items()):
        own = directions[name] = directions.pop(name, None) or Direction()
        if apart := own.note(pushes.of(share), [each for each in reversed(directions.values()) if each is not own]):
            found[name] = apart
    return found


@pytest.mark.parametrize(("share", "cosine"), [(-1, -0.9), (0, 0)])
def test_a_mean_that_all_pushes_share_does_not_hide_a_wrong_direction(share, cosine):
    apart = apart_among({"a": 1, "b": 1, "c": share}, 10, {}, Pushes())
    assert list(apart) == ["c"] and (apart["c"].own, apart["c"].theirs) == pytest.approx((cosine, 0.9), abs=0.1)


def test_workers_that_have_agreed_cost_nothing_more_until_a_new_one_comes():
    directions, pushes, honest = {}, Pushes(), dict.fromkeys("abc", 1)
    assert apart_among(honest, 40, directions, pushes) == {} and pushes.sketched == 21
    assert list(apart_among(honest | {"late": -1}, 4, directions, pushes)) == ["late"]


def by_direction(share, rounds, is_shared=True, steps=3, loss=learning, drift=0):
    """The third worker's pushes have this share of the others' direction, and the model drifts along that."""
    detector, pushes, weights, found = Detector(), Pushes(), torch.zeros(SIZE), []
    elsewhere = torch.randn(SIZE, generator=pushes.lots)
    for number, name in itertools.product(range(rounds), "abc"):
        own_share, own_steps = (share, steps) if name == "c" else (1, 3)
        weights.add_(drift * pushes.common + elsewhere)
        losses = [loss(3 * number + step) for step in range(3)] if loss else []
        seen = {"steps": own_steps, "sketch": pushes.of(own_share), "sketch_weights": lambda: sketch(weights)}
        if (sign := push(detector, name, losses, is_shared, **seen)) and sign.strength > Strength.HINT:
            found.append((name, sign.strength))
    return found


def level(_):
    return 2.3


@pytest.mark.parametrize(
    ("fields", "is_named"), [({}, True), ({"is_shared": False}, False), ({"steps": 1}, False), ({"loss": level}, False)]
)
def test_a_worker_is_named_by_direction_only_beside_like_ones_that_learn(fields, is_named):
    assert set(by_direction(0, 20, **fields)) == ({("c", Strength.PROOF)} if is_named else set())


@pytest.mark.parametrize(("share", "loss", "is_doubted"), [(-1, None, True), (-1, level, False), (1, None, False)])
def test_where_no_losses_are_known_one_that_points_elsewhere_is_doubted_once(share, loss, is_doubted):
    assert by_direction(share, 40, loss=loss) == [("c", Strength.DOUBT)] * is_doubted


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("share", "shown", "drift", "is_named"),
    [
        pytest.param(-1, "climbs", 0, True, id="its steps raise its loss"),
        pytest.param(-1, "falls", 1, True, id="being overruled lowers its loss"),
        pytest.param(-1, None, 1, False, id="a minority whose loss rises"),
        pytest.param(-1, "falls", 0, False, id="a minority that holds its ground and learns"),
        pytest.param(0, "climbs", 0, False, id="noise near an optimum"),
    ],
)
def test_opposed_pushes_are_proof_only_with_a_loss_that_contradicts_them(
    is_shared, share, shown, drift, is_named, monkeypatch
):
    monkeypatch.setattr(detecting.by_loss, "course", lambda *_: shown)
    found = by_direction(share, 12, is_shared, loss=level, drift=drift)
    assert set(found) == ({("c", Strength.PROOF)} if is_named else set())
