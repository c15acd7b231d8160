"""Sending the owner's data files, piece by piece, to whoever has been sent the script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gradwire.core.errors import PeerError
from gradwire.core.project.data_files import DataFile
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import ServerEnd

_MOST_QUEUED_BYTES = 4 * limits.DATA_WINDOW_BYTES


class DataRequests:
    def __init__(self, files: Sequence[DataFile], link: ServerEnd) -> None:
        self._files, self._link = {file.digest: file for file in files}, link
        self._queued = Counter[int]()  # bytes in all, by peer

    def answer(self, peer: int, request: messages.WantData) -> None:
        """Raises PeerError."""
        file, traffic = self._files.get(request.digest), self._link.traffic(peer)
        if file is None or traffic is None or request.offset >= file.size:
            raise PeerError("it asks for data that is not on offer")
        if self._queued[peer] - traffic.sent[messages.Lane.PULL] > _MOST_QUEUED_BYTES:
            raise PeerError("it asks for more data than it takes")
        size = min(limits.DATA_PIECE_BYTES, file.size - request.offset)
        try:
            with file.path.open("rb") as opened:
                opened.seek(request.offset)
                piece = opened.read(size)
        except OSError:
            piece = b""
        if len(piece) != size:
            self._link.send(
                peer, messages.Refusal(f"{file.name} has changed on its owner's machine since the run began")
            )
            return
        self._queued[peer] += size
        self._link.send(peer, messages.DataPiece(request.digest, request.offset), [piece])

    def forget(self, peer: int) -> None:
        del self._queued[peer]
