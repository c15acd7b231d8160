"""Calls that the leader makes on its own shard, and that every other rank then makes on its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol, TypeVar, cast

import msgspec
import torch
from torch import distributed

from gradwire.compression.codec import NonFiniteError
from gradwire.core.errors import PeerError
from gradwire.worker.script.group.ranks import Ranks

_Method = TypeVar("_Method", bound=Callable[..., Any])
_WAIT_FOR_LEAVERS = timedelta(seconds=15)
_ON_ALL_ALIKE = (PeerError, NonFiniteError)  # every rank raises these at the same place, and the leader deals with them


class Call(msgspec.Struct, tag=True):
    role: str
    method: str
    arguments: list[Any]


class Callee(Protocol):
    role: str
    calls: Calls


class Calls:
    """The other ranks listen only while the loop pauses."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.is_cut_off = ranks, False  # amid a call, so the ranks are no longer in step
        self._callees: dict[str, Callee] = {}
        self._is_inside = False
        self._leavers = distributed.new_group(backend="gloo", timeout=_WAIT_FOR_LEAVERS)

    def add(self, callee: Callee) -> None:
        self._callees[callee.role] = callee

    def make(self, call: Call, own: Callable[[], Any]) -> Any:
        if self._is_inside or not self.ranks.is_leader:
            return own()
        self._is_inside = self.is_cut_off = True
        try:
            self.ranks.from_leader(call, Call)
            result = own()
        except _ON_ALL_ALIKE:
            self.is_cut_off = False
            raise
        finally:
            self._is_inside = False
        self.is_cut_off = False
        return result

    def follow(self, call: Call) -> None:
        with contextlib.suppress(*_ON_ALL_ALIKE):
            getattr(self._callees[call.role], call.method)(*call.arguments)

    def all_leave(self, is_in_step: bool) -> bool:
        """After an error. Whether every rank soon comes here too, and none from amid a call."""
        troubled = torch.tensor([int(not is_in_step)], device="cpu")
        try:
            distributed.all_reduce(troubled, group=self._leavers)
        except RuntimeError:
            return False
        return not troubled


def on_every_rank(method: _Method) -> _Method:
    """Its positional arguments travel, so they must be plain. Keywords stay with the leader."""

    @functools.wraps(method)
    def called(callee: Callee, *arguments: Any, **keywords: Any) -> Any:
        call = Call(callee.role, method.__name__, [list(each) if type(each) is range else each for each in arguments])
        return callee.calls.make(call, lambda: method(callee, *arguments, **keywords))

    return cast(_Method, called)
