"""Why a server cannot be reached, and what to try. ZeroMQ does not say, so a plain socket asks."""

from __future__ import annotations

import socket

from gradwire.core.settings.address import Address

SILENT = (
    "nothing answers: the machine is off or has another address, or a firewall or router drops the call. "
    "Open or forward the port, or use an SSH tunnel or a VPN (see docs/friends.md)"
)
REFUSED = (
    "the machine refuses the call: no server listens on that port yet. "
    "Check the port, and that the server runs with --bind 0.0.0.0:PORT if it is on another machine"
)
NO_ROUTE = "there is no route to that machine: check the address, that it is on, and this machine's network or VPN"
MUTE = "the call is taken, but nothing is said: the server is suspended, or another program has that port"
HANGS_UP = "the call is taken and dropped, as by a tunnel with no server behind it: check where the tunnel leads"
FOREIGN = "something answers, but it is not a gradwire server: check the port"

# What no waiting mends. Each follows "the server at HOST:PORT".
NO_TOKEN = (
    "needs a token: pass as --token the one that it printed, or one that its owner makes with "
    "`gradwire control RUN invite NAME`. A server that printed none lets in only its owner's account on its own machine"
)
WRONG_TOKEN = (
    "refused this token, which is another run's or was revoked: ask for the current one. "
    "For a server of your own that uses no token, drop --token and GRADWIRE_TOKEN"
)
NEEDLESS_TOKEN = "uses no token: drop --token and GRADWIRE_TOKEN"
UNPROVEN = "runs with --insecure, so it cannot prove whose it is: get a copy of the job, and name it after `work`"

_PATIENCE_SECONDS = 2.5  # Windows takes two to report a refusal
_GREETING_BYTES = 32


def failed_call(address: Address) -> str | None:
    """None if it works by now."""
    try:
        socket.create_connection((address.host, address.port), _PATIENCE_SECONDS).close()
    except ConnectionRefusedError:
        return REFUSED
    except OSError:
        return NO_ROUTE
    return None


def greeting(address: Address) -> tuple[bytes | None, str]:
    """The security mechanism of the ZeroMQ server there, and the obstacle if it names none of ours."""
    try:
        with socket.create_connection((address.host, address.port), _PATIENCE_SECONDS) as probe:
            probe.sendall(b"\xff" + bytes(8) + b"\x7f\x03")  # the signature and major version of ZMTP 3
            answer = probe.makefile("rb").read(_GREETING_BYTES)
    except ConnectionError as error:
        return None, REFUSED if isinstance(error, ConnectionRefusedError) else HANGS_UP
    except OSError:
        return None, FOREIGN
    is_zeromq = len(answer) == _GREETING_BYTES and answer[0] == 0xFF
    return answer[12:].rstrip(b"\0") if is_zeromq else None, FOREIGN if answer else HANGS_UP
