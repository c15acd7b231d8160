"""A worker that reaches its server through a port forwarder or an SSH tunnel."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import toy_job
from gradwire.core.errors import UsageError
from gradwire.core.job.source import open_job
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.launch.shaper import Shaper
from gradwire.protocol import obstacles
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.tokens import Token
from gradwire.server.storage.keys import make_token
from gradwire.worker.job.loop import Worker
from harness import EXACT, PATIENCE, Cluster, free_port, in_thread, read_model, wait_until
from reference import assert_same_weights, fixed_order, train_alone


class Forwarder(Shaper):
    def __init__(self, target):
        self.calls = 0
        super().__init__(target, down_rate=1e12, up_rate=1e12)

    async def _connect(self, reader, writer):
        self.calls += 1
        await super()._connect(reader, writer)


@pytest.mark.parametrize("with_token", [False, True])
def test_the_forwarder_may_come_before_the_server_and_break_in_the_middle(with_token):
    job, address = toy_job.job(samples=300, sampler=fixed_order(300)), Address("127.0.0.1", free_port())
    token, batches = make_token() if with_token else None, []

    def break_once(lease, loss):
        batches.append(lease)
        if len(batches) == 10:
            forwarder.cut()

    with contextlib.closing(Forwarder(address)) as forwarder:
        settings = Settings(server=str(forwarder.address), token=token, device="cpu")
        worker = Worker(open_job(job), settings, on_batch=break_once)
        working = in_thread(worker.run)
        try:
            # It takes each call and hangs up, which looks much like a refused token.
            wait_until(lambda: forwarder.calls > 10 or working.done(), "the worker to keep calling")
            assert not working.done(), working.exception()
            with Cluster(job, bind=str(address), token=token, round_batches=1, **EXACT) as cluster:
                summary = cluster.finish()
            working.result(PATIENCE)
        finally:
            worker.stop()
    assert len(cluster.seen("worker", state="joining")) == 2
    assert forwarder.up.carried > sum(each["model_bytes_up"] for each in summary["workers"].values()) > 0
    assert_same_weights(read_model(cluster.folder), train_alone(job, round_batches=1).state_dict())


def test_a_missing_token_is_named_through_a_forwarder():
    with (
        Cluster(toy_job.job(), token=make_token()) as cluster,
        contextlib.closing(Forwarder(cluster.server.address)) as forwarder,
        pytest.raises(UsageError, match="needs a token"),
    ):
        cluster.add_worker(server=str(forwarder.address)).outcome.result(PATIENCE)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def ssh(tmp_path):
    """Starts tunnels through an sshd of its own, which takes one key and runs no commands."""
    sshd = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not (sshd and shutil.which("ssh") and os.name == "posix"):
        pytest.skip("needs OpenSSH's server and client")
    key, port, started = tmp_path / "key", free_port(), []
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("known").write_text(f"[127.0.0.1]:{port} {Path('key.pub').read_text()}")
    config = [f"ListenAddress=127.0.0.1:{port}", f"HostKey={key}", f"AuthorizedKeysFile={key}.pub", "PidFile=none"]
    config += ["StrictModes=no", "AuthenticationMethods=publickey", "ForceCommand=false", "UseDNS=no"]
    server = [sshd, "-f", os.devnull, *(f"-o{line}" for line in config)]
    if (check := subprocess.run([*server, "-t"], capture_output=True, text=True)).returncode:
        pytest.skip(f"sshd cannot start here: {check.stderr}")

    def start(words, listens_on):
        started.append(process := subprocess.Popen(words, stdin=subprocess.DEVNULL))
        wait_until(lambda: is_listening(listens_on) or process.poll() is not None)
        assert process.poll() is None
        return process

    def tunnel(way, entrance, target):
        options = ["IdentityAgent=none", "UserKnownHostsFile=known", "BatchMode=yes", "ExitOnForwardFailure=yes"]
        client = ["ssh", "-F", os.devnull, "-i", key, "-p", str(port), *(f"-o{option}" for option in options)]
        return start([*client, "-N", way, f"{entrance}:127.0.0.1:{target}", f"{getpass.getuser()}@127.0.0.1"], entrance)

    try:
        start([*server, "-D", "-e"], port)
        yield tunnel
    finally:
        for process in started:
            process.kill()
            process.wait()


def test_an_ssh_relay_may_come_before_the_server_and_be_restarted(ssh):
    job, token = toy_job.job(samples=300, sampler=fixed_order(300)), make_token()
    port = free_port()
    ssh("-R", relay := free_port(), port)
    near_end = ssh("-L", entrance := free_port(), relay)
    with contextlib.closing(Dialer(Address("127.0.0.1", entrance), PATIENCE, Token.read(token))) as early:
        early.start()
        wait_until(lambda: early.obstacle == obstacles.HANGS_UP, "the empty tunnel to be named")
    batches = []

    def restart_once(lease, loss):
        batches.append(lease)
        if len(batches) == 10:
            near_end.kill()
            near_end.wait()
            ssh("-L", entrance, relay)

    worker = Worker(open_job(job), Settings(server=f"127.0.0.1:{entrance}", token=token, device="cpu"), restart_once)
    with Cluster(job, bind=f"127.0.0.1:{port}", token=token, round_batches=1, **EXACT) as cluster:
        working = in_thread(worker.run)
        try:
            cluster.finish()
            working.result(PATIENCE)
        finally:
            worker.stop()
    assert len(cluster.seen("worker", state="joining")) == 2
    assert_same_weights(read_model(cluster.folder), train_alone(job, round_batches=1).state_dict())
