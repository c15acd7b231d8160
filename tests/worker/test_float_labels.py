"""What the default loss makes of labels that are floats."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import toy_job
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.loss import score
from harness import train

INPUTS, CLASSES = toy_job.points(12, seed=1).tensors
ONE_HOT = functional.one_hot(CLASSES, 4).float()
SOFT = 0.8 * ONE_HOT + 0.05
BOTH_CHOICES = r"ambiguous.*loss=.*cross_entropy.*mse_loss"


@pytest.mark.parametrize(
    "batch",
    [
        (INPUTS, SOFT),
        (INPUTS, ONE_HOT),
        (INPUTS, SOFT.bfloat16()),
        (INPUTS, list(SOFT.double().T)),  # as torch collates lists
        (INPUTS.view(3, 4, 16), SOFT.view(3, 4, 4)),
        {"pixels": INPUTS, "label": SOFT},
    ],
)
def test_rows_that_sum_to_one_are_refused_each_time(batch):
    model = nn.Linear(16, 4)
    for _ in range(2):
        with pytest.raises(UsageError, match=BOTH_CHOICES):
            score(toy_job.job(), model, batch, 12)


@pytest.mark.parametrize("has_validation", [True, False])
def test_a_run_with_such_labels_fails_and_names_both_choices(has_validation):
    dataset = TensorDataset(INPUTS, SOFT)
    with pytest.raises(GradwireError, match=BOTH_CHOICES):
        train(toy_job.job(train=lambda: dataset, val=(lambda: dataset) if has_validation else None), 1)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (nn.Linear(16, 4), 2 * SOFT),
        (nn.Linear(16, 1), torch.ones(12, 1)),
        (nn.Sequential(nn.Linear(16, 4), nn.Softmax(-1)), SOFT),
    ],
)
def test_other_floats_get_the_mean_squared_error(model, labels):
    assert score(toy_job.job(), model, (INPUTS, labels), 12).loss == functional.mse_loss(model(INPUTS), labels)


def test_a_regression_goes_on_through_a_batch_that_happens_to_sum_to_one():
    model = nn.Linear(16, 4)
    score(toy_job.job(), model, (INPUTS, 2 * SOFT), 12)
    assert score(toy_job.job(), model, (INPUTS, SOFT), 12).loss == functional.mse_loss(model(INPUTS), SOFT)
