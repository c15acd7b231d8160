"""ZeroMQ holds the parts of a message that has no end, and shows none of them."""

import contextlib
import socket

import pytest

from gradwire.protocol.backlog import Backlog, bytes_received
from harness import wait_until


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
