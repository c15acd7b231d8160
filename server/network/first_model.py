"""A server with no job, until the first script has given it a model."""

from __future__ import annotations

import logging

import psutil

from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.model.base import Origin
from gradwire.core.model.layout import Entry, read_tensors
from gradwire.core.tensors.raw import DTYPES
from gradwire.core.text import format_bytes, printable
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Endpoint
from gradwire.server.run.setup import RunSetup

log = logging.getLogger(__name__)


class FirstModelUpload:
    """One script at a time uploads its model. Those who knocked meanwhile get the real offer afterwards."""

    def __init__(self, setup: RunSetup, link: Endpoint) -> None:
        self._setup, self._link = setup, link
        self._knocked: set[int] = set()
        self._proposals: dict[int, int] = {}  # peer -> bytes; the first is uploading

    def hear(self, peer: int, message: messages.Message, body: memoryview) -> None:
        match message:
            case messages.Knock():
                self._knocked.add(peer)
                self._link.send(peer, self._setup.offer)
            case messages.Propose() if message.model_bytes > (memory := psutil.virtual_memory().total) / 2:
                self._refuse(
                    peer,
                    f"a model of {format_bytes(message.model_bytes)} does not fit the server's {format_bytes(memory)}",
                )
            case messages.Propose() if peer not in self._proposals:
                self._proposals[peer] = message.model_bytes
                if len(self._proposals) == 1:
                    self._call_next()
            case messages.FirstModel() if peer == next(iter(self._proposals), None):
                try:
                    values = read_tensors(_checked(message.layout, message.origin), body)
                    self._setup.adopt(message.layout, values, message.is_adaptive, message.origin, message.seed)
                    log.info("the run trains the %s of the first script", printable(message.name))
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
            self._call_next()

    def _call_next(self) -> None:
        for peer, size in list(self._proposals.items())[:1]:
            self._link.raise_limit(peer, limits.payload_limit(2 * size))  # doubles count there as fp32
            self._link.send(peer, messages.Upload())

    def _refuse(self, peer: int, reason: str) -> None:
        self._link.send(peer, messages.Refusal(reason[: limits.MAX_TEXT_LENGTH]))
        self._link.drop(peer, "its model was refused")


def _checked(entries: list[Entry], origin: Origin) -> list[Entry]:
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
    held = {name for name, entry in own.items() if entry.is_held}
    named = held | {entry.name for entry in entries if entry.tied_to in held}
    if origin.adapter and not named >= set(origin.adapter.keys.values()):
        raise PeerError("its adapter names a tensor that it has not sent")
    return [entry for entry in own.values() if entry.is_held]
