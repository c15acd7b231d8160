"""What a scale does to each optimizer, and the measurements from which the gain follows."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradwire.algorithms.scaling.gain import Gain
from gradwire.algorithms.scaling.instability import LossWatch
from gradwire.algorithms.scaling.noise import Noise, NoiseMeter, useful_gain
from gradwire.algorithms.scaling.optimizers import Scaler, unknown_among
from gradwire.core.optimizers.rates import overridden
from gradwire.core.plan import Scale


class Lion(torch.optim.Optimizer):
    def __init__(self, weights, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(weight.grad.lerp(mean, group["betas"][0]).sign(), alpha=group["lr"])
                mean.lerp_(weight.grad, 1 - group["betas"][1])


OPTIMIZERS = {
    "SGD": lambda weights, **more: torch.optim.SGD(weights, 1e-3, **more),
    "momentum": lambda weights, **more: torch.optim.SGD(weights, 1e-4, momentum=0.9, **more),
    "Nesterov": lambda weights, **more: torch.optim.SGD(weights, 1e-4, momentum=0.9, nesterov=True, **more),
    "Adam": lambda weights, **more: torch.optim.Adam(weights, 1e-3, **more),
    "AdamW": lambda weights, weight_decay=0.0: torch.optim.AdamW(weights, 1e-3, weight_decay=weight_decay),
    "Lion": lambda weights, **more: Lion(weights, 1e-3, **more),
    "Muon": lambda weights, weight_decay=0.0: torch.optim.Muon(weights, 1e-3, weight_decay, ns_steps=3),
}


def moved(kind, workers, gradient, start=0.0, steps=480, **more):
    """The weights after so many batches, in lockstep."""
    if kind == "Muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    weight, scaler = torch.full((48, 48), start, requires_grad=True), Scaler()
    optimizer = OPTIMIZERS[kind]([weight], **more)
    for _ in range(steps // workers):
        weight.grad = sum(gradient() for _ in range(workers)) / workers
        with overridden(optimizer, scaler.adaptation(Scale(workers, workers, workers))(optimizer)):
            optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_four_workers_follow_a_noisy_slope_as_far_as_one_machine(kind):
    random = torch.Generator().manual_seed(0)
    slope = 0.05 * torch.randn(48, 48, generator=random).sign()
    one, four = (
        (moved(kind, workers, lambda: slope + torch.randn(48, 48, generator=random)) * slope).sum()
        for workers in (1, 4)
    )
    capped = {"Lion": 1 / 1.5, "Muon": 1 / 1.14}  # their rate rises fourfold at most
    assert four / one == pytest.approx(capped.get(kind, 1), abs=0.1)


@pytest.mark.parametrize("kind", ["SGD", "momentum", "AdamW", "Lion", "Muon"])
def test_weights_decay_as_far_as_on_one_machine(kind):
    one, four = (float(moved(kind, n, lambda: torch.zeros(48, 48), 1.0, weight_decay=1.0).mean()) for n in (1, 4))
    assert one < 0.7 and four == pytest.approx(one, rel=0.01)


@pytest.mark.parametrize("kind", sorted(OPTIMIZERS.keys() - {"Muon"}))
def test_the_user_sees_their_own_values_in_hooks_and_between_steps(kind):
    weight, in_hook = torch.ones(2, 2, requires_grad=True), []
    optimizer, scaler = OPTIMIZERS[kind]([weight], weight_decay=0.1), Scaler()
    own = copy.deepcopy(optimizer.state_dict()["param_groups"])
    optimizer.register_step_post_hook(lambda *_: in_hook.append(copy.deepcopy(optimizer.state_dict()["param_groups"])))
    for size in (1.0, 100.0, 1.0):
        weight.grad = torch.full((2, 2), size)
        with overridden(optimizer, scaler.adaptation(Scale(4, 3, 2), 0.5)(optimizer)):
            assert optimizer.param_groups[0]["lr"] != own[0]["lr"]
            optimizer.step()
    assert in_hook == [own] * 3 and optimizer.state_dict()["param_groups"] == own


def test_an_unknown_optimizer_gets_only_the_schedule_and_is_named():
    class AdamWScheduleFree(torch.optim.AdamW):
        pass

    class Mine(torch.optim.AdamW):
        pass

    weights = [torch.ones(2, requires_grad=True)]
    optimizers = [kind(weights, 0.2) for kind in (torch.optim.Adagrad, AdamWScheduleFree, Mine)]
    assert unknown_among(optimizers) == "Adagrad, AdamWScheduleFree"
    assert [change[1:] for change in Scaler().adaptation(Scale(4, 4), 0.5)(optimizers[0])] == [("lr", 0.1)]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_brake_does_not_bias_sgd_against_rare_large_gradients(momentum):
    """The mean of a skewed sample is found. Clipping would end near the common value, 0."""
    targets = 50.0 * (torch.rand(6000, generator=torch.Generator().manual_seed(0)) < 0.02)
    weight, scaler, visited = torch.zeros(1, requires_grad=True), Scaler(), []
    optimizer = torch.optim.SGD([weight], 0.002 * (1 - momentum), momentum)
    for target in targets:
        weight.grad = weight.detach() - target
        with overridden(optimizer, scaler.adaptation(Scale(4, 3))(optimizer)):
            optimizer.step()
        visited.append(float(weight.detach()))
    assert np.mean(visited[500:]) == pytest.approx(float(targets.mean()), rel=0.15)


@pytest.mark.parametrize(
    ("slope", "swing", "wanted"), [(0, 0, 8), (1, 0, 8), (100, 0, 8), (0, 1, 2.56), (0, 100, 1), (1, 1, 3.8)]
)
def test_only_swinging_lowers_the_useful_gain(slope, swing, wanted):
    random, meter = np.random.default_rng(0), NoiseMeter()
    along, across = random.normal(size=(2, 4000))
    for turn in range(40):
        noise = meter.note_round(random.normal(size=(4, 4000)) + slope * along + (-1) ** turn * swing * across)
    assert useful_gain(8, noise.swinging) == pytest.approx(wanted, rel=0.1)
    assert noise.agreed == pytest.approx(1 - 1 / (1 + slope**2 + swing**2), abs=0.02)


@pytest.mark.parametrize(
    ("course", "alarms"),
    [
        (lambda step, noise: 2 + 0.1 * noise, False),
        (lambda step, noise: 5 * 0.99**step, False),
        (lambda step, noise: -3 - step / 100 + 0.1 * noise, False),
        (lambda step, noise: 1 + 0.1 * noise + 100 * (noise > 2.3), False),
        (lambda step, noise: 2 + 0.1 * noise + (step > 300), True),
        (lambda step, noise: 2 + 0.1 * noise + max(0, step - 200) / 200, True),
    ],
)
def test_a_loss_that_rises_is_told_from_noise_and_hard_batches(course, alarms):
    random, watch = np.random.default_rng(0), LossWatch()
    found = [watch.is_unstable(str(w), w + course(step, random.normal())) for step in range(400) for w in range(4)]
    assert any(found) == alarms


@given(st.lists(st.one_of(st.floats(1, 64), st.tuples(st.floats(0, 1)), st.none(), st.just("alarm")), max_size=200))
def test_the_gain_stays_between_one_and_the_workers(happenings):
    gain, workers = Gain(), 1.0
    for each in happenings:
        if isinstance(each, float):
            gain.note_workers(workers := each)
        elif isinstance(each, tuple):
            gain.note_noise(Noise(each[0], each[0]))
        else:
            gain.back_off() if each else gain.note_batch("a", None)
        assert 1 <= gain.value <= 1.1 * workers + 0.01
