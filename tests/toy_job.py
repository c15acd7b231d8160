"""A small job that learns in a moment: which of four random directions a point leans to."""

import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire


def points(count, seed):
    directions = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs @ directions).argmax(1))


def make_optimizer(kind, model):
    if kind == "sgd":
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), lr=5e-3)


def job(samples=2000, batch_size=10, optimizer="adamw", dropout=0.0, width=32, step_seconds=0.0, **fields):
    def stand_in_for_a_large_model(batch, training):
        time.sleep(step_seconds * training)
        return batch

    recipe = {
        "model": lambda: nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 4)),
        "train": lambda: points(samples, seed=1),
        "val": lambda: points(200, seed=2),
        "optimizer": lambda model: make_optimizer(optimizer, model),
        "transform": stand_in_for_a_large_model if step_seconds else None,
        "batch_size": batch_size,
    }
    return gradwire.Job(**recipe | fields)
