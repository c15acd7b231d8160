"""The server's end of the link."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from gradwire.core import clock
from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Closed, ServerEnd
from gradwire.protocol.sockets.link import Link, waiting_frames
from gradwire.protocol.sockets.pending import PendingConnections
from gradwire.protocol.stream import MAX_FRAME_BYTES, Frame, frame, read_header
from gradwire.protocol.tokens import ServerKeys


@dataclass(frozen=True)
class _Caller:
    route: bytes
    key: bytes  # the public key that it proved; empty on an open port
    descriptor: int = field(compare=False)


class Listener(Link, ServerEnd):
    def __init__(self, address: Address, timeout: float, keys: ServerKeys | None = None) -> None:
        resolved = address.resolve()[0]
        super().__init__(messages.FROM_WORKER, timeout)
        self._peer_of: dict[bytes, int] = {}
        self._callers: dict[int, _Caller] = {}
        self._own_key = zmq.curve_public(keys.token.client_secret) if keys else b""
        self._guests: Mapping[bytes, str] = {}
        self._guest_names: dict[int, str] = {}
        self._router = self._new_socket(zmq.ROUTER)
        self._router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._router.setsockopt(zmq.BACKLOG, limits.MAX_WORKERS)
        self._router.setsockopt(zmq.IPV6, resolved.is_ipv6)
        self._poller.register(self._router, zmq.POLLIN)
        self._pending = PendingConnections(
            self._router, lambda descriptor: self._backlog.watch(descriptor, MAX_FRAME_BYTES)
        )
        self._poller.register(self._pending.events, zmq.POLLIN)
        self._gate = self._require(keys) if keys else None
        try:
            self._router.bind(f"tcp://{resolved}")
        except zmq.ZMQError as error:
            self.close()
            if error.errno == zmq.EADDRINUSE:
                raise GradwireError(
                    f"port {address.port} is in use on {address.host}; name another with --bind"
                ) from None
            raise UsageError(f"cannot listen on {address}: {error.strerror}") from None
        port = self._router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.address = Address(address.host, int(port))
        self._pending.port = self.address.port

    def set_guests(self, guests: Mapping[bytes, str]) -> None:
        self._guests = dict(guests)

    def guest_of(self, peer: int) -> str | None:
        return self._guest_names.get(peer)

    def next_event(self, timeout: float) -> object | None:
        event = super().next_event(timeout)
        if isinstance(event, Closed):  # not before, or a guest's last messages would pass for the owner's
            self._guest_names.pop(event.peer, None)
        return event

    def _require(self, keys: ServerKeys) -> zmq.Socket[bytes]:
        """Without an answering gate, CURVE would admit anyone who knows the server's public key."""
        gate = self._new_socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self._poller.register(gate, zmq.POLLIN)
        self._router.setsockopt(zmq.CURVE_SERVER, 1)
        self._router.setsockopt(zmq.CURVE_SECRETKEY, keys.secret)
        self._router.setsockopt(zmq.ZAP_DOMAIN, b"gradwire")
        return gate

    def _serve_sockets(self, ready: dict[Any, int], now: float) -> None:
        self._pending.serve(self._pending.events in ready, now)
        if self._gate is not None and self._gate in ready:
            version, request, *_, mechanism, raw_key = self._gate.recv_multipart()
            key = z85.encode(raw_key) if mechanism == b"CURVE" else None
            status = b"200" if key == self._own_key or key in self._guests else b"400"
            self._gate.send_multipart([version, request, status, b"", key or b"", b""])
        if self._router in ready:
            for route, origin, data in waiting_frames(self._router, routed=True):
                key = str(origin.get("User-Id")).encode() if self._gate is not None else b""
                caller = _Caller(route, key, int(origin.get(zmq.SRCFD)))
                self._backlog.note_message(caller.descriptor)
                self._hear(caller, data, now)

    def _hear(self, caller: _Caller, data: bytes, now: float) -> None:
        if (peer := self._peer_of.get(caller.route)) is not None:
            if self._callers[peer] == caller:
                self._take_frame(peer, data)
                return
            self._close(peer, "the connection was lost")  # anyone may claim a route that has fallen free
        if refusal := self._greet(caller, data, now):
            with contextlib.suppress(zmq.ZMQError):
                self._router.send_multipart([caller.route, frame(Frame.CLOSE, refusal.encode())], zmq.NOBLOCK)

    def _greet(self, caller: _Caller, data: bytes, now: float) -> str | None:
        try:
            version, kind, _ = read_header(data)
        except PeerError as error:
            return str(error)
        if version != limits.PROTOCOL_VERSION:
            return f"the server speaks protocol version {limits.PROTOCOL_VERSION}, not {version}"
        if kind != Frame.OPEN:
            return None if kind == Frame.CLOSE else "the server has closed this connection"
        if len(self._streams) >= self._pending.max_sessions:
            return f"the server has its limit of {self._pending.max_sessions} connections"
        guest = self._guests.get(caller.key)
        if guest is None and caller.key != self._own_key:
            return "this token has been revoked"
        peer = next(self._peer_ids)
        self._peer_of[caller.route], self._callers[peer] = peer, caller
        if guest is not None:
            self._guest_names[peer] = guest
        self._pending.enter(caller.descriptor, peer, now)
        self._open(peer, limits.MAX_STRANGER_BYTES, now)
        return None

    def _send_frame(self, peer: int, data: bytes) -> None:
        self._router.send(self._callers[peer].route, _MORE_NOW)
        self._router.send(data, zmq.NOBLOCK)

    def _peers_on(self, descriptor: int) -> list[int]:
        return [peer for peer, caller in self._callers.items() if caller.descriptor == descriptor]

    def _on_closed(self, peer: int) -> None:
        caller = self._callers.pop(peer)
        del self._peer_of[caller.route]
        self._pending.leave(caller.descriptor, peer, clock.now())


_MORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)
