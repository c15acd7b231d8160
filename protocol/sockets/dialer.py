"""The worker's end of the link. It dials again and again, with a fresh socket so that nothing old is delivered."""

from __future__ import annotations

from collections import deque
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from gradwire.core import clock
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages, obstacles
from gradwire.protocol.endpoint import WorkerEnd
from gradwire.protocol.sockets.link import Link, waiting_frames
from gradwire.protocol.stream import HEADER, MAGIC, Frame, frame, read_header
from gradwire.protocol.tokens import Token
from gradwire.protocol.user_secret import own_keys

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1.0
_FAILURES_BEFORE_DIAGNOSIS = 3  # a tunnel with no server behind it, or a server on its way out, also breaks a handshake
_MAX_MALFORMED_SESSIONS = 3  # in a row
_BROKEN_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH,
    zmq.EVENT_DISCONNECTED,
)


class Dialer(Link, WorkerEnd):
    def __init__(self, address: Address, timeout: float, token: Token | None = None) -> None:
        """With no token it takes turns as its user, whom a server of theirs knows, and as nobody, for an open one."""
        own = own_keys()
        super().__init__(messages.FROM_SERVER, timeout)
        self._address = address
        self._tokens = deque([token] if token else [own.token, None] if own else [None])  # the first is in use
        self._has_token = token is not None and token != (own and own.token)
        self._dealer: zmq.Socket[bytes] | None = None
        self._monitor: zmq.Socket[bytes] | None = None
        self._peer: int | None = None
        self._dialed = address
        self._attempts = 0
        self._is_first_choice = True  # of the host's addresses; the others often fail for reasons of their own
        self._is_connected = False
        self._broken_handshakes = 0
        self._malformed_sessions = 0
        self._due = 0.0  # when to dial, or to give up on a handshake

    def _serve_sockets(self, ready: dict[Any, int], now: float) -> None:
        if self._dealer is not None and self._dealer in ready and self._peer is not None:
            self._read(self._dealer)
        if self._monitor is not None and self._monitor in ready:
            event = recv_monitor_message(self._monitor)
            if event["event"] == zmq.EVENT_CONNECTED:
                self._backlog.watch(int(event["value"]))
            self._on_socket_event(event["event"], now)
        if self._peer is None and now >= self._due:
            self._dial(now) if self._dealer is None else self._time_out()

    def _time_out(self) -> None:
        if self._is_connected or self._is_first_choice:
            self.obstacle = obstacles.MUTE if self._is_connected else obstacles.SILENT
        self._hang_up()

    def _read(self, dealer: zmq.Socket[bytes]) -> None:
        for _, origin, data in waiting_frames(dealer):
            self._backlog.note_message(int(origin.get(zmq.SRCFD)))
            if self._peer is None:
                return
            if data[:2] == MAGIC and len(data) >= HEADER.size and read_header(data)[0] != limits.PROTOCOL_VERSION:
                versions = f"version {read_header(data)[0]} and this gradwire version {limits.PROTOCOL_VERSION}"
                self._give_up(UsageError(f"the server speaks protocol {versions}; install the same release on both"))
                return
            self._take_frame(self._peer, data)

    def _dial(self, now: float) -> None:
        self._attempts += 1
        try:
            candidates = self._address.resolve()
        except UsageError as error:
            self.obstacle = str(error)
            self._due = now + _LONGEST_PAUSE_SECONDS
            return
        self._dialed = candidates[(self._attempts - 1) % len(candidates)]
        self._is_first_choice, self._is_connected = self._dialed == candidates[0], False
        self._dealer = self._new_socket(zmq.DEALER)
        self._dealer.setsockopt(zmq.IPV6, self._dialed.is_ipv6)
        self._dealer.setsockopt(zmq.RECONNECT_IVL, 60_000)  # we redial first; -1 would discard what is still unread
        if token := self._tokens[0]:
            token.present_on(self._dealer)
        self._monitor = self._dealer.get_monitor_socket(addr=f"inproc://monitor-{next(self._peer_ids)}")
        self._poller.register(self._dealer, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._dealer.connect(f"tcp://{self._dialed}")
        self._due = now + limits.HANDSHAKE_SECONDS

    def _on_socket_event(self, event: int, now: float) -> None:
        if self._peer is not None:
            if event == zmq.EVENT_DISCONNECTED and self._dealer is not None:
                self._read(self._dealer)  # the server's last words
                if self._peer is not None:
                    self._close(self._peer, "the connection was lost")
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._attempts = self._broken_handshakes = 0
            self._peer = next(self._peer_ids)
            self._open(self._peer, limits.MAX_SERVER_HEADER_BYTES, now)
            if not self._transmit(self._peer, frame(Frame.OPEN)):
                self._close(self._peer, "the connection was lost")
        elif event == zmq.EVENT_CONNECTED:
            self._is_connected = True
            if self.obstacle in (obstacles.SILENT, obstacles.REFUSED, obstacles.NO_ROUTE):
                self.obstacle = obstacles.MUTE
        elif event in _BROKEN_HANDSHAKE:
            self._hang_up()
            self._tokens.rotate()
            self._broken_handshakes += 1
            if self._broken_handshakes >= _FAILURES_BEFORE_DIAGNOSIS:
                self._diagnose()
        elif event == zmq.EVENT_CONNECT_RETRIED:
            self._hang_up()
            if self._is_first_choice:
                self.obstacle = obstacles.failed_call(self._dialed) or self.obstacle

    def _diagnose(self) -> None:
        """A refused key gives no detail, but every ZeroMQ server says in its greeting whether it wants one."""
        mechanism, obstacle = obstacles.greeting(self._dialed)
        tried = {b"CURVE" if token else b"NULL" for token in self._tokens}
        if mechanism in tried and self._broken_handshakes < 2 * _FAILURES_BEFORE_DIAGNOSIS:
            return  # it may have come up just now
        if mechanism == b"CURVE":
            problem = obstacles.WRONG_TOKEN if self._has_token else obstacles.NO_TOKEN
        elif mechanism == b"NULL" and mechanism not in tried:
            problem = obstacles.NEEDLESS_TOKEN if self._has_token else obstacles.UNPROVEN
        else:
            self._broken_handshakes = 0
            self.obstacle = obstacle
            return
        self._give_up(UsageError(f"the server at {self._address} {problem}"))

    def _give_up(self, error: GradwireError) -> None:
        self.post(error)
        self._running = False

    def _hang_up(self) -> None:
        if self._dealer is not None and self._monitor is not None:
            self._dealer.disable_monitor()
            for closing in (self._dealer, self._monitor):
                self._poller.unregister(closing)
                closing.close(linger=None if self._peer else 0)
        self._dealer = self._monitor = self._peer = None
        patient = self._broken_handshakes == 0 and self._attempts > 1
        pause = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * self._attempts) if patient else _FIRST_PAUSE_SECONDS
        self._due = clock.now() + pause

    def _send_frame(self, peer: int, data: bytes) -> None:
        if self._dealer is not None:
            self._dealer.send(data, zmq.NOBLOCK)

    def _on_closed(self, peer: int) -> None:
        self._malformed_sessions = 0
        self._hang_up()

    def _on_malformed(self, peer: int, cause: str) -> None:
        in_a_row = self._malformed_sessions + 1
        super()._on_malformed(peer, cause)
        self._malformed_sessions = in_a_row
        if in_a_row >= _MAX_MALFORMED_SESSIONS:
            self._give_up(GradwireError(f"the server at {self._address} keeps sending what cannot be used: {cause}"))
