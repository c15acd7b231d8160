"""Whether a script's processes train one model together, and how they talk. Nothing is pickled."""

from __future__ import annotations

import gc
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from gradwire.core.errors import UsageError
from gradwire.core.model.packed import is_sharded
from gradwire.core.tensors.raw import copy_into, octets

T = TypeVar("T")

LEADER = 0
# Followers wait for as long as the leader waits for a server. A dead rank shows at once, by its closed socket.
_PATIENCE = timedelta(days=365)


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_trained_by_a_group(model: nn.Module) -> bool:
    """Processes that merely share a process group are workers of their own."""
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules()):
        raise UsageError("gradwire cannot share a model under FSDP1: use fully_shard (FSDP2), or DDP")
    if not has_ranks():
        return False
    own = set(map(id, model.parameters()))
    # The script may have given the model and kept its wrapper, which leaves no mark on it.
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return any(map(is_sharded, model.parameters())) or any(own & set(map(id, each.parameters())) for each in wrappers)


def without_wrapper(model: nn.Module) -> nn.Module:
    """So that its tensors have the same names as in a copy with one process."""
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, DistributedDataParallel) else model


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 keeps gathered copies, and would go on computing with those."""
    for module in model.modules():
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            module.reshard()  # type: ignore[operator]


class Ranks:
    """Every rank makes the same calls, in the same order. Messages go by gloo, which can wait idly."""

    def __init__(self) -> None:
        self._group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self.is_leader = self.rank == LEADER

    def from_leader(self, message: object, kind: Any, sender: int = LEADER) -> Any:
        """Only the sender's `message` counts."""
        encoded = bytearray(msgspec.msgpack.encode(message)) if self.rank == sender else bytearray()
        size = torch.tensor([len(encoded)])
        distributed.broadcast(size, sender, self._group)
        encoded = encoded or bytearray(int(size))
        distributed.broadcast(torch.frombuffer(encoded, dtype=torch.uint8), sender, self._group)
        return msgspec.msgpack.decode(encoded, type=kind)

    def from_all(self, message: T) -> list[T]:
        return [self.from_leader(message, type(message), sender) for sender in range(self.count)]

    def sum(self, numbers: list[int]) -> list[int]:
        return self.add_up(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()

    def add_up(self, values: Tensor) -> Tensor:
        distributed.all_reduce(values, group=self._group)
        return values

    def merge_on_leader(self, values: Tensor) -> Tensor:
        """Each value is zero on all ranks but one. Its bytes are added, which keeps every bit."""
        if values.numel():
            distributed.reduce(octets(values), LEADER, group=self._group)
        return values

    def copy_from_leader(self, tensor: Tensor) -> None:
        """A GPU's goes by the script's own group, which all ranks have reached by now."""
        if tensor.numel():
            values = tensor.detach().contiguous()
            distributed.broadcast(octets(values), LEADER, self._group if values.is_cpu else None)
            copy_into(tensor, values) if values.data_ptr() != tensor.data_ptr() else None
