"""Choosing a device."""

import os

import psutil
import torch

from gradwire.core.errors import UsageError

_COPIES_TO_SPARE = 8  # Adam's state, which a first step's peak lacks; and twice a mirror, a view and their buffers


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"unknown device {name!r}: use auto, cpu, cuda, cuda:N or mps") from None
    count = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if (device.index or 0) >= count.get(device.type, 0):
        raise UsageError(f"this machine has no device {name!r} that torch {torch.__version__} can use")
    if device.type == "cuda" and device.index is None:  # or each thread would have its own idea of it
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return device


def has_ample_room(device: torch.device, weights: int) -> bool:
    """Whether it is a GPU that training will not miss fp32 copies of so many weights on, by its peak so far."""
    if device.type != "cuda":
        return False
    reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return _COPIES_TO_SPARE * 4 * weights < reachable - torch.cuda.max_memory_allocated(device)


def room_in_memory(device: torch.device | None = None) -> int:
    """What this process could have there, if all other programs gave way."""
    if device and device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1])
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
