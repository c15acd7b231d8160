"""Tokens, limits, and peers that do not play by the rules."""

import contextlib
import os
import socket
import stat
from pathlib import Path

import pytest
import torch
import zmq

import gradwire
import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.datasets import Fingerprint
from gradwire.core.job.source import open_job
from gradwire.core.model.layout import Layout
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.launch.friends.commands import join_command
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Closed, Received
from gradwire.protocol.sockets.listener import Listener
from gradwire.protocol.stream import HEADER, MAGIC, Frame, frame
from gradwire.protocol.tokens import ServerKeys, Token
from gradwire.protocol.user_secret import own_keys
from gradwire.server.control.members import membership
from gradwire.server.storage.keys import make_token
from gradwire.worker.job.loop import Worker
from harness import PATIENCE, TOY_JOB, Cluster, in_thread, read_events, wait_for_output, wait_until
from impostors import HandWorker, expect


@pytest.fixture
def off_loopback(monkeypatch):
    """The server takes its loopback address for a public one, so that no test listens on the real network."""
    monkeypatch.setattr(Address, "is_loopback", lambda self: False)


@contextlib.contextmanager
def raw_socket(kind):
    with zmq.Context() as context, context.socket(kind) as raw:
        raw.linger, raw.rcvtimeo = 0, 1000 * PATIENCE
        if kind == zmq.DEALER:
            own_keys().token.present_on(raw)
        yield raw


def test_beyond_loopback_a_token_is_made_kept_private_and_survives_a_resume(off_loopback, capsys):
    job = toy_job.job(samples=100)
    token = None
    for settings in ({}, {"resume": True, "epochs": 2}):
        serving = in_thread(gradwire.serve, job, bind="127.0.0.1:0", out="run", **settings)
        output = wait_for_output("--token")
        words = output[output.index("gradwire work") :].split()
        token = token or Path(words[6]).read_text().strip()
        gradwire.work(job, server=words[4], token=words[6] if not settings else token)
        summary = serving.result(PATIENCE)
        assert token not in output + capsys.readouterr().out
    assert summary["samples"] == 200
    holders = [path for path in Path("run").rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert holders == [Path("run/private/token")]
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path("run/private").iterdir()} == {0o600}


def test_insecure_is_the_explicit_way_out(off_loopback):
    with Cluster(toy_job.job(samples=20), insecure=True) as cluster:
        cluster.add_worker()
        assert cluster.finish()["samples"] == 20


@pytest.mark.parametrize("fault", ["missing", "another server's", "only the public key"])
def test_a_stranger_is_told_why_it_is_not_admitted(fault):
    token = make_token()
    given = {
        "missing": None,
        "another server's": make_token(),
        "only the public key": Token(Token.read(token).server_public, zmq.curve_keypair()[1]).text(),
    }[fault]
    with Cluster(toy_job.job(samples=20), token=token) as cluster:
        with pytest.raises(UsageError, match="refused this token" if given else "needs a token"):
            cluster.add_worker(token=given, name="stranger").outcome.result(PATIENCE)
        cluster.add_worker(token=token, name="friend")
        assert list(cluster.finish()["workers"]) == ["friend"]


def test_a_worker_with_a_token_does_not_fall_back_to_an_open_server():
    with Cluster(toy_job.job(), insecure=True) as cluster, pytest.raises(UsageError, match=r"\d uses no token"):
        cluster.add_worker(token=make_token()).outcome.result(PATIENCE)


def test_a_token_holder_cannot_pose_as_the_server():
    with pytest.raises(UsageError, match="lacks the secret half"):
        Cluster(toy_job.job(), token=ServerKeys.generate().token.text())


def test_the_token_command_prints_only_the_token_and_any_typo_is_caught(capsys):
    assert main(["token"]) == 0
    (token,) = capsys.readouterr().out.split()
    assert Token.read(token).text() == token
    for place in range(len(token)):
        typo = token[:place] + ("a" if token[place] != "a" else "b") + token[place + 1 :]
        for wrong in (typo, token[:place] + token[place + 1 :]):
            with pytest.raises(UsageError) as caught:
                Token.read(wrong)
            assert token[20:60] not in str(caught.value)


def test_the_join_command_names_an_address_that_others_can_reach():
    assert "0.0.0.0" not in join_command("text", Address("0.0.0.0", 5555), None)
    assert join_command("text", Address("::1", 7), "gw1x").endswith("[::1]:7' --token gw1x") or os.name == "nt"


def test_both_ends_name_both_protocol_versions():
    with Cluster(toy_job.job()) as cluster, raw_socket(zmq.DEALER) as future_worker:
        future_worker.connect(f"tcp://{cluster.server.address}")
        future_worker.send(HEADER.pack(MAGIC, 99, Frame.OPEN, 0))
        assert f"version {limits.PROTOCOL_VERSION}, not 99".encode() in future_worker.recv()
    with raw_socket(zmq.ROUTER) as future_server:
        port = future_server.bind_to_random_port("tcp://127.0.0.1")
        working = in_thread(gradwire.work, TOY_JOB, server=f"127.0.0.1:{port}")
        future_server.send_multipart([future_server.recv_multipart()[0], HEADER.pack(MAGIC, 99, Frame.CLOSE, 0)])
        with pytest.raises(UsageError, match=f"version 99 and this gradwire version {limits.PROTOCOL_VERSION}"):
            working.result(PATIENCE)


def whole(message):
    return frame(Frame.WHOLE, *messages.encode(message), lane=message.lane)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GET / HTTP/1.1", "does not speak"),
        (frame(Frame.WHOLE, b"\xff" * 50), "header of"),
        (frame(Frame.START, (2**60).to_bytes(8, "little")), "past the limit"),
        (frame(Frame.PIECE, b"stray"), "out of order"),
        (frame(Frame.WHOLE, (9000).to_bytes(4, "little"), b"\x91" * 9000), "malformed"),
        (whole(messages.Join("id", "n" * 65, "f", "f", None, 0)), "length <= 64"),
        (whole(messages.Ready(0)), "before admission"),
    ],
    ids=["noise", "header", "size", "piece", "nesting", "name", "early"],
)
def test_a_bad_peer_is_refused_and_the_run_goes_on(data, complaint):
    with Cluster(toy_job.job(samples=20)) as cluster, raw_socket(zmq.DEALER) as peer:
        with socket.create_connection((cluster.server.address.host, cluster.server.address.port)) as not_zeromq:
            not_zeromq.sendall(bytes(range(256)))
        peer.connect(f"tcp://{cluster.server.address}")
        peer.send(frame(Frame.OPEN))
        peer.send(data)
        while (reply := peer.recv())[4] != Frame.CLOSE:
            pass
        assert complaint in reply[HEADER.size :].decode()
        cluster.add_worker()
        assert cluster.finish()["samples"] == 20


def test_an_admitted_worker_cannot_send_more_than_the_model():
    job = toy_job.job()
    with Cluster(job) as cluster, HandWorker(cluster.server.address, job.model()) as impostor:
        impostor.join()
        impostor.push(impostor.next_lease(), bytes(2 * limits.MAX_WORKER_HEADER_BYTES))
        assert "past the limit" in expect(impostor.link, Closed).reason


def test_the_number_of_workers_is_limited(monkeypatch):
    monkeypatch.setattr(membership, "MAX_WORKERS", 1)
    with Cluster(toy_job.job(), min_workers=2) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("worker"))
        with pytest.raises(GradwireError, match="limit of 1 workers"):
            cluster.add_worker().outcome.result(PATIENCE)


def test_a_worker_is_safe_from_a_bad_server():
    job = toy_job.job()
    layout = Layout(job.model())
    fingerprint = Fingerprint(1, 0, "")
    with contextlib.closing(Listener(Address("127.0.0.1", 0), timeout=30)) as server:
        server.start()
        working = in_thread(gradwire.work, job, server=str(server.address))
        while not working.done():
            event = server.next_event(0.05)
            if isinstance(event, Received) and isinstance(event.message, messages.Knock):
                server.send(
                    event.peer, messages.Offer("run", layout.entries, messages.JobOffer("job", "", {}, 0, fingerprint))
                )
            elif isinstance(event, Received) and isinstance(event.message, messages.Join):
                server.send(event.peer, messages.Welcome("\x1b[2J", "one"))
                server.send(event.peer, messages.Pull(0, 0, [0]), [torch.ones(3).numpy().tobytes()])
    with pytest.raises(GradwireError, match="keeps sending what cannot be used"):
        working.result()


def test_names_stay_text(capsys):
    job, name = toy_job.job(samples=30), "[red]../x[/b]\x1b[2J"
    serving = in_thread(gradwire.serve, job, bind="127.0.0.1:0", out="run")
    output = wait_for_output("--server")
    settings = Settings(server=output.split("--server ")[1].split()[0], name=name)  # past the command's own checks
    Worker(open_job(job), settings).run()
    assert list(serving.result(PATIENCE)["workers"]) == ["[red]../x[/b]?[2J"]
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "[red]../x[/b]?[2J joined" in output
    assert read_events("run", "loss")[0]["worker"] == "[red]../x[/b]?[2J"
