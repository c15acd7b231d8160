"""What the tests of scripts and of frameworks share."""

import torch
from torch import nn
from torch.nn import functional

import toy_job
from harness import PATIENCE, in_thread

EXACT = {"up": "none", "down": "none", "local_steps": 2}
POINTS = toy_job.points(640, seed=1)


def mlp(seed=0):
    model, generator = (
        nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4)),
        torch.Generator(),
    )
    for parameter in (*model[0].parameters(), *model[3].parameters()):
        parameter.data.normal_(std=0.2, generator=generator.manual_seed(seed))
    return model


def accuracy(model):
    inputs, labels = toy_job.points(500, seed=2).tensors
    return float((model.eval()(inputs).argmax(1) == labels).float().mean())


def where(cluster):
    return {"server": str(cluster.server.address)}


def step(model, optimizer, batch):
    loss = functional.cross_entropy(model(batch[0].to(model[0].weight.dtype)), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def batches(seed, count):
    return zip(*(tensor.split(10) for tensor in toy_job.points(10 * count, seed).tensors), strict=True)


def copies(loop, cluster, count=2):
    """What each of so many copies of `loop(settings)` returns, and then the summary."""
    started = [in_thread(loop, where(cluster)) for _ in range(count)]
    return [each.result(PATIENCE) for each in started], cluster.finish()


def findings(summary, kind):
    return [finding for finding in summary["findings"] if finding["kind"] == kind]
