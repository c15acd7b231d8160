"""Scripts whose model is on a GPU, with gradwire's copies beside it or on the host."""

import contextlib
import gc

import pytest
import torch
from group_script import DEVICE
from sharded_script import Network, as_large, edit, without_room

import gradwire
from gradwire.core.model import weights
from harness import Cluster, in_thread, read_model
from loops import EXACT, POINTS, copies
from reference import assert_same_weights

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
PLACES = {"on the GPU": [], "on the host": [without_room], "on the host and its disk": [without_room, as_large]}


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    monkeypatch.setattr(weights, "_CROSSING_AT_ONCE", 20_000)
    with contextlib.ExitStack() as stack:
        for each in PLACES[request.param]:
            stack.enter_context(each())
        yield request.param


def script(first, devices, dtype=torch.float32, is_editing=False):
    def loop(settings):
        device = devices.pop()
        (model := Network(0).to(device, dtype)).load_state_dict(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        with gradwire.join(model, optimizer, **settings) as run:
            for epoch in range(3):
                for inputs, labels in run.batches(torch.utils.data.DataLoader(POINTS, 16)):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(inputs.to(device, dtype)), labels.to(device)).backward()
                    optimizer.step()
                edit(model, epoch) if is_editing else None
        return model.cpu().state_dict()

    return loop


@pytest.mark.parametrize("is_editing", [False, True])
def test_one_copy_trains_the_model_that_the_script_does_alone(place, is_editing):
    loop = script(Network(0).state_dict(), [DEVICE] * 2, is_editing=is_editing)
    with Cluster(None, **EXACT) as cluster:
        (own,), summary = copies(loop, cluster, 1)
    assert summary["status"] == "completed" and not cluster.seen("resync")
    assert_same_weights(own, read_model(cluster.folder), tolerance=0)
    assert_same_weights(own, loop({}), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("codecs", [("topk:0.05", "topk:0.1"), ("sign", "int8"), ("lowrank:2", "int4")])
def test_copies_on_a_gpu_and_on_a_cpu_end_with_the_same_bits(place, dtype, codecs):
    loop = script(Network(0).state_dict(), [DEVICE, DEVICE, "cpu"], dtype, is_editing=True)
    with Cluster(None, min_workers=3, local_steps=2, up=codecs[0], down=codecs[1]) as cluster:
        owned, summary = copies(loop, cluster, 3)
    assert summary["status"] == "completed" and not cluster.seen("resync")
    assert summary["loss"] < 0.8 * summary["losses"]["first"]
    for own in owned:
        assert_same_weights(own, read_model(cluster.folder), tolerance=0)


@pytest.mark.parametrize("is_full", [True, False])
def test_the_copies_move_to_the_gpu_only_if_a_step_leaves_room(is_full, monkeypatch):
    def held(settings):
        gc.collect()  # or the last run's copies would be freed during this one
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48))).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with gradwire.join(model, optimizer, **settings):
            for _ in range(8):
                torch.empty(activations, dtype=torch.uint8, device=DEVICE)
                optimizer.zero_grad(), model(torch.ones(2, 1024, device=DEVICE)).square().sum().backward()
                optimizer.step()
            return torch.cuda.memory_allocated() - before

    copy = 48 * 4 * 2**20
    activations, room = 20 * copy, (24 if is_full else 40) * copy
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (room - torch.cuda.memory_reserved(), room))
    _, alone = (in_thread(held, {}).result() for _ in range(2))  # the first run also allocates cuBLAS's workspaces
    with Cluster(None, device="cpu", local_steps=2) as cluster:
        (joined,), _ = copies(held, cluster, 1)
    assert (joined - alone) / copy == pytest.approx(0 if is_full else 2.5, abs=0.1 if is_full else 0.6)
