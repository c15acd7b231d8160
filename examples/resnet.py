"""A small ResNet with BatchNorm, trained by SGD on Fashion-MNIST (Zalando Research, MIT licence).

gradwire run examples/resnet.py --workers 2 --epochs 3
"""

import torch
from torch import Tensor, nn

import gradwire
from gradwire.jobs.fashion import DEBIAN_FOLDER, load, normalise


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = nn.Identity() if inputs == outputs and stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def make_model() -> nn.Module:
    return nn.Sequential(
        convolution(1, 16, 3, stride=2),
        nn.ReLU(),
        Block(16, 16, stride=1),
        Block(16, 32, stride=2),
        Block(32, 64, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def job(data: str = DEBIAN_FOLDER) -> gradwire.Job:
    return gradwire.Job(
        model=make_model,
        train=lambda: load(data, "train"),
        val=lambda: load(data, "t10k"),
        transform=normalise,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4),
        schedule="linear",
        warmup=0.04,
        batch_size=64,
        static=True,
    )
