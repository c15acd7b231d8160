"""Peers that speak the protocol by hand, so that a test can make them misbehave."""

import contextlib
import time

import torch

from gradwire.compression.registry import parse_codec
from gradwire.core.model.layout import Layout
from gradwire.protocol import messages
from gradwire.protocol.endpoint import Opened, Received
from gradwire.protocol.sockets.dialer import Dialer
from harness import PATIENCE


def expect(link, *kinds):
    """The next event, or received message, of one of these kinds."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        event = link.next_event(0.1)
        found = event.message if isinstance(event, Received) else event
        if isinstance(found, kinds):
            return found
        if isinstance(event, Exception):
            raise event
    raise AssertionError(f"no {kinds} came")


class HandWorker(contextlib.AbstractContextManager):
    def __init__(self, address, model, name="impostor"):
        self.layout, self.name = Layout(model), name
        self.link = Dialer(address, timeout=30)
        self.link.start()
        self.peer = expect(self.link, Opened).peer
        self.pushes = self.version = 0

    def send(self, message, body=()):
        self.link.send(self.peer, message, body)

    def join(self):
        self.link.raise_limit(self.peer, 2**30)
        self.send(messages.Join(self.name, self.name, self.layout.fingerprint, self.layout.frozen_digest(), None, 0))
        self.incarnation = expect(self.link, messages.Welcome).incarnation

    def next_lease(self):
        """Or the message that ends it all."""
        while True:
            message = expect(self.link, messages.Message)
            if isinstance(message, messages.Restart):
                self.generation = message.generation
                self.send(messages.Ready(message.generation))
            elif isinstance(message, messages.Contents):
                self.send(messages.Want(message.version, []))
            elif isinstance(message, messages.Flush) and message.is_final:
                self.send(messages.Flushed(self.generation))
            elif isinstance(message, messages.Update | messages.Pull):
                self.version = message.version
            is_current_lease = isinstance(message, messages.Lease) and message.generation == self.generation
            if is_current_lease or isinstance(message, messages.Refusal | messages.End):
                return message

    def payload(self, value):
        return parse_codec("none").encode(torch.full((self.layout.size,), value), self.layout.shapes)

    def push(self, lease, payload, times=1):
        self.pushes += 1
        push = messages.Push(
            self.incarnation, lease.generation, self.pushes, self.version, [lease.number], 1.0, [], len(payload), []
        )
        for _ in range(times):
            self.send(push, [payload])

    def __exit__(self, *_):
        self.link.close()
