"""Jobs that do unusual things end with the weights of a plain loop, or are refused by name."""

import copy
import dataclasses
import math
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import gradwire
import toy_job
from gradwire.core.errors import UsageError
from gradwire.core.job.building import copy_model
from gradwire.core.optimizers.building import unnested
from harness import Cluster, read_model, train, wait_until
from reference import assert_same_weights

POINTS = toy_job.points(60, seed=1)
EXACT = {"up": "none", "down": "none"}
WAYS = {"sync": {"mode": "sync", **EXACT}, "local": {"local_steps": 2, **EXACT}}
both_ways = pytest.mark.parametrize("way", WAYS)


def classify(model, batch):
    return functional.cross_entropy(model(batch[0]).float(), batch[1])


def make_job(model=lambda: nn.Linear(16, 4), **fields):
    def with_fixed_weights():
        built, generator = model(), torch.Generator().manual_seed(0)
        for weight in built.parameters():
            weight.data.copy_(0.3 * torch.randn(weight.shape, generator=generator))
        return built

    usual = {
        "train": lambda: POINTS,
        "sampler": lambda epoch: range(60),
        "batch_size": 6,
        "loss": classify,
        "optimizer": lambda model: SGD(model.parameters(), 0.1, 0.9),
    }
    return gradwire.Job(model=with_fixed_weights, **usual | fields)


def plain(job, epochs=1):
    model = job.model().train()
    parts = list(unnested(job.optimizer(model)))
    for _ in range(epochs):
        for batch in DataLoader(job.train(), job.batch_size):
            model.zero_grad()
            job.loss(model, batch).backward()
            for part in parts:
                part.step()
            with torch.no_grad():
                (job.after_step or id)(model)
    for part in parts:
        getattr(part, "eval", list)()
    return model


def assert_as_plain(job, way, epochs=1, **settings):
    summary = train(job, 1, out="run", epochs=epochs, **WAYS[way], **settings)
    saved, expected = read_model("run"), plain(job, epochs).state_dict()
    extra = [name for name in expected if name.endswith("_extra_state")]
    assert [saved.pop(name) for name in extra] == [expected.pop(name) for name in extra]
    assert_same_weights(saved, expected, tolerance=1e-4)
    assert (summary["status"], summary["samples"]) == ("completed", 60 * epochs)
    return summary


# Optimizers


class Rebinding(torch.optim.Optimizer):
    """Assigns .data, counts in its groups, and keeps an object, a queue and an infinity in its state."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "count": 0, "rule": torch.tanh})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                fresh = {"trace": Trace(), "least": math.inf, "kind": torch.float32}
                state = self.state.setdefault(weight, fresh)
                state["trace"].recent.append(weight.grad.clone())
                state["trace"].total = 0.5 * state["trace"].total + sum(state["trace"].recent).to(state["kind"])
                size = min(state["least"], group["lr"] / group["count"] ** 0.5)
                weight.data = weight.data - size * group["rule"](state["trace"].total)


class Trace:
    def __init__(self):
        self.total, self.recent = 0.0, deque(maxlen=3)


class SlowAndFast(torch.optim.Optimizer):
    def __init__(self, fast):
        self.fast, self.param_groups, self.state, self.defaults = fast, fast.param_groups, fast.state, {}
        self.anchors, self.count = [weight.data.clone() for weight in fast.param_groups[0]["params"]], 0

    def step(self):
        self.fast.step()
        self.count += 1
        for anchor, weight in zip(self.anchors, self.param_groups[0]["params"], strict=True):
            if self.count % 4 == 0:
                weight.data.copy_(anchor.add_(weight.data).div_(2))

    def state_dict(self):
        return {"fast": self.fast.state_dict(), "own": (self.anchors, self.count)}

    def load_state_dict(self, saved):
        self.fast.load_state_dict(saved["fast"])
        self.param_groups, self.state, (self.anchors, self.count) = (
            self.fast.param_groups,
            self.fast.state,
            saved["own"],
        )


class Averaging(SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["other"] = (self.state[weight].get("other", weight.data) + weight.data) / 2

    def eval(self):
        for weight, state in self.state.items():
            swapped = weight.data.clone()
            weight.data.copy_(state["other"])
            state["other"], state["is_swapped"] = swapped, not state.get("is_swapped")

    def train(self):
        if any(state.get("is_swapped") for state in self.state.values()):
            self.eval()


def with_hook(model, hook):
    optimizer = SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: hook(optimizer))
    return optimizer


def with_hooked_scheduler(model):
    optimizer = with_hook(model, lambda _: scheduler.step())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    return optimizer


def with_schedulers(model):
    matrix, bias = torch.optim.AdamW([model.weight], 0.05), SGD([model.bias], 0.1, 0.9)
    warm, decay = lr_scheduler.LinearLR(matrix, 0.1, total_iters=3), lr_scheduler.ExponentialLR(matrix, 0.9)
    return [matrix, bias], [
        lr_scheduler.SequentialLR(matrix, [warm, decay], [3]),
        lr_scheduler.OneCycleLR(bias, 0.2, 21),
    ]


class Counting:
    """No torch optimizer, and it counts in an attribute."""

    def __init__(self, weights):
        self.param_groups, self.steps = [{"params": list(weights)}], 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.data -= weight.grad / self.steps


OPTIMIZERS = {
    "counting": lambda model: Counting(model.parameters()),
    "rebinding": lambda model: Rebinding(model.parameters()),
    "wrapper": lambda model: SlowAndFast(SGD(model.parameters(), 0.1, 0.9)),
    "hook": lambda model: with_hook(model, lambda _: model.weight.data.clamp_(-0.2, 0.2)),
    "hooked scheduler": with_hooked_scheduler,
    "two with schedulers": with_schedulers,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_acts_on_the_users_own_parameters(kind):
    assert_as_plain(make_job(optimizer=OPTIMIZERS[kind]), "local")


@pytest.mark.parametrize("kind", [*OPTIMIZERS, "averaging"])
def test_it_does_on_the_server_too_and_across_a_resume(kind):
    job = make_job(optimizer=OPTIMIZERS.get(kind, lambda model: Averaging(model.parameters(), 0.1)), val=lambda: POINTS)
    assert_as_plain(job, "sync")
    summary = assert_as_plain(job, "sync", epochs=2, resume=True)
    assert summary["validation"]["loss"] == pytest.approx(classify(plain(job, 2), POINTS.tensors).item(), abs=1e-4)


def test_a_rate_that_the_job_has_changed_wins_over_the_checkpoints():
    train(make_job(), 1, out="run", **WAYS["sync"])
    before = read_model("run")
    train(make_job(optimizer=lambda model: SGD(model.parameters(), 0.0, 0.9)), 1, out="run", resume=True, epochs=2)
    assert_same_weights(read_model("run"), before)


def test_a_wrapper_on_a_worker_starts_from_the_pulled_weights():
    job = make_job(optimizer=OPTIMIZERS["wrapper"])
    torch.save(plain(job).state_dict(), "start.pt")
    train(job, 1, out="run", init_from="start.pt", **WAYS["local"])
    assert_same_weights(read_model("run"), plain(dataclasses.replace(job, model=lambda: plain(job))).state_dict(), 1e-4)


def test_a_joiner_takes_the_schedulers_rate_where_the_run_is():
    def optimizer(model):
        sgd = SGD(model.parameters(), 0.1)
        return sgd, lr_scheduler.LambdaLR(sgd, lambda step: float(step < 10))

    job = make_job(optimizer=optimizer)
    assert_as_plain(job, "local")
    assert_as_plain(job, "local", epochs=2, resume=True)


def test_an_optimizer_with_an_eval_mode_steps_on_the_server():
    job = make_job(optimizer=lambda model: Averaging(model.parameters(), 0.1))
    assert train(job, 1)["plan"].startswith("sync")
    with pytest.raises(UsageError, match="Averaging keeps the weights to be saved in its state"):
        train(job, 1, mode="local")


def test_an_average_outside_the_model_reaches_export():
    average, exported = nn.Linear(16, 4), []

    def follow(model):
        average.load_state_dict(model.state_dict())

    job = make_job(after_step=follow, export=lambda *_: exported.append(copy.deepcopy(average.state_dict())))
    assert_same_weights(read_model(train(job, 1)["folder"]), exported[0])


def test_a_scheduler_that_nothing_steps_is_refused():
    def optimizer(model):
        sgd = SGD(model.parameters(), 0.1)
        lr_scheduler.LambdaLR(sgd, lambda step: step / 10)
        return sgd

    with pytest.raises(UsageError, match="would stay at 0: end it with `return optimizer, scheduler`"):
        train(make_job(optimizer=optimizer))


@both_ways
def test_a_hook_sees_the_class_and_values_of_a_bf16_parameter(way):
    class Bounded(nn.Parameter):
        pass

    def model():
        layer = nn.Linear(16, 4).bfloat16()
        layer.weight = Bounded(layer.weight.data)
        return layer

    def clamp(optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            weight.data.clamp_(min=0 if isinstance(weight, Bounded) else -9)

    job = make_job(model, optimizer=lambda model: with_hook(model, clamp), loss=None)
    saved = read_model(train(job, 1, **WAYS[way])["folder"])
    assert saved["weight"].dtype == torch.bfloat16 and saved["weight"].min() == 0 > saved["bias"].min()


# Models


class Pair(nn.Module):
    def __init__(self, second_is_frozen=True):
        super().__init__()
        self.first, self.second = nn.Linear(16, 4), nn.Linear(16, 4).requires_grad_(not second_is_frozen)
        self.register_buffer("calls", torch.tensor(0))
        self.temperature = 1.0

    def forward(self, inputs):
        self.calls += self.training
        return (self.first(inputs) + self.second(inputs)) / self.temperature

    def follow(self):
        for slow, fast in zip(self.second.parameters(), self.first.parameters(), strict=True):
            slow.data = 0.8 * slow.data + 0.2 * fast.data


def before_loss(action):
    def loss(model, batch):
        if model.training:
            with torch.no_grad():
                action(model)
        return classify(model, batch)

    return loss


def set_temperature(model):
    model.temperature *= 1.1


MODELS = {
    "average in the loss": make_job(Pair, loss=before_loss(Pair.follow)),
    "average after the step": make_job(Pair, after_step=Pair.follow),
    "average that starts late": make_job(Pair, loss=before_loss(lambda m: m.calls >= 5 and m.follow())),
    "average at the last step": make_job(Pair, after_step=lambda m: m.calls == 10 and m.follow()),
    "thaw in the loss": make_job(Pair, loss=before_loss(lambda m: m.second.requires_grad_(bool(m.calls >= 3)))),
    "thaw after the step": make_job(Pair, after_step=lambda m: m.second.requires_grad_(bool(3 <= m.calls < 7))),
    "clamp in the loss": make_job(Pair, loss=before_loss(lambda m: m.first.weight.clamp_(-0.1, 0.1))),
    "attribute set by a hook": make_job(Pair, after_step=set_temperature),
    "buffer set by a hook": make_job(Pair, after_step=lambda m: m.calls.mul_(2)),
}


@both_ways
@pytest.mark.parametrize("kind", MODELS)
def test_weights_may_change_outside_the_step(kind, way):
    assert_as_plain(dataclasses.replace(MODELS[kind], val=lambda: POINTS), way)


@pytest.mark.parametrize("kind", ["average in the loss", "thaw in the loss"])
def test_weights_that_were_frozen_survive_a_resume_and_reach_every_worker(kind):
    assert_as_plain(MODELS[kind], "sync")
    assert_as_plain(MODELS[kind], "sync", epochs=2, resume=True)
    summary = train(MODELS[kind], 3, epochs=4)
    assert (summary["samples"], summary["weights"]) == (240, 136)


def test_an_average_with_no_gradient_moves_under_a_noisy_codec():
    def model():
        pair = Pair(second_is_frozen=False)
        pair.forward = pair.first.forward
        return pair

    job = make_job(model, after_step=Pair.follow)
    saved = read_model(train(job, 1, local_steps=2, up="sign", down="sign")["folder"])
    assert_same_weights(saved, plain(job).state_dict(), tolerance=0.02)


def test_edits_are_refused_in_async_mode():
    with pytest.raises(UsageError, match="a forward pass changes trained weights"):
        train(MODELS["clamp in the loss"], 1, mode="async")


@both_ways
def test_extra_state_is_trained_saved_and_resumed(way):
    class Counting(nn.Linear):
        seen = 0

        def forward(self, inputs):
            self.seen += len(inputs)
            return super().forward(inputs)

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    job = make_job(lambda: nn.Sequential(Counting(16, 4)), optimizer=lambda model: SGD(model.parameters(), 0.1))
    assert_as_plain(job, way)
    assert_as_plain(job, way, epochs=2, resume=True)
    assert read_model(train(job, 1, init_from="run", **WAYS[way])["folder"])["0._extra_state"] == {"seen": 180}


@both_ways
def test_a_layer_that_merges_on_eval_is_scored_with_its_adapter_and_saved_unmerged(way):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.weight.requires_grad_(False)
            self.adapter = nn.Parameter(torch.zeros(4, 16))

        def train(self, mode=True):
            self.weight.data += (self.training - mode) * self.adapter.data
            return super().train(mode)

        def forward(self, inputs):
            return super().forward(inputs) + self.training * inputs @ self.adapter.T

    job = make_job(Adapted, val=lambda: POINTS, metrics=lambda model, batch: {"one": 1})
    summary = assert_as_plain(job, way)
    assert summary["weights"] == 68
    assert summary["validation"]["loss"] == pytest.approx(classify(plain(job), POINTS.tensors).item(), abs=1e-4)
    assert_same_weights(read_model("run", "best.pt"), read_model("run"), tolerance=1e-5)


@both_ways
def test_a_models_own_train_rule_is_applied(way):
    class KeepsStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    assert_as_plain(make_job(lambda: KeepsStatistics(nn.BatchNorm1d(16), nn.Linear(16, 4))), way)


def test_rows_of_a_memory_are_never_blended():
    class Remembering(nn.Linear):
        def forward(self, inputs):
            self.prototypes.copy_(inputs[:4].sign())
            return super().forward(inputs)

    def model():
        layer = Remembering(16, 4)
        layer.register_buffer("prototypes", torch.ones(4, 16))
        return layer

    assert read_model(train(make_job(model), 2, **WAYS["sync"])["folder"])["prototypes"].abs().eq(1).all()


@pytest.mark.parametrize(
    ("action", "complaint"),
    [
        (lambda m: setattr(m, "calls", torch.zeros(2, dtype=torch.long)), "buffer calls changed its shape"),
        (lambda m: m.register_buffer("late", torch.ones(1)), "late was added during training"),
        (
            lambda m: prune.is_pruned(m) or prune.l1_unstructured(m.first, "weight", 0.5),
            "first.weight was resized or removed",
        ),
    ],
)
def test_a_model_that_changes_its_form_is_refused(action, complaint):
    with pytest.raises(UsageError, match=complaint):
        train(make_job(Pair, loss=before_loss(action)), 1, skip_batches=100)


def test_a_model_with_computed_weights_can_be_copied():
    model = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    model.bias.no_decay = True
    copied, inputs = copy_model(model), torch.ones(4)
    assert torch.equal(copied(inputs), model(inputs)) and copied.bias.no_decay and copied.bias is not model.bias


# Losses


def test_a_loss_that_takes_derivatives_is_validated():
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)[0].square().mean()

    job = make_job(lambda: nn.Linear(16, 4, bias=False), loss=loss, val=lambda: POINTS)
    assert assert_as_plain(job, "sync")["validation"]["loss"] == pytest.approx(
        loss(plain(job), POINTS.tensors).item(), abs=1e-5
    )


def contrastive(model, batch, noise=0.0, fits=6):
    if len(batch[0]) > fits:
        raise torch.OutOfMemoryError("out of memory")
    first, second = (functional.normalize(model(batch[0] + noise * torch.randn_like(batch[0]))) for _ in range(2))
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


@pytest.mark.parametrize(
    ("loss", "worker"),
    [
        (contrastive, {"micro_batch": 3}),
        (contrastive, {"micro_batch": 1}),
        (lambda model, batch: contrastive(model, batch, noise=0.1), {"micro_batch": 4}),
        (lambda model, batch: contrastive(model, batch, fits=4), {}),
        (lambda model, batch: classify(model, batch) * len(batch[0]), {"micro_batch": 2}),
    ],
)
def test_a_loss_that_couples_samples_is_not_computed_in_parts(loss, worker):
    with pytest.raises(UsageError, match="not the mean of its parts' losses"):
        train(make_job(loss=loss), 1, worker)


def test_a_random_loss_that_does_not_couple_them_is():
    job = make_job(loss=lambda model, batch: classify(model, (batch[0] + torch.randn_like(batch[0]), batch[1])))
    assert train(job, 1, {"micro_batch": 2})["samples"] == 60


def test_a_list_that_could_be_samples_or_fields_is_not_cut_wrongly():
    def collate(items):
        return [x.view(2, 8) for x, _ in items], [{"label": y.repeat(2)} for _, y in items]

    def loss(model, batch):
        return classify(model, (torch.stack(batch[0]).flatten(1), torch.stack([t["label"][1] for t in batch[1]])))

    job = make_job(collate=collate, loss=loss, batch_size=2)
    train(job, 1, {"micro_batch": 1}, out="run", **WAYS["sync"])
    assert_same_weights(read_model("run"), plain(make_job(batch_size=2)).state_dict(), tolerance=1e-4)


@both_ways
def test_soft_labels_train_with_the_jobs_cross_entropy(way):
    soft = TensorDataset(POINTS.tensors[0], 0.8 * functional.one_hot(POINTS.tensors[1]) + 0.05)
    job = make_job(train=lambda: soft)
    train(job, 1, out="run", **WAYS[way])
    assert_same_weights(read_model("run"), plain(job).state_dict(), tolerance=1e-4)


@pytest.mark.parametrize("column", ["label", "labels"])
def test_the_default_loss_takes_a_label_column_and_nested_lists(column):
    rows = [{"pixels": x.view(4, 4).tolist(), column: int(y), "id": "a"} for x, y in POINTS]
    job = make_job(lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 4)))
    train(dataclasses.replace(job, loss=None, train=lambda: rows), 1, out="run", **WAYS["sync"])
    assert_same_weights(read_model("run"), plain(job).state_dict(), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bool])
def test_samples_of_any_type_can_be_cached(dtype):
    stored = TensorDataset((POINTS.tensors[0] > 0).to(dtype), POINTS.tensors[1])
    job = make_job(
        train=lambda: stored, static=True, loss=lambda model, batch: classify(model, (batch[0].float(), batch[1]))
    )
    with Cluster(job, epochs=30, **WAYS["sync"]) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("end"))
    assert not cluster.seen("failure") and cluster.finish()["data_bytes"] < 20 * 10 * 100 + 30 * 10 * 60
    assert_same_weights(read_model(cluster.folder), plain(job, 30).state_dict(), tolerance=1e-3)
