import copy
import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import gradwire
import toy_job
from gradwire.core.errors import UsageError
from gradwire.core.job.dividing import slice_batch
from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import Weights
from gradwire.core.settings.declared import Settings
from gradwire.server.model.global_model import GlobalModel
from gradwire.worker.job.engine import TorchEngine
from harness import EXACT, MODES, Cluster, read_model, train
from reference import assert_equals_one_process, assert_same_weights, fixed_order, train_alone, train_exactly
from simulated import simulate

every_mode = pytest.mark.parametrize("mode", MODES)
SAMPLES = 60


class SeededApart:
    """Builds with a generator of its own, since threads that build at once would share torch's."""

    def __init__(self, build):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self._model = build()

    def __call__(self):
        return copy.deepcopy(self._model)


def make_job(model, samples=SAMPLES, **fields):
    return toy_job.job(samples, **{"model": SeededApart(model), "sampler": fixed_order(samples), "val": None} | fields)


def mlp():
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4))


def with_batch_norm():
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


def tokens():
    ids = torch.randint(20, (SAMPLES,), generator=torch.Generator().manual_seed(0))
    return TensorDataset(ids, (ids + 1) % 20)


def engine_for(job, **settings):
    model = job.model()
    return model, TorchEngine(
        job, Weights(Layout(model), torch.device("cpu")), torch.device("cpu"), Settings(**settings)
    )


@every_mode
def test_batch_norm_on_one_worker_equals_one_process(mode):
    job = make_job(with_batch_norm, optimizer="sgd")
    exact = {"sync": {}, "async": {"staleness": 0}, "local": {"local_steps": 2}}[mode]
    summary = train(job, 1, mode=mode, up="none", down="none", **exact)
    assert_same_weights(read_model(summary["folder"]), train_alone(job, 1).state_dict())


@every_mode
def test_batch_norm_scores_like_one_process_and_its_variance_stays_positive(mode, monkeypatch):
    variances, step = [], GlobalModel.step

    def watched(self, *arguments, **keywords):
        result = step(self, *arguments, **keywords)
        variances.append(float(self.buffers[1].min()))
        return result

    monkeypatch.setattr(GlobalModel, "step", watched)
    job = make_job(with_batch_norm, 3000, batch_size=20, schedule="linear", val=lambda: toy_job.points(500, 2))
    epochs = 4  # past the steep part of the curve
    outer = {"local_steps": 4, "outer_momentum": 0.5} if mode == "local" else {}
    summary = simulate(job, 3, mode=mode, epochs=epochs, **outer)
    alone = train_alone(job, 3, epochs=epochs, factor=lambda before, after: 1 - before).eval()
    inputs, labels = job.val().tensors
    assert summary["validation"]["metrics"]["accuracy"] > (alone(inputs).argmax(1) == labels).float().mean() - 0.05
    assert len(variances) == summary["rounds"]
    assert min(variances) >= 0


class OddBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("level", torch.tensor(0.0))
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("mask", torch.tensor([0, -math.inf, math.nan]))
        self.register_buffer("private", torch.ones(4), persistent=False)
        self.empty = nn.Parameter(torch.zeros(0))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        self.calls += 1
        self.seen[1] = True
        self.level = self.level + 1  # replaced, not changed in place
        return self.layer(inputs) * self.private * self.scale + self.empty.sum()


@every_mode
@pytest.mark.parametrize("workers", [1, 2])
def test_integer_boolean_scalar_and_empty_buffers(mode, workers):
    saved = read_model(train(make_job(OddBuffers), workers, mode=mode)["folder"])
    expected = OddBuffers().state_dict()
    assert {k: (v.dtype, v.shape) for k, v in saved.items()} == {k: (v.dtype, v.shape) for k, v in expected.items()}
    assert saved["seen"].tolist() == [False, True, False]
    torch.testing.assert_close(saved["mask"], expected["mask"], equal_nan=True)
    fewest = 6 if workers == 1 else 1
    assert fewest <= saved["calls"] - 2**40 <= 6
    assert fewest <= saved["level"] <= 6


def test_a_buffer_that_grows_is_named():
    class Growing(OddBuffers):
        def forward(self, inputs):
            self.nothing = torch.zeros(5, 3)
            return self.layer(inputs)

    with pytest.raises(gradwire.GradwireError, match="buffer nothing changed its shape"):
        train(make_job(Growing), 1)


def tied():
    model = nn.Sequential(nn.Embedding(20, 50), nn.Tanh(), nn.Linear(50, 20, bias=False))
    model[2].weight = model[0].weight
    return model


@every_mode
def test_tied_weights_stay_tied_and_travel_once(mode):
    summary = assert_equals_one_process(make_job(tied, train=tokens, optimizer="sgd"), mode)
    saved = read_model(summary["folder"])
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()
    for worker in summary["workers"].values():
        assert worker["raw_bytes"] == 4000 * worker["pushes"]
        assert worker["pull_bytes"] < 4400


def mostly_frozen():
    model = nn.Sequential(nn.Linear(16, 500), nn.Linear(500, 500), nn.Linear(500, 4))
    model[:2].requires_grad_(False)
    return model


@every_mode
def test_frozen_weights_cost_no_traffic_and_stay_out_of_rolling_checkpoints(mode):
    job = toy_job.job(SAMPLES, model=SeededApart(mostly_frozen), sampler=fixed_order(SAMPLES))
    job = gradwire.Job(**vars(job) | {"optimizer": lambda model: torch.optim.Adagrad(model.parameters())})
    summary = assert_equals_one_process(job, mode)
    assert summary["weights"] == 2004
    for worker in summary["workers"].values():
        assert worker["pull_bytes"] + worker["model_bytes_up"] + worker["model_bytes_down"] < 150_000
    sizes = {path.name[:5]: path.stat().st_size for path in Path(summary["folder"], "checkpoints").iterdir()}
    assert sizes["round"] < 100_000 < 1_000_000 < sizes["froze"]


@every_mode
def test_a_worker_with_other_frozen_weights_pulls_the_servers(mode):
    job, other = (
        make_job(mostly_frozen, optimizer="sgd"),
        make_job(lambda: (torch.rand(1), mostly_frozen())[1], optimizer="sgd"),
    )
    with Cluster(job, mode=mode, up="none", down="none", **{"staleness": 0} if mode == "async" else {}) as cluster:
        cluster.add_worker(other)
        summary = cluster.finish()
    assert summary["workers"]["w0"]["pull_bytes"] > 1_000_000
    assert_same_weights(read_model(cluster.folder), train_alone(job, 1).state_dict())


class SometimesUnused(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.rare, self.unused = nn.Linear(16, 4), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, inputs):
        return self.used(inputs) + (self.rare(inputs) if inputs[0, 0] > 0.5 else 0)


def decaying_job():
    job = make_job(SometimesUnused)
    return gradwire.Job(**vars(job) | {"optimizer": lambda m: torch.optim.AdamW(m.parameters(), 0.01, weight_decay=1)})


@every_mode
def test_a_parameter_moves_only_in_steps_that_used_it(mode):
    assert_equals_one_process(decaying_job(), mode, epochs=2)


@every_mode
@pytest.mark.parametrize("codec", ["sign", "topk:0.5"])
def test_an_unused_parameter_does_not_move_under_a_lossy_codec(mode, codec):
    job = decaying_job()
    saved = read_model(train(job, mode=mode, up=codec, down=codec, epochs=2)["folder"])
    assert torch.equal(saved["unused.weight"], job.model().unused.weight)
    assert not torch.equal(saved["used.weight"], job.model().used.weight)


def with_optimizer(job, optimizer):
    return gradwire.Job(**vars(job) | {"optimizer": optimizer})


@every_mode
@pytest.mark.parametrize("kind", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_embedding_gradients(mode, kind):
    job = make_job(lambda: nn.Embedding(20, 20, sparse=True), train=tokens)
    job = with_optimizer(job, lambda model: getattr(torch.optim, kind)(model.parameters(), lr=0.1))
    assert_equals_one_process(job, mode, {"micro_batch": 4})


@every_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_models_of_other_precisions_keep_their_type_and_small_steps_add_up(mode, dtype):
    def constant():
        model = nn.Linear(16, 4, bias=False).to(dtype)
        nn.init.ones_(model.weight)
        return model

    # Each step is 2e-4, which neither bf16 nor fp16 can take from 1.
    job = make_job(constant, 800, loss=lambda model, batch: model.weight.float().sum())
    job = with_optimizer(job, lambda model: torch.optim.SGD(model.parameters(), lr=2e-4))
    summary, round_batches = train_exactly(job, mode)
    expected = torch.full((4, 16), 1 - 2e-4 * 80 / round_batches).to(dtype)
    torch.testing.assert_close(read_model(summary["folder"])["weight"], expected, rtol=0, atol=1e-5)


@every_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_follow_an_fp32_process(mode, dtype):
    job = make_job(lambda: mlp().to(dtype), optimizer="sgd", val=lambda: toy_job.points(20, 2))
    summary, round_batches = train_exactly(job, mode)
    expected = train_alone(make_job(lambda: mlp().to(dtype).float(), optimizer="sgd"), round_batches).to(dtype)
    assert_same_weights(read_model(summary["folder"]), expected.state_dict(), tolerance=3e-3)
    assert math.isfinite(summary["validation"]["loss"])


@every_mode
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_an_fp32_process(mode, precision):
    types = set()

    def loss(model, batch):
        types.add((logits := model(batch[0])).dtype)
        return functional.cross_entropy(logits.float(), batch[1])

    job = make_job(mlp, optimizer="sgd", loss=loss)
    assert_equals_one_process(job, mode, {"precision": precision}, tolerance=2e-3)
    assert types == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}


def test_an_fp16_overflow_is_tried_again_on_an_intact_batch():
    def loss(model, batch):
        return 1000 * functional.cross_entropy(model(batch.pop("x").mul_(2)).float(), batch["y"])

    job = make_job(mlp, loss=loss)
    batch = dict(zip("xy", toy_job.points(10, 1).tensors, strict=True))
    scaled, plain = (engine_for(job, precision=p)[1].compute(batch, 10, 0) for p in ("fp16", "fp32"))
    assert scaled.norm == pytest.approx(plain.norm, rel=0.01)
    assert plain.norm * 2**14 > 65504


@every_mode
def test_channels_last(mode):
    formats = set()

    def model():
        layers = nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 6, 2, padding=1), nn.Conv2d(6, 4, 3), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def loss(model, batch):
        formats.add(model[1].weight.is_contiguous(memory_format=torch.channels_last))
        return functional.cross_entropy(model(batch[0]), batch[1])

    assert_equals_one_process(make_job(model, loss=loss), mode)
    assert formats == {True}


@pytest.mark.parametrize(("mode", "backend"), [("sync", "eager"), ("async", "eager"), ("local", "aot_eager")])
def test_a_compiled_model_trains_and_saves_under_plain_names(mode, backend):
    plain = make_job(mlp, optimizer="sgd")
    job = gradwire.Job(**vars(plain) | {"model": lambda: torch.compile(plain.model(), backend=backend)})
    assert_equals_one_process(job, mode, alone=plain)


@pytest.mark.skipif(not os.environ.get("GRADWIRE_TEST_HUGE"), reason="needs 10 GB of memory: set GRADWIRE_TEST_HUGE=1")
def test_a_tensor_over_2_gib_is_pulled_and_saved():
    class Huge(nn.Module):
        def __init__(self, mark):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(2**29 + 1024), requires_grad=False)
            self.table[-16:] = mark
            self.layer = SeededApart(lambda: nn.Linear(16, 4))()

        def forward(self, inputs):
            return self.layer(inputs * self.table[-16:])

    small = make_job(lambda: nn.Linear(16, 4))
    with Cluster(gradwire.Job(**vars(small) | {"model": lambda: Huge(1)}), **EXACT) as cluster:
        cluster.add_worker(gradwire.Job(**vars(small) | {"model": lambda: Huge(0)}))
        assert cluster.finish()["workers"]["w0"]["pull_bytes"] > 2**31
    saved = torch.load(cluster.folder / "model.pt", weights_only=True, mmap=True)
    assert saved["table"][-17:].tolist() == [0] + [1] * 16
    torch.testing.assert_close(saved["layer.weight"], train_alone(small, 1).weight.detach())
    for path in (cluster.folder / "model.pt", *(cluster.folder / "checkpoints").iterdir()):
        path.unlink()


OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["sync", "local"])  # the server steps, or the worker
def test_every_torch_optimizer_with_groups_a_schedule_and_clipping(mode, kind):
    def optimizer(model):
        groups = [{"params": [model[0].weight], "lr": 0.003}, {"params": [model[2].weight]}]
        return getattr(torch.optim, kind)(groups, lr=0.01)

    def factor(before, after):
        return min(1, after / 0.4) * (1 + math.cos(math.pi * max(0, before - 0.4) / 0.6)) / 2

    job = with_optimizer(make_job(mlp, schedule="cosine", warmup=0.4, clip=0.2), optimizer)
    assert_equals_one_process(job, mode, factor=factor, tolerance=1e-3 if kind == "Muon" else 1e-5)  # it uses bf16


@every_mode
def test_a_schedule_of_ones_own(mode):
    job = make_job(mlp, schedule=lambda progress: 0.1 if progress > 0.4 else 1)
    assert_equals_one_process(job, mode, factor=lambda before, after: 0.1 if before > 0.4 else 1)


@pytest.mark.parametrize(
    ("optimizer", "complaint"),
    [
        (lambda m: torch.optim.LBFGS(m.parameters()), "LBFGS computes the loss again"),
        (lambda m: torch.optim.SGD(mlp().parameters()), "a weight that is not the model's"),
        (lambda m: torch.optim.SGD([*m.parameters(), nn.Parameter(torch.ones(1))]), "a weight that is not the model's"),
        (lambda m: {"optimizer": torch.optim.SGD(m.parameters())}, "returned a dict, not a torch optimizer"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(optimizer, complaint):
    with pytest.raises(UsageError, match=complaint):
        train(with_optimizer(make_job(mlp), optimizer))


@every_mode
def test_micro_batches_halve_until_they_fit(mode, caplog):
    sizes = set()

    def loss(model, batch):
        if len(batch[1]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.update([len(batch[1])] * model.training)
        return functional.cross_entropy(model(batch[0]), batch[1])

    assert_equals_one_process(make_job(mlp, loss=loss), mode)
    assert sizes == {2, 3}
    assert "out of memory: computing 3 samples at once" in caplog.text
    assert "BatchNorm" not in caplog.text


def test_a_real_lack_of_memory_halves_the_batch():
    def loss(model, batch):
        torch.empty(2**60 if len(batch[1]) > 5 else 1, dtype=torch.uint8)
        return functional.cross_entropy(model(batch[0]), batch[1])

    assert engine_for(make_job(mlp, loss=loss))[1].compute(toy_job.points(10, 1).tensors, 10, 0).weight == 10


def test_micro_batches_warn_under_batch_norm_and_leave_no_single_sample(caplog):
    _, engine = engine_for(make_job(with_batch_norm), micro_batch=3)
    assert engine.compute(toy_job.points(10, 1).tensors, 10, 0).weight == 10
    assert "BatchNorm now sees 3 samples" in caplog.text


def test_batches_of_every_form_can_be_divided():
    ragged, rows = [torch.zeros(length) for length in (3, 5, 2)], torch.arange(3)
    images, labels = slice_batch((ragged, rows), 3, 1, 3)
    assert ([len(image) for image in images], labels.tolist()) == ([5, 2], [1, 2])
    part = slice_batch({"x": rows, "names": ["a", "b", "c"], "boxes": [{"n": 1}, {"n": 2}, {"n": 3}], "k": 7}, 3, 2, 3)
    assert part == {"x": 2, "names": ["c"], "boxes": [{"n": 3}], "k": 7}
    assert slice_batch([rows[:2], ("a", "b")], 2, 1, 2) == [1, ("b",)]
    with pytest.raises(ValueError, match="cannot divide"):
        slice_batch({"flat": torch.zeros(11)}, 3, 0, 1)


@pytest.mark.parametrize(
    ("workers", "batch_size", "settings", "worker_settings"),
    [
        (2, 1, {"mode": "sync", "round_batches": 3}, {}),
        (1, 1, {"mode": "sync", "round_batches": 3}, {}),
        *((1, 3, {"mode": mode}, {"micro_batch": 1}) for mode in MODES),
    ],
)
def test_batches_of_3_and_300_tokens_weigh_as_the_joined_batch(workers, batch_size, settings, worker_settings):
    ids = torch.randint(20, (3, 300), generator=torch.Generator().manual_seed(0))
    labels = (ids + 1) % 20
    labels[0, 3:] = labels[2] = -100
    items = [{"input_ids": i, "labels": y, "attention_mask": y >= 0} for i, y in zip(ids, labels, strict=True)]
    job = make_job(tied, 3, train=lambda: items, batch_size=batch_size, optimizer="sgd")
    summary = train(job, workers, worker_settings, up="none", down="none", **settings)
    joined = job.model()
    functional.cross_entropy(joined(ids).flatten(0, 1), labels.flatten()).backward()
    job.optimizer(joined).step()
    assert_same_weights(read_model(summary["folder"]), joined.state_dict())


def test_a_wrapped_pretrained_model_trains_in_training_mode_and_frozen_parts_stay_in_eval():
    def model():
        pretrained, teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        return nn.Sequential(pretrained.eval(), teacher.eval().requires_grad_(False), nn.BatchNorm1d(4).eval())

    built, _ = engine_for(make_job(model))
    assert [built[0][1].training, built[1][1].training, built[2].training] == [True, False, False]
