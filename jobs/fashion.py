"""A small convnet on Fashion-MNIST (Zalando Research, MIT licence)."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gradwire

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
PIXEL_MEAN = 0.286
PIXEL_DEVIATION = 0.353


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 512),
        nn.ReLU(),
        nn.Linear(512, 10),
    )


def read_idx(folder: str, name: str, header_bytes: int) -> Tensor:
    plain = Path(folder).expanduser() / name
    packed = plain.with_name(f"{name}.gz")
    if not (plain.exists() or packed.exists()):
        raise FileNotFoundError(
            f"{packed} is missing. Install Debian's dataset-fashion-mnist, "
            "or name a folder with the four Fashion-MNIST files: --arg data=FOLDER"
        )
    content = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)


def load(folder: str, split: str) -> TensorDataset:
    """Images stay uint8, a quarter of the bytes of floats, until `normalise` sees them on the worker."""
    images = read_idx(folder, f"{split}-images-idx3-ubyte", header_bytes=16).view(-1, 1, 28, 28)
    return TensorDataset(images, read_idx(folder, f"{split}-labels-idx1-ubyte", header_bytes=8))


def normalise(batch: list[Tensor], training: bool) -> tuple[Tensor, Tensor]:
    images, labels = batch
    return (images.float() / 255 - PIXEL_MEAN) / PIXEL_DEVIATION, labels.long()


def job(data: str = DEBIAN_FOLDER) -> gradwire.Job:
    return gradwire.Job(
        model=make_model,
        train=lambda: load(data, "train"),
        val=lambda: load(data, "t10k"),
        transform=normalise,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
        schedule="linear",
        warmup=0.043,
        batch_size=64,
        static=True,
    )
