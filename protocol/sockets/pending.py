"""Connections that have no session. ZeroMQ accepts any number of them, and each takes one of the process's files."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

import zmq
from zmq.utils.monitor import recv_monitor_message

from gradwire.protocol import limits
from gradwire.protocol.sockets.backlog import borrowed

_LINGER_SECONDS = 60.0  # for the end of a closed session to cross a slow link
_SWEEP_SECONDS = 0.5
_EVENTS_PER_TURN = 4096
_WANTED_FILES = (8 * limits.MAX_CONNECTIONS, 10240)  # the second is the most that macOS may allow


def raise_file_limit() -> int:
    """How many files this process may now have open."""
    if sys.platform == "win32":
        return _WANTED_FILES[0]
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return wanted
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft


class PendingConnections:
    """Follows a listening socket's connections by their descriptors, and cuts those that linger or crowd it."""

    def __init__(self, router: zmq.Socket[bytes], on_accepted: Callable[[int], None]) -> None:
        self._on_accepted = on_accepted
        files = raise_file_limit()
        # That leaves a quarter for the run itself, and for what is accepted between two looks.
        self.max_sessions = min(limits.MAX_CONNECTIONS, files * 5 // 8)
        self._max_waiting = min(limits.MAX_CONNECTIONS, files // 8)
        self.port = 0
        router.monitor("inproc://pending", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self.events: zmq.Socket[bytes] = router.context.socket(zmq.PAIR)
        self.events.setsockopt(zmq.RCVHWM, 0)  # a full monitor would block all of ZeroMQ's traffic
        self.events.connect("inproc://pending")
        self._waiting: dict[int, tuple[str, float]] = {}  # the host and the deadline, oldest first
        self._peer_on: dict[int, int] = {}
        self._sweep_at = 0.0

    def enter(self, descriptor: int, peer: int, now: float) -> None:
        self._catch_up(now)
        self._waiting.pop(descriptor, None)
        self._peer_on[descriptor] = peer

    def leave(self, descriptor: int, peer: int, now: float) -> None:
        if self._peer_on.get(descriptor) == peer:  # otherwise that connection is gone, and its number may be reused
            del self._peer_on[descriptor]
            self._wait(descriptor, now + _LINGER_SECONDS)

    def serve(self, has_events: bool, now: float) -> None:
        if not has_events and now < self._sweep_at:
            return
        self._catch_up(now)
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            for descriptor in [each for each, (_, deadline) in self._waiting.items() if now > deadline]:
                self._cut(descriptor)

    def _catch_up(self, now: float) -> None:
        with contextlib.suppress(zmq.Again):
            for _ in range(_EVENTS_PER_TURN):
                event = recv_monitor_message(self.events, zmq.NOBLOCK)
                descriptor = int(event["value"])
                self._waiting.pop(descriptor, None)
                self._peer_on.pop(descriptor, None)
                if event["event"] == zmq.EVENT_ACCEPTED:
                    self._wait(descriptor, now + limits.HANDSHAKE_SECONDS)
                    self._on_accepted(descriptor)
        if len(self._waiting) > self._max_waiting:
            self._thin_out()

    def _wait(self, descriptor: int, deadline: float) -> None:
        with contextlib.suppress(OSError), self._borrowed(descriptor) as connection:
            self._waiting[descriptor] = (connection.getpeername()[0], deadline)

    def _thin_out(self) -> None:
        """The host with the most loses its oldest, so that a flood does not cut the handshakes of others."""
        by_host: dict[str, deque[int]] = defaultdict(deque)
        for descriptor, (host, _) in self._waiting.items():
            by_host[host].append(descriptor)
        while len(self._waiting) > self._max_waiting * 7 // 8:  # some more, since this pass is over all of them
            self._cut(max(by_host.values(), key=len).popleft())

    def _cut(self, descriptor: int) -> None:
        del self._waiting[descriptor]
        with contextlib.suppress(OSError), self._borrowed(descriptor) as connection:
            connection.shutdown(socket.SHUT_RDWR)  # ZeroMQ sees the end, and closes what it owns

    @contextlib.contextmanager
    def _borrowed(self, descriptor: int) -> Iterator[socket.socket]:
        with borrowed(descriptor) as connection:
            if connection.getsockname()[1:2] != (self.port,):
                raise OSError("ZeroMQ has closed it, and the number now means something else")
            yield connection
