"""With no token, loopback lets in the server's own user and nobody else."""

import contextlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import UsageError
from gradwire.launch.shaper import Shaper
from gradwire.protocol.user_secret import own_keys, secret_path
from gradwire.server.storage.keys import token_path, users_token
from harness import PATIENCE, TESTS, Cluster


@contextlib.contextmanager
def as_another_user(folder="elsewhere"):
    """What tells users apart is the config folder that each can read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platformdirs.user_config_path", lambda *_, **__: Path(folder).absolute())
        yield


def test_another_user_is_told_to_get_a_token_and_the_owner_needs_none(capsys):
    with Cluster(toy_job.job(samples=20), out="run") as cluster:
        server = ["--server", str(cluster.server.address)]
        with as_another_user():
            for words in (["status"], ["work", "--trust-code"]):
                assert main([*words, *server]) == 2
                assert "needs a token" in capsys.readouterr().err
            assert "needs a token" in str(cluster.add_worker().outcome.exception(PATIENCE))
        # The token of secure=True is one that people pass on.
        assert "refused this token" in str(cluster.add_worker(token=users_token()).outcome.exception(PATIENCE))
        assert main(["status", *server]) == 0
        cluster.add_worker(name="own")
        assert list(cluster.finish()["workers"]) == ["own"]
    keys = own_keys()
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert keys.secret not in written and keys.token.text().encode() not in written


def test_a_worker_behind_a_tunnel_joins_by_invitation_also_after_a_resume(capsys):
    job = toy_job.job(samples=20)
    with Cluster(job, out="run"):
        assert main(["control", "run", "invite", "lab"]) == 0
    token = capsys.readouterr().out.split("--token ")[1].split()[0]
    with (
        Cluster(job, out="run", resume=True) as cluster,
        contextlib.closing(Shaper(cluster.server.address, 1e12, 1e12)) as tunnel,
        as_another_user(),
    ):
        cluster.add_worker(server=str(tunnel.address), token=token)
        assert list(cluster.finish()["workers"]) == ["lab"]


def test_insecure_lets_others_in_but_no_code_is_taken_from_it(capsys):
    with Cluster(toy_job.job(samples=20), insecure=True) as cluster, as_another_user():
        assert main(["work", "--trust-code", "--server", str(cluster.server.address)]) == 2
        assert "cannot prove whose it is" in capsys.readouterr().err
        cluster.add_worker()
        assert cluster.finish()["samples"] == 20


def test_with_no_folder_for_the_secret_the_run_has_a_token():
    Path("file").touch()
    with as_another_user("file/config"), Cluster(toy_job.job(samples=20)) as cluster:
        assert "needs a token" in str(cluster.add_worker().outcome.exception(PATIENCE))
        cluster.add_worker(token=token_path(cluster.folder))
        assert cluster.finish()["samples"] == 20


def test_those_who_start_together_get_one_secret_that_only_they_can_read(tmp_path):
    together = threading.Barrier(8)

    def first_use(_):
        together.wait()
        return own_keys()

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(first_use, range(8))) == {own_keys()} != {None}
    assert secret_path().is_relative_to(tmp_path)
    if os.name == "posix":
        assert secret_path().stat().st_mode & 0o077 == secret_path().parent.stat().st_mode & 0o077 == 0


def test_a_stored_secret_keeps_its_keys_and_a_damaged_one_is_named():
    secret_path().parent.mkdir(parents=True)
    shutil.copy(TESTS / "stored_runs" / "user-secret-1", secret_path())
    assert own_keys().token.server_public == b"sgM8bfGN#r8={M{h+XpEvyjvRXP!-^%3v3cCvj2P"  # invitations hold it
    secret_path().write_text("")
    with pytest.raises(UsageError, match="user is damaged"):
        own_keys()
