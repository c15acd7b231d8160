"""The processes that make up one worker, and how they talk. Rank 0 leads. Nothing is pickled."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

LEADER = 0
# Followers wait for as long as the leader waits for a server. A dead rank shows at once, by its closed socket.
_PATIENCE = timedelta(days=365)


class RankLost(BaseException):
    """The ranks cannot go on together. Not an Exception, so that it is never taken for the failure of a batch."""


class Ranks:
    """Messages go by gloo, which can wait idly. A GPU's tensors go by NCCL, and only once all ranks are ready."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store, rank, count = next(rendezvous("env://", timeout=_PATIENCE))
        # torchrun's store outlives a restart, and with it the addresses of the dead ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = distributed.PrefixStore(f"attempt-{attempt}", store)  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_PATIENCE)
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()
        self._tensor_group = distributed.new_group(backend="nccl") if has_nccl else None
        self._is_broken = False
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
        self.followers = range(1, self.count)

    @property
    def is_broken(self) -> bool:
        return self._is_broken

    def close(self) -> None:
        if not self._is_broken:  # NCCL would wait for the lost rank
            distributed.destroy_process_group()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """After any error in here, the ranks no longer agree on what comes next."""
        try:
            yield
        except Exception as error:
            self._is_broken = True
            raise RankLost(str(error).strip().partition("\n")[0]) from error

    def send(self, rank: int, message: bytes) -> None:
        distributed.send(torch.tensor([len(message)]), rank)
        distributed.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank)

    def receive(self, rank: int) -> memoryview:
        size = torch.zeros(1, dtype=torch.int64)
        distributed.recv(size, rank)
        message = torch.empty(int(size), dtype=torch.uint8)
        distributed.recv(message, rank)
        return message.numpy().data

    @torch.no_grad()
    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        """As one run of bytes: many small broadcasts are slow, and not every dtype can be sent."""
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if not tensors:
            return
        pieces = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors]
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        distributed.broadcast(joined, LEADER, group=self._tensor_group)
        if self.rank != LEADER:
            for tensor, own, received in zip(tensors, pieces, joined.split([len(p) for p in pieces]), strict=True):
                if received.data_ptr() != tensor.data_ptr():
                    tensor.copy_(own.copy_(received).view(tensor.dtype).view(tensor.shape))  # `own` is aligned

    def sum_on_leader(self, tensor: Tensor) -> None:
        distributed.reduce(tensor, LEADER, group=self._tensor_group)
