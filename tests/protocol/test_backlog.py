"""ZeroMQ holds the parts of a message that has no end, and shows none of them."""

import contextlib
import socket
import time

import pytest

from gradwire.core.settings.address import Address
from gradwire.protocol import limits
from gradwire.protocol.endpoint import Closed, Opened
from gradwire.protocol.sockets.backlog import Backlog, bytes_received
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.sockets.listener import Listener
from gradwire.protocol.stream import Frame, frame
from harness import PATIENCE, wait_until
from impostors import expect


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as far:
        with server.accept()[0] as near:
            yield near, far


def carry(near, far, size):
    total = bytes_received(near) + size
    far.sendall(bytes(size))
    wait_until(lambda: bytes_received(near) >= total, "the system to count the bytes")


def test_only_bytes_that_complete_no_message_count(ends):
    (near, far), backlog = ends, Backlog()
    backlog.watch(near.fileno(), first_bytes=1000)
    carry(near, far, 900)
    assert backlog.cut_overfull() == []
    carry(near, far, 900)
    backlog.note_message(near.fileno())
    assert backlog.cut_overfull() == backlog.cut_overfull() == []


def test_a_connection_past_its_allowance_is_cut_once(ends):
    (near, far), backlog = ends, Backlog()
    backlog.watch(near.fileno(), first_bytes=1000)
    carry(near, far, 1100)
    assert (backlog.cut_overfull(), backlog.cut_overfull()) == ([near.fileno()], [])
    with contextlib.suppress(ConnectionError):
        assert far.recv(1) == b""


def shake_hands(connection, kind, sent=0):
    """By hand, since ZeroMQ itself sends no part before it has the last."""
    ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4, "big") + kind
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    connection.sendall(greeting[sent:] + bytes([4, len(ready)]) + ready)
    answer = b""
    while b"READY" not in answer:  # a part that came earlier would only break the handshake
        answer += connection.recv(100) or pytest.fail("the handshake was broken off")


def send_parts_until_cut(connection):
    """At 65 MB/s or less, so that the margin is seconds for a link whose thread is held up."""
    part = b"\x03" + (2**16).to_bytes(8, "big") + bytes(2**16)  # long, and more follows
    with pytest.raises(ConnectionError):
        for _ in range(24 * limits.MAX_BACKLOG_BYTES // len(part)):
            connection.sendall(part)
            time.sleep(0.001)


@pytest.mark.parametrize("has_session", [False, True])
def test_a_server_cuts_a_message_with_no_end(has_session, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", PATIENCE)
    with contextlib.closing(Listener(Address("127.0.0.1", 0), PATIENCE)) as listener:
        listener.start()
        with socket.create_connection(("127.0.0.1", listener.address.port), PATIENCE) as caller:
            shake_hands(caller, b"DEALER")
            if has_session:
                caller.sendall(bytes([0, len(frame(Frame.OPEN))]) + frame(Frame.OPEN))
                expect(listener, Opened)
            send_parts_until_cut(caller)
        if has_session:
            assert expect(listener, Closed).reason == "a message has no end"


def test_a_worker_cuts_a_message_with_no_end():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with contextlib.closing(Dialer(Address(*server.getsockname()), PATIENCE)) as dialer:
            dialer.start()
            while True:  # it may first offer a key
                connection = server.accept()[0]
                connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
                if b"NULL" in connection.recv(64, socket.MSG_WAITALL):
                    break
                connection.close()
            with connection:
                shake_hands(connection, b"ROUTER", sent=11)
                send_parts_until_cut(connection)
            assert expect(dialer, Closed).reason == "a message has no end"
