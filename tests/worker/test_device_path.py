"""The code that a GPU worker runs, on the CPU: it must not wait for the device in a step, and must copy little."""

import contextlib
import math
import threading
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import toy_job
from gradwire.compression import delta
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import GradwireError
from gradwire.core.tensors import checksum, transfer
from gradwire.worker.job.inspector import Inspector
from gradwire.worker.job.loop import Worker
from gradwire.worker.job.samples import Samples
from gradwire.worker.session import Session
from harness import read_model, train
from reference import assert_equals_one_process, cross_entropy, fixed_order

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}


class Reads(TorchFunctionMode):
    """Counts this thread's calls that would wait for a GPU. What a Readback has brought is on the host already."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls, self.copied_bytes, arrived, get = Counter(), 0, [], transfer.Readback.get
        self._arrived, self._thread = arrived, None

        def counted_get(readback):
            if threading.current_thread() is not self._thread:
                return get(readback)
            with torch._C.DisableTorchFunction():
                arrived.append(get(readback).clone())
                self.copied_bytes += arrived[-1].nbytes
            return arrived[-1]

        monkeypatch.setattr(transfer.Readback, "get", counted_get)

    def __enter__(self):
        self._thread = threading.current_thread()
        return super().__enter__()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "__name__", "") in READS and not any(arguments[0] is tensor for tensor in self._arrived):
            self.calls[function.__name__] += 1
        return function(*arguments, **keywords or {})


@pytest.fixture
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(transfer, "runs_ahead", lambda device: True)
    monkeypatch.setattr(delta, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(checksum, "_sums_with_numpy", checksum._sums_with_torch)
    monkeypatch.setattr(Inspector, "wants_a_look", False)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_after_the_first_step_the_training_thread_reads_only_late_figures(optimizer, like_a_gpu, monkeypatch):
    reads = Reads(monkeypatch)

    def counted(method):
        def call(*arguments):
            with reads if arguments[-1].batches else contextlib.nullcontext():  # the session
                return method(*arguments)

        return call

    def unpacked_on_the_host(*arguments, batch=Samples.batch):
        with torch._C.DisableTorchFunction():
            return batch(*arguments)

    monkeypatch.setattr(Session, "work", counted(Session.work))
    monkeypatch.setattr(Worker, "train", counted(Worker.train))
    monkeypatch.setattr(Samples, "batch", unpacked_on_the_host)
    job = toy_job.job(samples=1000, width=500, optimizer=optimizer, clip=1.0)
    summary = train(job, 1, local_steps=2, up="topk:0.01", down="topk:0.02")
    assert summary["rounds"] > 10
    assert not reads.calls
    assert 0 < reads.copied_bytes <= 24 * summary["batches"]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_reading_late_equals_one_process(optimizer, like_a_gpu):
    job = toy_job.job(samples=203, optimizer=optimizer, sampler=fixed_order(203), clip=0.3)
    summary = assert_equals_one_process(job, "local")
    assert summary["steps"] == 21
    assert 0 < summary["metrics"]["accuracy"] < 1


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_loss_that_is_found_late_not_to_be_finite_never_reaches_the_weights(optimizer, like_a_gpu):
    def loss(model, batch):
        return cross_entropy(model, batch)[0] * (math.nan if 157 in batch[2] else 1)

    dataset = torch.utils.data.TensorDataset(*toy_job.points(300, 1).tensors, torch.arange(300))
    job = toy_job.job(train=lambda: dataset, val=None, loss=loss, optimizer=optimizer)
    with pytest.raises(GradwireError, match="the loss is nan"):
        train(job, 1, out="run", local_steps=2)
    assert train(job, 1, out="run", resume=True, skip_batches=1)["samples"] == 290
    assert all(tensor.isfinite().all() for tensor in read_model("run").values())


def test_top_k_brings_little_more_than_its_payload_to_the_host(like_a_gpu, monkeypatch):
    vector = torch.randn(4_000_000, generator=torch.Generator().manual_seed(0))
    with Reads(monkeypatch) as reads:
        payload, sent = parse_codec("topk:0.01").encode_with_delta(vector, (vector.shape,))
    assert reads.copied_bytes < vector.nbytes / 40
    assert reads.calls.total() <= 4
    assert torch.equal(decode(payload, (vector.shape,)).dense(), sent.dense())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_large_model_learns_on_a_gpu(workers):
    job = toy_job.job(width=500_000, optimizer="sgd", schedule="linear", clip=0.01)
    summary = train(job, workers, {"device": "cuda"}, device="cuda", local_steps=2, up="topk:0.01", down="topk:0.02")
    assert summary["pull_bytes"] <= 1.01 * workers * 4 * summary["weights"]
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"]
