"""A model that is built into files is the one that its code describes."""

import errno
import tempfile
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from gradwire.server.job import mapped
from reference import assert_same_weights

WIDTH = 200


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Embedding(3 * WIDTH, WIDTH, dtype=torch.bfloat16)
        self.tied = nn.Linear(WIDTH, WIDTH)
        self.tied.weight = self.first.weight
        self.values = values = torch.zeros(WIDTH, WIDTH)
        self.aliased = nn.Parameter(values)
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in range(3))
        values.normal_()
        nn.init.normal_(self.first.weight)


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(mapped, "_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(mapped, "_FILE_BYTES", 9 * WIDTH**2)


def built():
    with (weights := mapped.MappedWeights()).catching():
        model = Awkward()
    weights.release()
    assert_same_weights(model.state_dict(), Awkward().state_dict(), tolerance=0)
    assert model.tied.weight is model.first.weight
    assert model.aliased.data_ptr() == model.values.data_ptr()
    return {name for name, each in model.named_parameters() if not each.untyped_storage().resizable()} - {"aliased"}


def test_large_weights_go_into_files_unless_they_share_their_memory():
    assert built() == {"first.weight", "second.weight", "listed.0", "listed.1", "listed.2"}


def test_with_a_full_disk_they_stay_in_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert not built()
