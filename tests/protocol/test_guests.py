"""Further keys that the gate admits, each under a name."""

import contextlib

import pytest
import zmq

from gradwire.core.settings.address import Address
from gradwire.protocol.endpoint import Closed, Opened
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.sockets.listener import Listener
from gradwire.protocol.stream import HEADER, Frame, frame
from gradwire.protocol.tokens import ServerKeys, Token
from harness import PATIENCE, wait_until
from impostors import expect

KEYS = ServerKeys.generate()
GUEST_PUBLIC, GUEST_SECRET = zmq.curve_keypair()
GUEST = Token(KEYS.token.server_public, GUEST_SECRET)


@pytest.fixture
def listener():
    with contextlib.closing(Listener(Address("127.0.0.1", 0), PATIENCE, KEYS)) as listening:
        listening.set_guests({GUEST_PUBLIC: "ada"})
        listening.start()
        yield listening


@contextlib.contextmanager
def dealer(listener, token, route=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as raw:
        raw.linger, raw.rcvtimeo = 0, 1000 * PATIENCE
        token.present_on(raw)
        if route:
            raw.routing_id = route
        raw.connect(f"tcp://{listener.address}")
        raw.send(frame(Frame.OPEN))
        yield raw


def last_words(raw):
    while (reply := raw.recv())[4] != Frame.CLOSE:
        pass
    return reply[HEADER.size :].decode()


@pytest.mark.parametrize(("token", "name"), [(GUEST, "ada"), (KEYS.token, None)], ids=["guest", "owner"])
def test_a_peer_has_its_name_until_its_end_is_heard_of(listener, token, name):
    with dealer(listener, token) as raw:
        raw.send(b"noise")
        last_words(raw)
    assert listener.guest_of(expect(listener, Opened).peer) == name
    assert listener.guest_of(expect(listener, Closed).peer) is None


def test_a_removed_guest_stays_until_dropped_and_cannot_come_back(listener):
    with dealer(listener, GUEST) as raw:
        peer = expect(listener, Opened).peer
        listener.set_guests({})
        raw.send(frame(Frame.PING, bytes(8)))
        while raw.recv()[4] != Frame.PONG:
            pass
        listener.drop(peer, "goodbye")
        assert last_words(raw) == "goodbye"
        raw.send(frame(Frame.OPEN))
        assert "revoked" in last_words(raw)
    with contextlib.closing(Dialer(listener.address, PATIENCE, GUEST)) as dialer:
        dialer.start()
        assert "refused this token" in str(expect(dialer, Exception))


def test_a_guest_does_not_inherit_a_session_by_claiming_its_route(listener):
    with dealer(listener, KEYS.token, b"route"):
        owner = expect(listener, Opened).peer

    events = []

    def claim():
        """It is ignored until the server has noticed that the first has gone, which a failed ping may show first."""
        with dealer(listener, GUEST, b"route"):
            events.append(listener.next_event(0.5))
        return isinstance(events[-1], Opened)

    wait_until(claim)
    closed, opened = filter(None, events)
    assert (type(closed), closed.peer, closed.reason) == (Closed, owner, "the connection was lost")
    assert listener.guest_of(opened.peer) == "ada"
