"""A server with no job, until the first script has given it a model."""

from __future__ import annotations

import logging
from collections import deque

import torch
from torch import Tensor

from gradwire.compression import lossless
from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.model.base import Origin
from gradwire.core.model.layout import Entry
from gradwire.core.tensors.raw import DTYPES, raw_bytes
from gradwire.core.text import printable
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Endpoint
from gradwire.server.run.setup import RunSetup

log = logging.getLogger(__name__)

_MISFIT = "a message's size does not fit the model's tensors"


class FirstModelUpload:
    """One script at a time uploads its model. Those who knocked meanwhile get the real offer afterwards."""

    def __init__(self, setup: RunSetup, link: Endpoint) -> None:
        self._setup, self._link = setup, link
        self._knocked: set[int] = set()
        self._proposals: dict[int, int] = {}  # peer -> bytes; the first is uploading
        self._arriving: _Arriving | None = None
        link.limit_inbox(4 * limits.PART_BYTES)

    def hear(self, peer: int, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Knock():
                self._knocked.add(peer)
                self._link.send(peer, self._setup.offer)
            case messages.Propose() if peer not in self._proposals:
                self._propose(peer, message)
            case messages.FirstModel() | messages.Part() | messages.FirstOrigin() if peer == next(
                iter(self._proposals), None
            ):
                try:
                    self._receive(message, body, self._proposals[peer])
                except PeerError as error:
                    self._refuse(peer, str(error))
                except GradwireError as error:
                    self._refuse(peer, str(error))
                    raise

    def offer_anew(self) -> None:
        """Once there is a model."""
        for peer in self._knocked:
            self._link.send(peer, self._setup.offer)

    def leave(self, peer: int) -> None:
        self._knocked.discard(peer)
        was_uploading = peer == next(iter(self._proposals), None)
        self._proposals.pop(peer, None)
        if was_uploading:
            self._arriving = None
            self._call_next()

    def _propose(self, peer: int, proposal: messages.Propose) -> None:
        try:
            self._setup.check_memory(proposal.model_bytes // 4, is_adaptive=False)
        except UsageError as error:
            return self._refuse(peer, str(error))
        self._proposals[peer] = proposal.model_bytes
        if len(self._proposals) == 1:
            self._call_next()
        else:
            self._link.send(peer, messages.Queued())

    def _receive(self, message: messages.Message, body: memoryview, proposed: int) -> None:
        if isinstance(message, messages.FirstModel):
            self._arriving = _Arriving(message, 2 * proposed)  # doubles count there as fp32
        if (arriving := self._arriving) is None:
            raise PeerError("its weights came before their layout")
        if isinstance(message, messages.Part):
            if message.size > limits.PART_BYTES:
                raise PeerError("a part of its model is malformed")
            arriving.add(lossless.unpack(body, message.size))
        if isinstance(message, messages.FirstOrigin):
            first, self._arriving = arriving.first, None
            self._setup.adopt(
                first.layout, arriving.finish(message.origin), first.is_adaptive, message.origin, first.seed
            )
            log.info("the run trains the %s of the first script", printable(first.name))

    def _call_next(self) -> None:
        for peer in list(self._proposals)[:1]:
            self._link.raise_limit(peer, limits.payload_limit(limits.PART_BYTES))
            self._link.send(peer, messages.Upload())

    def _refuse(self, peer: int, reason: str) -> None:
        self._link.send(peer, messages.Refusal(reason[: limits.MAX_TEXT_LENGTH]))
        self._link.drop(peer, "its model was refused")


class _Arriving:
    """Parts go straight into the tensors, so that the model is never here twice."""

    def __init__(self, first: messages.FirstModel, most_bytes: int) -> None:
        self.first, entries = first, _checked(first.layout)
        if sum(entry.nbytes for entry in entries) > most_bytes:
            raise PeerError("its model is larger than it has said")
        self._tensors = [torch.empty(entry.shape, dtype=DTYPES[entry.dtype]) for entry in entries]
        self._unfilled = deque(raw_bytes(tensor) for tensor in self._tensors if tensor.numel())

    def add(self, part: memoryview) -> None:
        while len(part):
            if not self._unfilled:
                raise PeerError(_MISFIT)
            room = self._unfilled.popleft()
            size = min(len(part), len(room))
            room[:size], part = part[:size], part[size:]
            self._unfilled.extendleft([room[size:]] * (size < len(room)))

    def finish(self, origin: Origin) -> list[Tensor]:
        if self._unfilled:
            raise PeerError(_MISFIT)
        held = {entry.name for entry in self.first.layout if entry.is_held}
        named = held | {entry.name for entry in self.first.layout if entry.tied_to in held}
        if origin.adapter and not named >= set(origin.adapter.keys.values()):
            raise PeerError("its adapter names a tensor that it has not sent")
        for tensor in self._tensors:
            tensor.view(torch.uint8).clamp_(max=1) if tensor.dtype == torch.bool else None
        return self._tensors


def _checked(entries: list[Entry]) -> list[Entry]:
    """Those that the server is to hold."""
    own: dict[str, Entry] = {}
    for entry in entries:
        dtype = DTYPES.get(entry.dtype)
        is_sound = dtype is not None and (entry.kind not in ("trained", "base") or dtype.is_floating_point)
        if (
            not is_sound
            or min(entry.shape, default=0) < 0
            or entry.size >= 2**48
            or entry.name in own
            or (entry.kind == "tied") != (entry.tied_to in own)
        ):
            raise PeerError(f"the layout's {printable(entry.name)[:200]} is malformed")
        own |= {} if entry.kind == "tied" else {entry.name: entry}
    return [entry for entry in own.values() if entry.is_held]
