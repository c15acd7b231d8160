"""What ZeroMQ has read from each connection and not handed over.

It keeps the parts of a message until the last has come, sets no limit on their number, and shows none of them.
So the system's own count of each connection's bytes is watched.
"""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradwire.protocol.limits import MAX_BACKLOG_BYTES

_COUNT = struct.Struct("=Q")


@dataclass
class _Connection:
    ends: tuple[Any, Any]
    allowed: int
    settled: int = 0  # the count of bytes when a message last came through
    has_delivered: bool = False


class Backlog:
    def __init__(self) -> None:
        self._connections: dict[int, _Connection] = {}  # by descriptor

    def watch(self, descriptor: int, first_bytes: int = MAX_BACKLOG_BYTES) -> None:
        """Until it closes. It may send `first_bytes` before its first message comes through."""
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
            self._connections[descriptor] = _Connection(_ends(connection), first_bytes)

    def note_message(self, descriptor: int) -> None:
        if watched := self._connections.get(descriptor):
            watched.has_delivered, watched.allowed = True, MAX_BACKLOG_BYTES

    def cut_overfull(self) -> list[int]:
        """Their descriptors. ZeroMQ sees the end of each, and frees its parts."""
        cut = []
        for descriptor, watched in list(self._connections.items()):
            try:
                with borrowed(descriptor) as connection:
                    if _ends(connection) != watched.ends:
                        raise OSError("ZeroMQ has closed it, and the number now means something else")
                    received = bytes_received(connection)
                    if watched.has_delivered:
                        watched.settled, watched.has_delivered = received, False
                    elif received - watched.settled > watched.allowed:
                        connection.shutdown(socket.SHUT_RDWR)
                        cut.append(descriptor)
                        del self._connections[descriptor]
            except OSError:
                del self._connections[descriptor]
        return cut


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """A socket that ZeroMQ owns."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def bytes_received(connection: socket.socket) -> int:
    """0 on a system that does not tell."""
    figures, offset = b"", 0
    if sys.platform == "linux":  # tcpi_bytes_received of tcp_info
        figures, offset = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128
    elif sys.platform == "darwin":  # tcpi_rxbytes of TCP_CONNECTION_INFO
        figures, offset = connection.getsockopt(socket.IPPROTO_TCP, 0x106, 112), 88
    elif sys.platform == "win32":  # BytesIn of TCP_INFO_v0, by SIO_TCP_INFO
        room, version, filled = ctypes.create_string_buffer(88), ctypes.c_uint32(0), ctypes.c_uint32(0)
        request = (ctypes.c_size_t(connection.fileno()), ctypes.c_uint32(0xD8000027), ctypes.byref(version), 4)
        ctypes.windll.ws2_32.WSAIoctl(*request, room, len(room), ctypes.byref(filled), None, None)
        figures, offset = room.raw[: filled.value], 56
    return int(_COUNT.unpack_from(figures, offset)[0]) if len(figures) >= offset + _COUNT.size else 0


def _ends(connection: socket.socket) -> tuple[Any, Any]:
    return connection.getsockname(), connection.getpeername()
