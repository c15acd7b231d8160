"""The job file that the wizard writes for a new user."""

STARTER = '''"""A gradwire job: telling two spirals apart. Put your own model and data in their place."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire


def make_model():
    return nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def spirals(count, seed):
    """Any torch Dataset of (input, label) pairs will do. Only the server loads it."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radius = 0.2 + 2 * torch.rand(count, generator=generator)
    angle = 3 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(points + 0.1 * torch.randn(count, 2, generator=generator), labels)


job = gradwire.Job(
    model=make_model,
    train=lambda: spirals(50_000, seed=1),
    val=lambda: spirals(2_000, seed=2),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
    schedule="cosine",
    batch_size=64,
    # The default loss is cross-entropy. For another: loss=lambda model, batch: ...
)
'''
