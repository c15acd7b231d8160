"""Connections that say nothing, as port scanners and broken clients leave them."""

import contextlib
import socket
import urllib.request
from pathlib import Path

import psutil
import pytest
import zmq

import gradwire
from gradwire.core.settings.address import Address
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Opened
from gradwire.protocol.sockets import pending
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.sockets.listener import Listener
from gradwire.protocol.stream import Frame, frame
from gradwire.server.storage.keys import make_token
from harness import PATIENCE, TOY_JOB, free_port, read_events, read_summary, wait_until
from impostors import expect


def call(stack, port, source="127.0.0.1"):
    return stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0)))


def wait_to_be_cut(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(100):
            pass


def listen(stack):
    listener = stack.enter_context(contextlib.closing(Listener(Address("127.0.0.1", 0), PATIENCE)))
    listener.start()
    return listener


def test_a_run_with_few_files_trains_and_saves_through_a_crowd(shell):
    resource = pytest.importorskip("resource")
    if pending.raise_file_limit() < 4000:
        pytest.skip("the crowd needs more files")
    port, web, token = free_port(), free_port(), make_token()
    flags = ["--bind", f"127.0.0.1:{port}", "--web", web, "--token", token, "--checkpoint-every", "0.1s"]
    server = shell.start(
        "serve",
        TOY_JOB,
        *flags,
        "--out",
        "run",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024)),
    )
    server.wait_for("Listening")
    wait_until(lambda: read_events("run", "start"), "the link's thread, which thins a crowd")
    with contextlib.ExitStack() as stack:
        for _ in range(1100):
            call(stack, port)
            call(stack, web)
        wait_until(lambda: psutil.Process(server.process.pid).num_fds() < 256, "the crowd to be thinned")
        wait_until(lambda: page_loads(server.output.split("The report is at ")[1].split()[0]), "the page")
        gradwire.work(TOY_JOB, server=f"127.0.0.1:{port}", token=token, device="cpu")
        assert "Too many open files" not in server.finish()
    assert read_summary("run")["status"] == "completed"
    assert list(Path("run/checkpoints").iterdir())


def page_loads(url):
    with (
        contextlib.suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page,
    ):
        return page.status == 200


def test_the_file_limit_is_raised():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(512, before[0]), before[1]))
        assert pending.raise_file_limit() == resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 512
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_only_connections_without_a_session_time_out(monkeypatch):
    monkeypatch.setattr(pending, "_LINGER_SECONDS", 0.1)
    with contextlib.ExitStack() as stack:
        listener = listen(stack)
        member = stack.enter_context(contextlib.closing(Dialer(listener.address, PATIENCE)))
        monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 2.0)
        member.start()
        peer = expect(member, Opened).peer
        context, monitors = stack.enter_context(zmq.Context()), []
        for frames in ([], [frame(Frame.OPEN), frame(Frame.CLOSE)]):  # it shakes hands only; it has had its session
            idler = stack.enter_context(context.socket(zmq.DEALER))
            idler.linger, idler.reconnect_ivl = 0, -1
            monitors.append(stack.enter_context(idler.get_monitor_socket(zmq.EVENT_DISCONNECTED)))
            idler.connect(f"tcp://{listener.address}")
            for data in frames:
                idler.send(data)
        wait_to_be_cut(call(stack, listener.address.port))
        assert all(monitor.poll(1000 * PATIENCE) for monitor in monitors)
        member.send(peer, messages.Knock())
        expect(listener, messages.Knock)


@pytest.mark.skipif(not psutil.LINUX, reason="needs a second loopback address")
def test_a_crowd_from_one_host_does_not_cut_another(monkeypatch):
    monkeypatch.setattr(pending, "raise_file_limit", lambda: 80)
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", PATIENCE)
    with contextlib.ExitStack() as stack:
        port = listen(stack).address.port
        first = call(stack, port, "127.0.0.2")
        crowd = [call(stack, port) for _ in range(50)]
        for connection in crowd[:40]:
            wait_to_be_cut(connection)
        first.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        assert b"NULL" in first.makefile("rb").read(32)
