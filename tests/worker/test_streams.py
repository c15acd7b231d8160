"""Torch's own `torch.cuda.stream` over a stand-in for the driver, which notes the GPUs that get a context."""

import contextlib
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import toy_job
from gradwire.compression import selection
from gradwire.compression.registry import parse_codec
from gradwire.core.tensors import transfer
from gradwire.core.tensors.devices import pick_device
from gradwire.server.job.validation import Validator
from harness import PATIENCE, in_thread

SECOND_GPU = torch.device("cuda:1")


@dataclass(frozen=True)
class Stream:
    device: torch.device
    cuda_stream: str = "side"

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


class PerThread(threading.local):
    def __init__(self):
        self.gpu, self.streams = 0, {}


class Driver:
    """As under CUDA 12, selecting a GPU opens a context. Only the way out of `torch.cuda.device` avoids that."""

    def __init__(self):
        self.thread, self.contexts = PerThread(), set()

    def select(self, gpu):
        if gpu != self.thread.gpu:
            self.thread.gpu = gpu
            self.contexts.add(gpu)

    @contextlib.contextmanager
    def device(self, device):
        before = self.thread.gpu
        self.select(device.index)
        yield
        self.thread.gpu = before

    def default_stream(self, device):
        return Stream(device or torch.device("cuda", self.thread.gpu), "default")

    def current_stream(self, device):
        default = self.default_stream(device)
        return self.thread.streams.get(default.device, default)

    def set_stream(self, stream):
        self.select(stream.device.index)
        self.thread.streams[stream.device] = stream


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    for name in ("device", "default_stream", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(driver, name))
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda *_: driver.thread.gpu)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: SimpleNamespace(record=lambda stream: None))
    return driver


def test_the_codecs_thread_opens_no_context_on_the_first_gpu(driver):
    def encode():
        with side.after(taken):
            return driver.current_stream(None)

    side, taken = transfer.SideStream(SECOND_GPU), transfer.Moment(SECOND_GPU)
    assert in_thread(encode).result(PATIENCE) == Stream(SECOND_GPU)
    assert driver.contexts == {1}


def test_memory_is_pinned_on_the_gpu_that_it_is_for(driver, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: SimpleNamespace(to=lambda *_, **__: driver.thread.gpu))
    assert transfer.to_device(torch.ones(2), SECOND_GPU) == 1


def test_validation_runs_the_jobs_code_on_the_servers_gpu(driver):
    job = toy_job.job(evaluate=lambda *_: {"gpu": driver.thread.gpu})
    copy = SimpleNamespace(model=job.model(), device=SECOND_GPU, load=lambda values: None)
    no_batches = SimpleNamespace(length=0, batch_size=1, is_stream=False)
    assert Validator(job, no_batches, copy, None).run(None, 0, 0, threading.Event()).metrics == {"gpu": 1}


def test_a_plain_cuda_is_the_same_gpu_on_every_thread(monkeypatch):
    for name, answer in {"device_count": 2, "is_initialized": True, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert pick_device("cuda") == SECOND_GPU


def test_what_the_side_stream_made_is_recorded_on_the_stream_that_a_script_trains_on(driver):
    side, own, recorded = transfer.SideStream(SECOND_GPU), Stream(SECOND_GPU, "the script's"), set()
    with torch.cuda.stream(own):
        taken = transfer.Moment(SECOND_GPU)
    with side.after(taken):
        made = SimpleNamespace(is_cuda=True, record_stream=recorded.add)
    side.hand_over([made])
    assert recorded == {own, driver.default_stream(SECOND_GPU)}


def test_a_cached_tensor_stays_on_the_stream_that_made_it(monkeypatch):
    made_on, vector = [], torch.randn(54_321, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(selection, "to_device", lambda tensor, _: made_on.append(selection.current_stream(_)) or tensor)
    for stream in ("training", "side", "training", "side"):
        monkeypatch.setattr(selection, "current_stream", lambda _, stream=stream: stream)
        parse_codec("topk:0.01").encode(vector, (vector.shape,))
    assert made_on == ["training", "side"]
