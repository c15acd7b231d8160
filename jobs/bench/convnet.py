"""A convnet of 103,000 weights on Fashion-MNIST (Zalando Research, MIT licence), trained by SGD with momentum."""

import dataclasses
import functools

import torch
from torch import nn

import gradwire
from gradwire.jobs import fashion

_load = functools.cache(fashion.load)  # a simulation builds the job once for each worker


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def job(data: str = fashion.DEBIAN_FOLDER, rate: float = 0.03) -> gradwire.Job:
    return dataclasses.replace(
        fashion.job(data),
        model=make_model,
        train=lambda: _load(data, "train"),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), rate, momentum=0.9),
        batch_size=32,
        static=False,
    )
