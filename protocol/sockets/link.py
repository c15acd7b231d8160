"""The thread that owns a ZeroMQ socket. Other threads hand it messages and take events from its inbox."""

from __future__ import annotations

import contextlib
import socket
import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import zmq

from gradwire.core import clock
from gradwire.protocol import messages
from gradwire.protocol.endpoint import POLL_SECONDS, Endpoint
from gradwire.protocol.sockets.backlog import Backlog
from gradwire.protocol.stream import MAX_FRAME_BYTES

_LINGER_MS = 300
_FRAMES_PER_TURN = 256
_MAX_QUEUED_FRAMES = 100_000  # the window bounds the bytes


class Link(Endpoint):
    """What the server's and the worker's sockets share."""

    def __init__(self, decoder: messages.Decoder, timeout: float) -> None:
        super().__init__(decoder, timeout)
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._backlog = Backlog()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        self._running = True
        self._thread = threading.Thread(target=self._run, name="gradwire-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._submit(lambda: setattr(self, "_running", False))
            self._thread.join()
        self._context.destroy(linger=_LINGER_MS)
        self._wake_reader.close()
        self._wake_writer.close()

    @abstractmethod
    def _serve_sockets(self, ready: dict[Any, int], now: float) -> None: ...

    @abstractmethod
    def _send_frame(self, peer: int, data: bytes) -> None:
        """Raises ZMQError."""

    def _transmit(self, peer: int, data: bytes) -> bool:
        try:
            self._send_frame(peer, data)
        except zmq.ZMQError:
            return False
        return True

    def _peers_on(self, descriptor: int) -> list[int]:
        """A worker's end has one connection at a time."""
        return list(self._streams)

    def _new_socket(self, kind: int) -> zmq.Socket[bytes]:
        created: zmq.Socket[bytes] = self._context.socket(kind)
        created.setsockopt(zmq.LINGER, _LINGER_MS)
        created.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        created.setsockopt(zmq.SNDHWM, _MAX_QUEUED_FRAMES)
        return created

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # full, so the thread is due to wake; or closed
            self._wake_writer.send(b"\0")

    def _run(self) -> None:
        checked = clock.now()
        try:
            while self._running:
                ready: dict[Any, int] = dict(self._poller.poll(int(POLL_SECONDS * 1000)))
                if self._wake_reader.fileno() in ready:
                    self._wake_reader.recv(4096)
                self._run_commands()
                now = clock.now()
                self._serve_sockets(ready, now)
                if now - checked >= POLL_SECONDS:
                    self._check_peers(now, asleep=now - checked if now - checked > 10 * POLL_SECONDS else 0.0)
                    checked = now
                self._send_all()
        except Exception as error:
            self.post(error)

    def _check_peers(self, now: float, asleep: float) -> None:
        for descriptor in self._backlog.cut_overfull():
            for peer in self._peers_on(descriptor):
                self._on_malformed(peer, "a message has no end")
        super()._check_peers(now, asleep)


def waiting_frames(source: zmq.Socket[bytes], routed: bool = False) -> Iterator[tuple[bytes, zmq.Frame, bytes]]:
    """Some of what the socket holds: route, origin and data. Further parts make a message unreadable, not larger."""
    with contextlib.suppress(zmq.Again):
        for _ in range(_FRAMES_PER_TURN):
            if source.closed:
                return
            route = source.recv(zmq.NOBLOCK) if routed else b""
            origin = part = source.recv(zmq.NOBLOCK, copy=False)  # only a frame knows its connection
            while part.more:
                part = source.recv(zmq.NOBLOCK, copy=False)
            yield route, origin, origin.bytes if part is origin else b""
