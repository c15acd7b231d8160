"""What one push can do to the model, where the server has no job with which to audit it."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import gradwire
from gradwire.compression import delta as deltas
from gradwire.compression.registry import parse_codec
from gradwire.core.model.layout import Layout
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.plan import Plan
from gradwire.core.tensors.raw import raw_bytes
from gradwire.core.tensors.transfer import CPU
from gradwire.protocol.messages import Push
from gradwire.server.guard.guard import Guard
from gradwire.server.model import requests
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.true_weights import TrueWeights
from gradwire.server.run.arithmetic import Arithmetic

SIZE = 404  # a tensor of 400, and one of 4


class Run:
    def __init__(self, codec="none", payload="change", workers=3):
        module = nn.ParameterList([torch.zeros(400), torch.zeros(4)])
        module.register_buffer("mean", torch.zeros(2))
        weights = TrueWeights(Layout(module), CPU)
        job = gradwire.Job(model=lambda: module, train=list, optimizer=lambda m: torch.optim.SGD(m.parameters(), 1))
        self.model = GlobalModel(weights, Stepper(job, module, weights))
        self.arithmetic, self.ids = Arithmetic(self.model, Guard(self.model, None)), itertools.count()
        self.plan = Plan(mode="", payload=payload, closing="deadline", up=codec, down=codec, local_steps=32)
        self.workers, self.harmful = workers, {}

    def round(self, **pushes):
        """How far the weights move."""
        number, before = next(self.ids), self.model.true.clone()
        for sender, fields in pushes.items():
            answer = self.arithmetic.answer(self._request(number, sender, **fields))
            assert answer.refusal is None or answer.is_harmful
            self.harmful |= {sender: answer.refusal} if answer.is_harmful else {}
        self.closed = self.arithmetic.answer(requests.CloseRound(number, self.plan, 1.0, self.plan.down))
        return self.model.true - before

    def _request(self, number, sender, value=1.0, weight=1.0, steps=1, mean=None, samples=1, edit=None):
        encode, shapes = parse_codec(self.plan.up).encode, self.model.layout.shapes
        payload = encode(torch.ones(SIZE) * value, shapes)
        buffers = b"" if mean is None else bytes(raw_bytes(torch.full((2,), mean)))
        edits = b"" if edit is None else encode(torch.full((4,), edit), shapes[1:])
        head = ("server", 0, number, 0, [], weight, [], len(payload), [0] if buffers else [])
        push = Push(*head, 0 if self.plan.payload == "change" else None, False, [1] if edits else [], len(edits), steps)
        body = memoryview(payload + buffers + edits)
        return requests.AddPush(number, self.plan, push, body, samples, True, sender, self.workers)


@pytest.mark.parametrize("codec", ["none", "int8", "topk:1"])
@pytest.mark.parametrize("weight", [1.0, 1e9])
def test_a_vast_push_counts_as_a_usual_one_even_if_it_is_the_runs_first(codec, weight):
    moved = Run(codec).round(bad={"value": -100.0, "weight": weight}, a={}, b={})
    assert moved.tolist() == pytest.approx([1 / 3] * SIZE, rel=0.02)


def test_one_tensor_is_bounded_although_the_whole_push_is_not_large():
    value = torch.cat([torch.ones(400), torch.full((4,), -30.0)])
    moved = Run().round(a={}, b={}, bad={"value": value})
    assert moved[:400].tolist() == pytest.approx([1] * 400) and moved[400:].tolist() == pytest.approx([1 / 3] * 4)


def test_a_lone_push_that_was_cut_is_not_echoed():
    run = Run()
    for sender in "ab":
        run.round(**{sender: {}})
        assert run.closed.publication.is_echo
    run.round(bad={"value": 100.0})
    assert run.model.view.tolist() == run.model.true.tolist() == pytest.approx([3] * SIZE)


def test_buffers_claimed_samples_and_edits_are_bounded():
    run = Run(payload="gradient")
    honest = {"value": 0.0, "mean": 1.0, "edit": 1.0}
    moved = run.round(a=honest, b=honest, bad={"value": 0.0, "mean": -1e6, "samples": 10**12, "edit": -1e6})
    assert [*run.model.buffers[0].tolist(), *moved[400:].tolist()] == pytest.approx([1 / 3] * 6)


def test_a_fast_workers_longer_and_heavier_push_is_whole():
    moved = Run().round(a={}, b={}, fast={"value": 30.0, "weight": 30.0, "steps": 30})
    assert moved.tolist() == pytest.approx([902 / 32] * SIZE)


def test_two_workers_are_not_bounded():
    assert Run(workers=2).round(a={}, b={"value": 99.0}).tolist() == pytest.approx([50] * SIZE)


@pytest.mark.parametrize(
    ("fault", "word"), [({"value": 0.0}, "zeros"), ({"value": 100.0}, "norm"), ({"weight": 1e9}, "weight")]
)
def test_a_script_that_keeps_sending_zeros_or_vast_pushes_is_set_aside(fault, word):
    run = Run()
    for _ in range(15):
        run.round(a={}, b={}, bad=fault)
    assert list(run.harmful) == ["bad"] and word in run.harmful["bad"]


def test_a_script_whose_private_data_stays_hard_is_not_accused():
    run = Run()
    for number in range(200):
        easy = {"value": max(0.0, 1 - number / 20), "weight": 3.0}
        run.round(a=easy, b=easy, hard={"value": -3.0, "weight": 300.0})
    assert not run.harmful


@pytest.mark.parametrize("codec", ["none", "int8", "sign", "lowrank:2", "topk:0.1"])
@pytest.mark.parametrize(("rows", "is_on_host"), [(30, True), (300, True), (300, False)])
def test_a_deltas_figures_are_those_of_its_values(codec, rows, is_on_host, monkeypatch):
    shapes, sizes = ((rows, 300), (0,), (7,), (500, 100)), [rows * 300, 0, 7, 50_000]
    vector = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0))
    delta = parse_codec(codec).encode_with_delta(vector, shapes)[1]
    values, factors = delta.dense(), np.array([0.5, 1, 0, 0.25])
    monkeypatch.setattr(deltas, "is_on_host", lambda _: is_on_host)
    assert delta.norms(shapes) == pytest.approx([float(part.norm()) for part in values.split(sizes)], rel=1e-3)
    assert delta.dot(vector) == pytest.approx(float(values @ vector), rel=1e-3)
    assert delta.folded(11) == pytest.approx([float(values[start::11].sum()) for start in range(11)], abs=0.05)
    scaled = torch.cat([part * factor for part, factor in zip(values.split(sizes), factors, strict=True)])
    assert torch.equal(delta.scaled(shapes, factors).dense(), scaled)
