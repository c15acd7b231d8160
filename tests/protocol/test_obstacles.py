"""What a worker says when it cannot reach its server."""

import contextlib
import socket

import psutil
import pytest
import zmq

from gradwire.core.errors import GradwireError
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages, obstacles
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.stream import Frame, frame
from harness import PATIENCE, free_port, in_thread, wait_until


@contextlib.contextmanager
def dialing(port):
    with contextlib.closing(Dialer(Address("127.0.0.1", port), PATIENCE)) as dialer:
        dialer.start()
        yield dialer


def test_a_refused_port():
    with dialing(free_port()) as dialer:
        wait_until(lambda: dialer.obstacle == obstacles.REFUSED)


@pytest.mark.skipif(not psutil.LINUX, reason="other systems refuse when the backlog is full")
def test_a_silent_port(monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        with dialing(full.getsockname()[1]) as dialer:
            assert dialer.obstacle == obstacles.SILENT
            dialer.obstacle = "the connection was lost"
            wait_until(lambda: dialer.obstacle != "the connection was lost")
            assert dialer.obstacle == obstacles.SILENT


@pytest.mark.parametrize(
    ("answer", "obstacle"),
    [
        (None, obstacles.MUTE),
        (b"", obstacles.HANGS_UP),
        (b"SSH-2.0-OpenSSH_9.2p1 Debian-2+deb12u3\r\n", obstacles.FOREIGN),
    ],
    ids=["mute", "hangs up", "foreign"],
)
def test_a_port_that_something_else_has(answer, obstacle):
    def answer_all():
        while True:
            with other.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as other, dialing(other.getsockname()[1]) as dialer:
        if answer is not None:
            in_thread(answer_all)
        wait_until(lambda: dialer.obstacle == obstacle)


def test_a_server_that_keeps_sending_malformed_headers_is_given_up():
    sessions = 0
    with zmq.Context() as context, context.socket(zmq.ROUTER) as server:
        server.linger = 0
        with dialing(server.bind_to_random_port("tcp://127.0.0.1")) as dialer:
            while not isinstance(event := dialer.next_event(0), Exception):
                route, data = server.recv_multipart() if server.poll(10) else (None, None)
                if data == frame(Frame.OPEN):
                    sessions += 1
                    assert sessions <= 3
                    server.send_multipart([route, frame(Frame.WHOLE, *messages.encode(messages.Status()))])
                    server.send_multipart([route, frame(Frame.WHOLE, b"\x01\0\0\0\xc1")])
    with pytest.raises(GradwireError, match="keeps sending what cannot be used: a malformed message"):
        raise event
    assert sessions == 3
