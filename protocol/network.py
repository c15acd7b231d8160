"""Where the server and the workers get their ends of a link. A simulation gives its own threads another network."""

from __future__ import annotations

import socket
from contextvars import ContextVar

from gradwire.core.settings.address import Address
from gradwire.protocol.endpoint import ServerEnd, WorkerEnd
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.sockets.listener import Listener
from gradwire.protocol.tokens import ServerKeys, Token


class Network:
    def host_name(self) -> str:
        return socket.gethostname()

    def listen(self, address: Address, timeout: float, keys: ServerKeys | None) -> ServerEnd:
        return Listener(address, timeout, keys)

    def dial(self, address: Address, timeout: float, token: Token | None) -> WorkerEnd:
        return Dialer(address, timeout, token)


_REAL = Network()
current: ContextVar[Network] = ContextVar("network", default=_REAL)
