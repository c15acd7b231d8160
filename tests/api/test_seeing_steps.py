"""However a script gets to its optimizer, the run has its steps, and its model stays as it built it."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import gradwire
from gradwire.core.errors import UsageError
from harness import Cluster, read_model
from loops import EXACT, POINTS, accuracy, batches, copies, mlp, step, where
from reference import assert_same_weights
from simulated import simulate_copies


def backward(model, batch):
    model.zero_grad()
    functional.cross_entropy(model(batch[0]), batch[1]).backward()


class TwoHalves:
    """As sharpness-aware optimizers are: the loop never calls `step`."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def climb(self, sign=1):
        self.moves = [0.01 * p.grad for p in self.param_groups[0]["params"]] if sign > 0 else self.moves
        for parameter, move in zip(self.param_groups[0]["params"], self.moves, strict=True):
            parameter.data.add_(move, alpha=sign)

    def descend(self):
        self.climb(-1)
        self.inner.step()

    def step(self):
        raise NotImplementedError


def with_a_wrapper(model, settings):
    optimizer = TwoHalves(torch.optim.SGD(model.parameters(), 0.1))
    with gradwire.join(model, optimizer, **settings):
        for batch in batches(1, 20):
            backward(model, batch), optimizer.climb(), backward(model, batch), optimizer.descend()


def with_a_step_bound_earlier(model, settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    bound = optimizer.step
    with gradwire.join(model, optimizer, **settings):
        with pytest.raises(ZeroDivisionError):  # which no hook of torch's hears of
            bound(lambda: 1 / 0)
        for batch in batches(1, 20):
            backward(model, batch), bound()


def with_a_later_optimizer(model, settings):
    optimizer, other = torch.optim.Adam(model.parameters(), 0.01), nn.Linear(2, 2)
    with gradwire.join(model, optimizer, **settings):
        for number, batch in enumerate(batches(1, 20)):
            optimizer = torch.optim.SGD(model.parameters(), 0.1) if number in (8, 14) else optimizer
            step(model, optimizer, batch)
            torch.optim.SGD(other.parameters()).step()


def with_a_new_head_and_its_own_optimizer(model, settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradwire.join(model, optimizer, **settings):
        for number, batch in enumerate(batches(1, 20)):
            if number == 10:
                model[3].weight = nn.Parameter(torch.eye(4, 32))
                optimizer = torch.optim.SGD([model[3].weight], 0.1)
            step(model, optimizer, batch)


def with_a_subclass_that_calls_its_base(model, settings):
    class Clipped(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            super().step()

    torch.optim.SGD(model.parameters())  # now both classes have torch's hooks
    optimizer = Clipped(model.parameters(), 0.1)
    bound = optimizer.step
    with gradwire.join(model, optimizer, **settings):
        for number, batch in enumerate(batches(1, 20)):
            backward(model, batch), (bound if number % 2 else optimizer.step)()


def with_accelerate_accumulating_under_a_scaler(model, settings):
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=3, cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
    with gradwire.join(model, optimizer, **settings):
        for inputs, labels in batches(1, 60):
            with accelerator.accumulate(model):
                accelerator.backward(functional.cross_entropy(model(inputs), labels))
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize(
    "loop",
    [
        with_a_wrapper,
        with_a_step_bound_earlier,
        with_a_later_optimizer,
        with_a_new_head_and_its_own_optimizer,
        with_a_subclass_that_calls_its_base,
        with_accelerate_accumulating_under_a_scaler,
    ],
)
def test_the_run_has_every_step_once(loop):
    model, plain = mlp(), mlp()
    loop(plain, {})
    with Cluster(None, **EXACT) as cluster:
        loop(model, where(cluster))
        summary = cluster.finish()
    assert (summary["status"], summary["batches"]) == ("completed", 20)
    assert_same_weights(read_model(cluster.folder), plain.state_dict(), tolerance=1e-4)


@pytest.mark.parametrize(("is_shared", "flags"), [(False, {}), (True, {}), (True, {"epochs": 1})])
def test_steps_by_hand_are_kept_and_refused_by_name(is_shared, flags):
    model = mlp()
    with Cluster(None, **flags) as cluster:
        with pytest.raises(UsageError, match="no optimizer stepped them"):
            with gradwire.join(model, torch.optim.SGD(model.parameters()), **where(cluster)) as run:
                for batch in run.batches(POINTS, 10) if is_shared else batches(1, 64):
                    backward(model, batch)
                    for parameter in model.parameters():
                        parameter.data -= 0.2 * parameter.grad
                    trained = copy.deepcopy(model.state_dict())
        cluster.server.stop()
        assert cluster.finish()["status"] == "stopped"
    assert_same_weights(model.state_dict(), trained, tolerance=0)


def test_every_tensor_stays_where_the_script_put_it():
    def loop(settings):
        model = nn.Sequential(nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 3, 2), nn.Flatten(), nn.Linear(3, 4))
        model.to(memory_format=torch.channels_last)
        model.register_buffer("places", torch.arange(3.0).expand(5, 3))
        model.register_buffer("seen", torch.zeros(1).expand(4))
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), places(model)
        with gradwire.join(model, optimizer, **settings) as run:
            for batch in batches(run.index, 20):
                backward(model, batch), optimizer.step()
                model.seen[0] += 1
                assert places(model) == before
            save_file(model[3].state_dict(), f"{run.index}.safetensors")
        assert places(model) == before
        return model

    def places(model):
        return [(t.data_ptr(), t.stride(), t.untyped_storage().nbytes()) for t in model.state_dict().values()]

    with Cluster(None, min_workers=2) as cluster:
        models, _ = copies(loop, cluster)
    assert load_file("0.safetensors").keys() == {"weight", "bias"}
    assert_same_weights(models[1].state_dict(), read_model(cluster.folder), tolerance=0)


@pytest.mark.parametrize("has_one_optimizer", [False, True])
def test_no_update_lands_in_an_open_graph_and_all_land_in_the_end(has_one_optimizer):
    def loop(settings):
        drawer, critic = mlp(), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (critic, drawer)]
        if has_one_optimizer:
            optimizers = [torch.optim.SGD([*critic.parameters(), *drawer.parameters()], 0.01)] * 2
        landed = 0
        with gradwire.join([drawer, critic], optimizers[: 2 - has_one_optimizer], **settings) as run:
            for inputs, _ in batches(run.index, 40):
                drawn, before = drawer(inputs), copy.deepcopy(drawer.state_dict())
                drawer.zero_grad(), critic.zero_grad(), critic(drawn.detach()).mean().backward()
                optimizers[0].step()
                assert_same_weights(drawer.state_dict(), before, tolerance=0)
                critic.zero_grad(), (loss := -critic(drawn).mean()).backward(), critic.zero_grad()
                optimizers[1].step()
                own = before["3.weight"] - 0.01 * drawer[3].weight.grad
                landed += not torch.allclose(drawer[3].weight, own, atol=1e-6)
        return landed, loss

    results, _ = simulate_copies(loop, **EXACT)
    assert all(landed >= 3 for landed, _ in results)


def test_bf16_trains_on_a_sparse_plan():
    def loop(settings):
        model = mlp().bfloat16()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        with gradwire.join(model, optimizer, **settings) as run:
            for batch in batches(run.index + 5, 200):
                step(model, optimizer, batch)
        return model

    models, _ = simulate_copies(loop, up="topk:0.01", local_steps=4)
    assert models[0][0].weight.dtype == torch.bfloat16 and accuracy(models[0].float()) > 0.8


def test_fp64_weights_keep_their_digits():
    def loop(settings):
        model = mlp().double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradwire.join(model, optimizer, **settings):
            for batch in batches(1, 20):
                step(model, optimizer, batch)
        return model.state_dict()

    with Cluster(None) as cluster:
        (own,), _ = copies(loop, cluster, 1)
    for weights in (own, read_model(cluster.folder)):
        torch.testing.assert_close(dict(weights), dict(loop({})), rtol=0, atol=1e-13)


def test_fp64_steps_that_fp32_cannot_hold_are_shared_at_the_end():
    def loop(settings):
        model = nn.ParameterList([torch.ones(2, dtype=torch.float64)])
        optimizer = torch.optim.SGD(model.parameters(), 1e-11)
        with gradwire.join(model, optimizer, **settings) as run:
            for _ in range(10):
                optimizer.zero_grad(), (-model[0][run.index]).backward(), optimizer.step()

    simulate_copies(loop, scaling="none")
    assert (read_model("run")["0"] - 1).tolist() == pytest.approx([5e-11, 5e-11], rel=1e-3)


def test_an_optimizer_with_a_line_search_keeps_its_rate():
    class Watched(torch.optim.LBFGS):
        def step(self, closure):
            rates.add(self.param_groups[0]["lr"])
            return super().step(closure)

    def loop(settings):
        model = mlp()
        with gradwire.join(model, adam := torch.optim.Adam(model.parameters()), **settings) as run:
            adam.register_step_pre_hook(lambda *_: raised.add(adam.param_groups[0]["lr"] > 1e-3))
            searching = Watched(model.parameters(), lr=0.5, max_iter=2, line_search_fn="strong_wolfe")
            for batch in batches(run.index, 20):
                step(model, adam, batch)
                searching.step(lambda batch=batch: step(model, torch.optim.SGD([torch.zeros(1)]), batch))

    rates, raised = set(), set()
    simulate_copies(loop, **EXACT)
    assert rates == {0.5} and True in raised


@pytest.mark.parametrize("switches", ["inside", "after", "each epoch"])
def test_a_schedule_free_optimizer_ends_with_its_evaluation_weights(switches):
    def loop(settings):
        model = mlp()
        optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 2e-2)
        optimizer.train()
        with gradwire.join(model, optimizer, **settings) as run:
            for number, batch in enumerate(batches(run.index + 5, 100)):
                step(model, optimizer, batch)
                if switches == "each epoch" and number % 20 == 0:
                    optimizer.eval(), optimizer.train()
            optimizer.eval() if switches == "inside" else None
        optimizer.eval()
        return model

    with Cluster(None, **EXACT) as cluster:
        copies(loop, cluster, 1)
    assert_same_weights(read_model(cluster.folder), loop({}).state_dict(), tolerance=1e-4)
    models, _ = simulate_copies(loop)
    for model in models:
        assert_same_weights(model.state_dict(), read_model("run"), tolerance=0)
    assert accuracy(models[0]) > accuracy(loop({})) - 0.03
