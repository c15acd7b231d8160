"""The merge rule, the view's checksum, and models in fragments."""

import pytest
import torch
from torch import nn

import toy_job
from gradwire.algorithms.merging import rules
from gradwire.algorithms.merging.merge import Merge, Zeros
from gradwire.algorithms.merging.rules import start_merge
from gradwire.compression.delta import SparseDelta
from gradwire.compression.registry import parse_codec
from gradwire.core.job.building import build_model
from gradwire.core.job.source import open_job
from gradwire.core.model import fragments
from gradwire.core.plan import Plan
from gradwire.core.tensors import checksum as checksums
from gradwire.core.tensors.checksum import BLOCK, Checksum, checksum_value
from gradwire.core.tensors.transfer import CPU
from gradwire.worker.sync import shard
from harness import MODES, read_events, read_model, train
from reference import assert_equals_one_process, cross_entropy, fixed_order
from simulated import STEP, simulate, simulation

SIZE = 1000


def plan_with(power):
    return Plan(mode="", payload="change", closing="deadline", up="", down="", merge_power=power)


def merged(pushes, power, is_dense=False):
    zeros, target = Zeros(CPU), torch.zeros(SIZE)
    merge = start_merge(plan_with(power), SIZE, zeros)
    for values, weight in pushes:
        delta = SparseDelta(SIZE, torch.tensor(list(values)), torch.tensor(list(values.values())))
        merge.add(
            parse_codec("none").encode_with_delta(delta.dense(), ((SIZE,),))[1] if is_dense else delta, weight, ""
        )
    merge.add_to(target)
    merge.release()
    assert not zeros.take(SIZE).any()
    return target[:3].tolist()


@pytest.mark.parametrize("scale", [1e-60, 1, 1e9])
@pytest.mark.parametrize("is_dense", [False, True])
def test_each_weight_is_a_weighted_mean_over_its_senders(is_dense, scale):
    pushes = [({0: 4.0, 1: 4.0}, 1 * scale), ({1: 8.0, 2: 8.0}, 3 * scale)]
    assert merged(pushes, 1.0, is_dense) == pytest.approx([4, 7, 8])
    assert merged(pushes, 0.0, is_dense) == pytest.approx([1, 7, 6])
    assert merged(pushes, 0.5, is_dense) == pytest.approx([2, 7, 24 / 12**0.5])
    assert merged(pushes, 0.7, is_dense) == pytest.approx([4 / 4**0.3, 7, 24 / (3**0.7 * 4**0.3)])


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_push_with_next_to_no_weight_has_next_to_no_say(is_dense):
    assert merged([({0: 4.0, 1: 4.0}, 1e-60), ({1: 8.0}, 1.0)], 1.0, is_dense) == pytest.approx([0, 8, 0])


@pytest.mark.parametrize("density", [0.0, 0.001, 0.02, 0.1, 0.3])
@pytest.mark.parametrize("size", [2**19, 2**19 + 12_345])
def test_a_large_model_gets_the_same_mean_however_sparse_its_pushes(size, density):
    torch.manual_seed(0)
    zeros, weights, power = Zeros(CPU), torch.tensor([1.0, 3.0, 2.0, 1.5]), 0.7
    pushes = torch.randn(4, size) * (torch.rand(4, size) < density)
    pushes[0, [0, 2**17 - 1, 2**17, size - 1]], pushes[3] = 1.0, 0.0
    senders = (weights @ (pushes != 0).float()).clamp(min=1)
    expected = 0.5 * (weights @ pushes) / (senders**power * weights.sum() ** (1 - power))
    for _ in range(2):  # the second round gets the vectors that the first gave back
        merge, target = start_merge(plan_with(power), size, zeros), torch.zeros(size)
        for push, weight in zip(pushes, weights.tolist(), strict=True):
            merge.add(SparseDelta(size, push.nonzero()[:, 0], push[push != 0]), weight, "")
        merge.add_to(target, 0.5)
        merge.release()
        torch.testing.assert_close(target, expected)


def test_a_new_merge_rule_needs_only_its_place_in_the_list(monkeypatch):
    class Standstill(Merge):
        def add(self, delta, weight, sender):
            self.weights.append(weight)

        def as_vector(self):
            return torch.zeros(self._size)

    job = toy_job.job(samples=100, optimizer="sgd")
    monkeypatch.setattr(rules, "RULES", (Standstill, *rules.RULES))
    summary = train(job, mode="local", up="int8")
    assert summary["samples"] == 100
    torch.testing.assert_close(read_model(summary["folder"]), build_model(job, 0).state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_a_tiny_weight_trains_like_any_other(mode):
    job = toy_job.job(samples=100, sampler=fixed_order(100), loss=lambda *both: (cross_entropy(*both)[0], 1e-60))
    assert_equals_one_process(job, mode)


def flip_two_odd_signs(vector):
    vector[1:4:2] *= -1


def flip_all_odd_signs(vector):
    vector[1 : 2 * BLOCK : 2] *= -1


def swap(first, second, count):
    def change(vector):
        one, other = vector[first : first + count].clone(), vector[second : second + count].clone()
        vector[first : first + count], vector[second : second + count] = other, one

    return change


@pytest.mark.parametrize(
    "change",
    [flip_two_odd_signs, flip_all_odd_signs, swap(0, 1, 1), swap(0, 1024, 1), swap(0, 2, 2), swap(0, BLOCK, BLOCK)],
)
def test_the_checksum_notices(change):
    vector = torch.randn(2 * BLOCK + 3, generator=torch.Generator().manual_seed(0))
    checksum, anew = (Checksum(len(vector), vector.device) for _ in range(2))
    before = checksum_value(checksum.refresh(vector))
    change(vector)
    assert checksum_value(checksum.refresh(vector[: 2 * BLOCK])) == checksum_value(anew.refresh(vector)) != before


@pytest.mark.parametrize("rows", [3, 64])
def test_the_checksum_is_the_same_by_the_code_for_a_gpu(rows):
    tables = torch.randn(2, rows, 1024, generator=torch.Generator().manual_seed(0)).view(torch.int32)
    assert torch.equal(checksums._sums_with_torch(tables), checksums._sums_with_numpy(tables))


@pytest.fixture
def small_fragments(monkeypatch):
    """What a large model gets: four fragments, and threads for the codecs and the passes."""
    monkeypatch.setattr(fragments, "LEAST_WEIGHTS", BLOCK)
    monkeypatch.setattr(shard, "_WEIGHTS_FOR_THREADS", 0)
    return 13_000


def test_fragments_in_the_background_equal_one_process(small_fragments):
    job = toy_job.job(samples=200, width=small_fragments, optimizer="sgd", sampler=fixed_order(200), clip=0.1)
    assert assert_equals_one_process(job, "local")["rounds"] >= 4 * 3


@pytest.mark.parametrize("codec", ["topk:0.05", "int8", "lowrank:4"])
def test_several_workers_learn_in_fragments(small_fragments, codec):
    def model():
        return nn.Sequential(nn.Linear(16, 512), nn.BatchNorm1d(512), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4))

    job = toy_job.job(model=model, batch_size=20, schedule="linear", optimizer="sgd")
    summary = simulate(job, 2, local_steps=2, up=codec, down=codec, out="run")
    assert not read_events("run", "resync") and not any(each["pushes_refused"] for each in summary["workers"].values())
    assert summary["validation"]["metrics"]["accuracy"] > 0.8
    assert read_model(summary["folder"])["1.num_batches_tracked"] > 20


def test_unequal_workers_count_by_their_work():
    def pulling_towards(target, weight):
        def loss(model, batch):
            return (model[0] - target).square().sum() / 2, weight

        fields = {"loss": loss, "val": None, "optimizer": "sgd"}
        # The rate ends near zero, so that whoever has the last few batches to itself moves little.
        return toy_job.job(model=lambda: nn.ParameterList([torch.zeros(4)]), schedule=lambda p: (1 - p) ** 3, **fields)

    with simulation(pulling_towards(0, 1), local_steps=1, up="topk:1", down="topk:1", min_workers=2) as running:
        running.add_worker(STEP), running.add_worker(STEP, source=open_job(pulling_towards(1, 9)))
        running.finish()
        assert read_model(running.folder)["0"].mean() > 0.7
