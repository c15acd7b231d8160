"""A script whose model FSDP2 shards in awkward ways, and which counts as large. Without torchrun it is unsharded.

Usage: sharded_script.py NAME WAY=SERVER..., as for group_script.py.
"""

import contextlib
import sys
from unittest.mock import patch

import torch
from group_script import DATA, DEVICE, EPOCHS, RANK, RANKS, loss_on, meet, whole
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.data import DataLoader, DistributedSampler

import gradwire
from gradwire.compression.codec import Codec
from gradwire.core.model import fragments, layout
from gradwire.core.tensors import devices, spool
from gradwire.core.tensors.checksum import BLOCK
from gradwire.worker.script.group.placement import Placement
from gradwire.worker.script.group.sharded import Sharded

WIDTH, FAILING_STEP = 301, 7


@contextlib.contextmanager
def as_large():
    with (
        patch.object(spool, "LARGE_WEIGHTS", BLOCK),
        patch.object(fragments, "LEAST_WEIGHTS", BLOCK),
        patch.object(layout, "PIECE_WEIGHTS", 10_000),
    ):
        yield


def without_room():
    """As on a GPU that the model fills."""
    return patch.object(devices, "_COPIES_TO_SPARE", 10**12)


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(size, WIDTH) for size in (16, WIDTH, WIDTH, WIDTH))
        self.head, self.gate, self.unused = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 1), nn.Linear(3, 5)

    def forward(self, values):
        for layer in self.layers:
            values = layer(values).tanh()
        return self.head(values) * self.gate(values).sigmoid()


def sharded(model, words):
    mesh = init_device_mesh(DEVICE, (RANKS, 1), mesh_dim_names=("copies", "shards")) if "hybrid" in words else None
    by_columns = (lambda weight: Shard(weight.ndim - 1) if weight.shape[-1] == 16 else None) if RANKS == 2 else None
    offload = CPUOffloadPolicy() if "offloaded" in words else OffloadPolicy()
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, shard_placement_fn=by_columns, offload_policy=offload)
    return model


@torch.no_grad()
def edit(model, epoch):
    model.layers[1].bias.clamp_(-0.05, 0.05)
    if epoch == 0:
        model.layers[0].weight.mul_(0.5), model.layers[2].weight.mul_(model.layers[2].weight > -0.03)


def counting(owner, name, sizes, size_of):
    """Notes how many values each call of a method has dealt with."""
    own = getattr(owner, name)

    def method(*arguments):
        result = own(*arguments)
        sizes.append(size_of(arguments, result))
        return result

    return patch.object(owner, name, method)


def train(way, server, size=5):
    words = way.split("+")
    model = Network(int("other" in words)).to(DEVICE, torch.float64 if "double" in words else torch.float32)
    model = sharded(model, words) if distributed.is_initialized() else model
    loader = DataLoader(DATA, size, sampler=DistributedSampler(DATA, shuffle=False) if RANKS > 1 else None)
    kind, rate = (torch.optim.Adam, 0.001) if "adam" in words else (torch.optim.SGD, 0.1)
    optimizer, where = kind(model.parameters(), rate), {"server": server, "name": sys.argv[1]} if server else {}
    encoded, gathered, steps = [], [], 0
    with (
        contextlib.suppress(ZeroDivisionError),
        counting(
            Codec, "_payload", encoded, lambda arguments, _: sum(torch.Size(each).numel() for each in arguments[2])
        ),
        without_room() if "crowded" in words else contextlib.nullcontext(),
        gradwire.join(model, optimizer, **where) as run,
        counting(Placement, "gather", gathered, lambda _, result: result.numel()),
        counting(Sharded, "_gathered", gathered, lambda _, result: result.numel()),
    ):
        for epoch in range(EPOCHS):
            for inputs, labels, _ in loader if "private" in words else run.batches(loader):
                optimizer.zero_grad()
                loss_on(model, inputs.to(model.head.weight.dtype), labels).backward()
                optimizer.step()
                steps += 1
                if "fails" in words and steps == FAILING_STEP:
                    raise ZeroDivisionError
            edit(model, epoch) if "edits" in words else None
    return {"state": whole(model.state_dict()), "encoded": encoded, "gathered": gathered}


if __name__ == "__main__":
    meet()
    with as_large():
        for way, server in (word.split("=") for word in sys.argv[2:]):
            torch.save(train(way, server), f"{sys.argv[1]}-{way}-{RANK}.pt")
