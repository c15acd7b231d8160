"""Tensors whose bytes are not their values: quantised by bitsandbytes or torchao, offloaded, sharded or absent."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor, nn

from gradwire.core.errors import UsageError

ABSENT = "gradwire_is_absent"  # marks a placeholder for a tensor of the base
_INT8_LEVELS = 127


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_meta or bool(quantisation_of(tensor))


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_absent(tensor: Tensor) -> bool:
    return ABSENT in vars(tensor)


def give_memory(tensor: Tensor) -> None:
    """To a placeholder."""
    if vars(tensor).pop(ABSENT, False):
        tensor.data = tensor.new_zeros(tensor.shape)


def quantisation_of(tensor: Tensor) -> str:
    """In words; empty if it has none."""
    if getattr(tensor, "quant_state", None) is not None:
        return "4 bits"
    if type(tensor).__name__ == "Int8Params" and tensor.dtype == torch.int8:
        return "8 bits"
    return f"torchao's {type(tensor).__name__}" if type(tensor).__module__.startswith("torchao.") else ""


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Of its values."""
    return tuple((getattr(tensor, "quant_state", None) or tensor).shape)


def values_of(module: nn.Module, attribute: str) -> Tensor:
    tensor = getattr(module, attribute)
    if tensor.is_meta:
        return _offloaded(module, attribute)
    if is_sharded(tensor):  # every rank must ask for it
        values: Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    elif not quantisation_of(tensor):
        values = tensor.detach()
    elif hasattr(tensor, "quant_state"):
        module.state_dict()  # which undoes the other packing that an evaluation on the CPU leaves
        values = importlib.import_module("bitsandbytes.functional").dequantize_4bit(tensor.data, tensor.quant_state)
    elif hasattr(tensor, "SCB"):
        scales = vars(module)["state"].SCB if tensor.SCB is None else tensor.SCB  # a forward pass moves them
        values = tensor.data * (scales.to(tensor.device)[:, None] / _INT8_LEVELS)
    else:
        values = getattr(tensor, "get_original_weight", tensor.dequantize)()
    return values


def _offloaded(module: nn.Module, attribute: str) -> Tensor:
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        if (stored := getattr(each, "weights_map", None)) is not None:
            values: Tensor = stored[attribute]
            return values
    raise UsageError(f"the {attribute} of a {type(module).__name__} is on the meta device, and has no values")
