"""Trained weights are never lost or overwritten: a fault at every write, and every way to end."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire
import toy_job
from gradwire.core import files
from gradwire.core.errors import GradwireError, UsageError
from gradwire.server.storage import weight_store
from gradwire.server.storage.checkpoints import newest_first, read_newest
from gradwire.server.storage.keys import make_token
from gradwire.server.storage.stored_weights import read_tensors
from harness import EXACT, Cluster, read_model, read_summary, train, wait_until
from reference import assert_same_weights, fixed_order, train_alone

FULL = OSError(errno.ENOSPC, "No space left on device")


def small_job(**fields):
    return toy_job.job(samples=50, sampler=fixed_order(50), **fields)


@contextlib.contextmanager
def failing_writes(monkeypatch, fails):
    """`fails(path)` gives the error, if any, with which a file that is fully written is not put in place."""
    replace, paths = Path.replace, []

    def faulty(partial, path):
        paths.append(path)
        if partial.name.endswith(files.PARTIAL_SUFFIX) and (error := fails(path)):
            raise error
        return replace(partial, path)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", faulty)
        yield paths


def weights_on_disk():
    return [read_tensors(path) for pattern in ("*.pt", "round-*.safetensors") for path in Path().rglob(pattern)]


def is_among(expected, found):
    return any(all(torch.allclose(state[name], expected[name], atol=1e-5) for name in expected) for state in found)


@pytest.mark.parametrize("ending", ["completes", "is stopped", "fails", "its export fails"])
@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
def test_a_fault_at_any_write_loses_nothing(ending, lasts, monkeypatch, tmp_path):
    def end_after_two_epochs(server):
        wait_until(lambda: server._coordinator.ledger.done >= 10)
        server.stop() if ending == "is stopped" else server.fail(GradwireError("a fault"))

    def schedule(progress):
        return float(ends_by_itself or progress < 1.999 / 10**4)  # so that it does not matter how soon the end comes

    ends_by_itself = ending in ("completes", "its export fails")
    job = small_job(schedule=schedule, export=(lambda *_: 1 / 0) if "export" in ending else None)
    train(small_job(), 1, out="first", **EXACT)
    first, second = read_model("first"), train_alone(small_job(), 1, epochs=2).state_dict()
    for faulty in itertools.count():
        shutil.copytree("first", tmp_path / str(faulty) / "run")
        monkeypatch.chdir(tmp_path / str(faulty))
        monkeypatch.setenv("XDG_DATA_HOME", str(Path.cwd()))
        writes, cluster = itertools.count(), None

        def fails(path):
            number = next(writes) if "run" in path.parts else -1  # noqa: B023
            return FULL if number == faulty or (lasts and number > faulty) else None  # noqa: B023

        with failing_writes(monkeypatch, fails), contextlib.suppress(GradwireError):
            with Cluster(job, out="run", resume=True, epochs=2 if ends_by_itself else 10**4) as cluster:
                cluster.add_worker()
                if not ends_by_itself:
                    end_after_two_epochs(cluster.server)
                cluster.finish()
        assert is_among(second if cluster else first, weights_on_disk()), faulty
        monkeypatch.chdir(tmp_path)
        if next(writes) <= faulty:
            break
    assert faulty >= 4


def test_a_resume_with_no_checkpoint_is_refused_and_the_model_stays():
    train(small_job(), 1, out="run")
    before = Path("run/model.pt").read_bytes()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UsageError, match=r"no checkpoint in .* use --init-from run"):
        train(small_job(), 1, out="run", resume=True, epochs=2)
    assert Path("run/model.pt").read_bytes() == before


def test_a_model_that_is_ahead_of_the_checkpoint_is_kept_and_preferred():
    train(small_job(), 1, out="run", **EXACT)
    train(small_job(), 1, out="run", resume=True, epochs=2)
    ahead = read_model("run")
    newest_first(Path("run/checkpoints"))[0].unlink()
    assert weight_store.newest_weights("run") == Path("run/model.pt")
    with Cluster(small_job(), out="run", resume=True):
        pass
    assert_same_weights(read_model("run", "model-kept-1.pt"), ahead)


def test_init_from_takes_a_checkpoint_that_is_newer_than_the_model():
    train(small_job(), 1, out="run", **EXACT)
    with Cluster(
        small_job(), out="run", resume=True, epochs=10**4, checkpoint_every="10ms", keep_checkpoints=999
    ) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("checkpoint"))
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("*.partial", ".tmp*"))
    newest = read_newest(Path("killed/checkpoints"))[0]
    with Cluster(small_job(), out="next", init_from="killed"):
        pass
    assert_same_weights(read_model("next"), read_tensors(newest))
    assert not is_among(read_model("next"), [read_model("killed")])


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda state: {"model_state_dict": state, "ema": {name: 0 * value for name, value in state.items()}, "step": 3},
        lambda state: {"state_dict": {f"backbone.{name}": value for name, value in state.items()}},
        lambda state: {f"module._orig_mod.{name}": value for name, value in state.items()},
    ],
)
def test_init_from_reads_what_scripts_save(wrapped):
    state = train_alone(small_job(), 1).state_dict()
    torch.save(wrapped(state), "start.pt")
    with Cluster(small_job(), out="run", init_from="start.pt"):
        pass
    assert_same_weights(read_model("run"), state)
    torch.save({"student": state, "teacher": state}, "start.pt")
    with pytest.raises(UsageError, match=r"several such models \(student, teacher\)"):
        gradwire.serve(small_job(), init_from="start.pt")


def test_a_full_folder_sends_the_weights_elsewhere_and_says_so(monkeypatch):
    with failing_writes(monkeypatch, lambda path: FULL if path.name == "model.pt" else None):
        with (
            pytest.raises(GradwireError, match=r"No space left.* safe in .*rescued"),
            Cluster(small_job(), out="run", **EXACT) as cluster,
        ):
            cluster.add_worker()
            cluster.finish()
    assert read_summary("run")["status"] == "failed"
    assert_same_weights(read_tensors(cluster.server.model_path), train_alone(small_job(), 1).state_dict(), 1e-5)


@pytest.mark.parametrize("then", ["space is freed", "the user gives up"])
def test_with_no_room_anywhere_it_waits(then, monkeypatch, caplog):
    monkeypatch.setattr(weight_store, "_RETRY_SECONDS", 0.01)
    is_full = True
    with failing_writes(monkeypatch, lambda path: FULL if is_full and path.suffix == ".pt" else None):
        with Cluster(small_job(), out="run") as cluster:
            cluster.add_worker()
            wait_until(lambda: "no disk has room" in caplog.text)
            if then == "space is freed":
                is_full = False
                assert cluster.finish()["status"] == "completed" and read_model("run")
            else:
                cluster.server.stop()
                with pytest.raises(GradwireError, match="or elsewhere"):
                    cluster.finish()
                assert cluster.server.model_path is None


def with_buffer(value):
    def model():
        layer = nn.Linear(16, 4)
        layer.register_buffer("odd", value.clone())
        return layer

    return small_job(model=model)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.uint16, torch.float8_e5m2])
def test_buffers_of_any_type_are_checkpointed(dtype):
    value = torch.arange(6.0).view(2, 3).to(dtype)
    train(with_buffer(value), 1, out="run")
    train(with_buffer(value), 1, out="run", resume=True, epochs=2)
    assert read_model("run")["odd"].view(torch.uint8).equal(value.view(torch.uint8))


def test_what_cannot_be_saved_is_found_at_the_start():
    class Opaque(nn.Linear):
        def get_extra_state(self):
            return lambda: None

    with pytest.raises(UsageError, match="_extra_state can be neither sent nor saved"):
        gradwire.serve(small_job(model=lambda: Opaque(16, 4)))
    assert not Path("runs").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077])
def test_files_follow_the_umask_and_secrets_do_not(umask):
    before = os.umask(umask)
    try:
        token = make_token()
        train(small_job(), 1, {"token": token}, out="run", token=token)
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in Path("run").rglob("*")}
    assert len(modes) >= 10
    for path, mode in modes.items():
        assert mode == (0o777 if path.is_dir() else 0o666) & ~(0o077 if "private" in path.parts else umask), path


def adapted(base_is_reproducible=True):
    seeds = itertools.count(100)

    def model():
        base = nn.Linear(16, 30_000, bias=False).requires_grad_(False)
        base.weight.data.normal_(generator=torch.Generator().manual_seed(0 if base_is_reproducible else next(seeds)))
        return nn.Sequential(base, nn.AdaptiveAvgPool1d(32), nn.Linear(32, 4))

    return small_job(model=model)


@pytest.mark.parametrize("base_is_reproducible", [True, False])
def test_a_large_frozen_base_is_stored_once(base_is_reproducible):
    job = adapted(base_is_reproducible)
    train(job, 1, out="run", checkpoint_every="1ms")
    base = read_model("run")["0.weight"]
    assert train(job, 1, out="run", resume=True, epochs=2)["samples"] == 100
    assert torch.equal(read_model("run")["0.weight"], base)
    assert files.folder_bytes(Path("run")) < 1.2 * base.nbytes
    with Cluster(job, out="next", init_from="run/best.pt"):
        pass
    assert_same_weights(read_model("next"), {"0.weight": base, **read_model("run", "best.pt")})


@pytest.mark.parametrize(("value", "complaint"), [("2", None), ("two", r"run.json: --epochs 'two'"), ([], "--epochs")])
def test_an_edited_run_json_is_read_as_flags_are(value, complaint):
    train(small_job(), 1, out="run")
    content = json.loads(Path("run/run.json").read_text())
    content["settings"]["epochs"] = value
    Path("run/run.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=complaint) if complaint else contextlib.nullcontext():
        assert train(small_job(), 1, out="run", resume=True)["samples"] == 100
