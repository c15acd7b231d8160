"""Under Windows' rule, by a stand-in: a file that a program has open cannot be replaced, moved or removed."""

import errno
from pathlib import Path

import pytest
import torch

from gradwire.core import files
from gradwire.server.storage import checkpoints


@pytest.fixture
def held(monkeypatch):
    """The names of the files that are open."""
    names = set()

    def guarded(change):
        def call(*paths, **options):
            if any(Path(path).name in names and Path(path).exists() for path in paths):
                raise PermissionError(errno.EACCES, "Access is denied")
            return change(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    monkeypatch.setattr(files, "_PAUSES_SECONDS", (0, 0))
    return names


def test_a_file_is_replaced_once_its_reader_is_done(held, monkeypatch):
    path = Path("summary.json")
    files.write_private(path, "old")
    held.add(path.name)
    monkeypatch.setattr(files.time, "sleep", lambda _: held.clear())
    files.write_private(path, "new")
    assert path.read_text() == "new\n"


def test_a_file_that_stays_open_is_named_and_stays_whole(held):
    path = Path("best.pt")
    files.write_private(path, "old")
    held.add(path.name)
    with pytest.raises(OSError, match=r"open in another program.*best\.pt"):
        files.write_private(path, "new")
    assert [(left.name, left.read_text()) for left in Path().glob("best*")] == [("best.pt", "old\n")]


@pytest.mark.parametrize("is_milestone", [False, True])
def test_a_checkpoint_goes_beside_an_open_one_of_its_round(is_milestone, held, tmp_path):
    for value in range(12):
        path = checkpoints.store(tmp_path, torch.tensor(value), 7, is_milestone)
        assert checkpoints.read_newest(tmp_path) == (path, value)
        held.add(path.name)
    held.clear()
    assert checkpoints.store(tmp_path, torch.tensor(12), 7, is_milestone) == path
    assert checkpoints.read_newest(tmp_path) == (path, 12)


def test_an_old_checkpoint_that_is_open_is_removed_later(held, tmp_path):
    paths = [checkpoints.store(tmp_path, torch.tensor(rounds), rounds, False) for rounds in range(4)]
    held.add(paths[1].name)
    checkpoints.prune(tmp_path, 3, keep=2)
    assert [path.exists() for path in paths] == [False, True, True, True]
    held.clear()
    checkpoints.prune(tmp_path, 3, keep=2)
    assert [path.exists() for path in paths] == [False, False, True, True]
