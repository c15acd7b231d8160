import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gradwire.core.job.seeding import seed_everything
from harness import TESTS, Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
HF_HOME = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))  # downloads outlast a test


def use_folders_in(folder, monkeypatch):
    for kind in ("config", "cache", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(folder / kind))
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(folder / "config"))  # platformdirs' own, for Windows
    monkeypatch.setenv("HF_HOME", HF_HOME)


@pytest.fixture(autouse=True, scope="session")
def own_folders_between_tests():
    """For fixtures that outlast a test: any server or worker makes the user's secret."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        use_folders_in(Path(folder), monkeypatch)
        yield


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test touches the checkout, the user's config folder or their token."""
    monkeypatch.chdir(tmp_path)
    use_folders_in(tmp_path, monkeypatch)
    monkeypatch.setenv("WAKEPY_FAKE_SUCCESS", "1")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    )  # for job files
    for name in ("GRADWIRE_TOKEN", "GRADWIRE_SERVER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws does not depend on which tests its process ran before."""
    seed_everything(0)


@pytest.fixture(autouse=True)
def short_collections():
    """A full collection over the imported libraries stops every thread, for a good part of the tests' 1 s timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as started:
        yield started
