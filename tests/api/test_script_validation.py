"""What scripts report of held-out data. In virtual time."""

import copy

import pytest
import torch

import gradwire
from gradwire.core.errors import UsageError
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from harness import read_model
from loops import POINTS, findings, mlp, step
from reference import assert_same_weights
from simulated import STEP, simulation

LOSSES = [3.0, 2.0, 1.0, 1.5, 1.6, 1.7, 1.8, 1.9]


def script(validated, report=lambda run, loss, epoch: run.report_validation(loss, f1=epoch % 5), stops_after=None):
    """`validated` gets the weights that gave each loss."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with gradwire.join(model, optimizer, server=ADDRESS) as run:
        for epoch, loss in enumerate(LOSSES):
            for batch in run.batches(POINTS, 32):
                sleep(STEP), step(model, optimizer, batch)
            sleep(0.2 * run.index)
            validated[loss - run.index / 100] = copy.deepcopy(model.state_dict())
            report(run, loss - run.index / 100, epoch)
            if epoch == stops_after and run.index == 0:
                break
    return model


def three_copies(loop, **settings):
    with simulation(None, min_workers=3, out="run", **settings) as running:
        started = [running.spawn(f"w{number}", loop) for number in range(3)]
        return running.finish(), [each.outcome.result() for each in started], running.server.snapshot


@pytest.mark.parametrize(("best", "loss"), [(None, 0.98), ("f1:max", 1.6), ("eval_f1:max", 1.6)])
def test_best_pt_holds_the_very_weights_that_scored_best(best, loss):
    validated = {}
    summary, _, snapshot = three_copies(lambda: script(validated), best=best)
    assert (summary["status"], summary["best_validation"]["loss"]) == ("completed", loss)
    assert_same_weights(read_model("run", "best.pt"), validated[loss], tolerance=0)
    assert snapshot.history["validation/f1"] and summary["verdict"]["kind"] == "improving"
    assert [epoch["validation"]["loss"] for epoch in summary["by_epoch"]] == LOSSES


def test_early_stop_counts_the_runs_validations_and_not_each_copys():
    summary, models, _ = three_copies(lambda: script({}), early_stop=2)
    assert "the last 2 validations" in summary["stop_reason"] and 5 <= summary["epochs"] < 6
    for model in models:
        assert_same_weights(model.state_dict(), read_model("run"), tolerance=0)


def test_a_copy_that_stops_on_its_validation_stops_them_all():
    summary, _, _ = three_copies(lambda: script({}, stops_after=2))
    assert summary["status"] == "completed" and 3 <= summary["epochs"] < 3.5
    assert not findings(summary, "remainder")


def test_a_reported_val_loss_is_no_training_figure():
    def report(run, loss, _):
        run.report(val_loss=loss, val_accuracy=0.5, noise=1.0)

    summary, _, _ = three_copies(lambda: script({}, report))
    assert summary["best_validation"]["loss"] == 0.98 and summary["validation"]["metrics"] == {"accuracy": 0.5}
    assert set(summary["metrics"]) == {"noise"}


def test_a_figure_that_nobody_reports_is_named():
    summary, _, _ = three_copies(lambda: script({}), best="f2:max")
    assert "validation has no 'f2'" in findings(summary, "best")[0]["text"]


def test_a_figure_that_is_no_number_is_named_also_with_no_server():
    with gradwire.join(model := mlp(), torch.optim.SGD(model.parameters())) as run:
        run.report_validation(torch.tensor(float("nan")))
        with pytest.raises(UsageError, match="scores must be one number, not a Tensor"):
            run.report_validation(1.0, scores=torch.ones(3))
