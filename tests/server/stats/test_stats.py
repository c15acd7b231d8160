import copy
import json
import math
import random
import statistics

import msgspec
import pytest
import torch
from torch import nn

import toy_job
from gradwire.core import events
from gradwire.core.records import Series
from gradwire.server.stats import callbacks
from gradwire.server.stats.aggregator import MAX_DEPARTED, Stats
from gradwire.server.stats.curves import paired_improvement
from gradwire.server.storage.state_file import read_state, write_state
from gradwire.worker.job.inspector import _describe
from harness import EXACT, Cluster, read_events, read_model, train, wait_until


def new_stats():
    stats = Stats("job")
    stats.set_model(10, {}, 1)
    return stats


def step(stats, name, number, loss, epoch=0):
    """The events of one batch, as the server records them."""
    counted = dict.fromkeys(("model_bytes_up", "model_bytes_down", "pull_bytes", "data_bytes"), 10)
    for event in (
        events.WorkerChanged(name, "training"),
        events.BatchComputed(name, loss, 4, {f"m{number}": 1.0}, epoch, batch=number, shard=0, samples=4),
        events.RoundApplied(number, 4 * number, 0, 0.1, {name: [1, 4]}),
        events.NetworkReport(worker=name, compute_seconds=0.1, **counted),
        events.GradientReport(name, [1.0]),
    ):
        stats.record(event, number / 10)


def test_a_series_is_exact_within_its_window():
    values, series = [3.0, 1.0, 4.0, 1.5, 9.0, 2.0], Series()
    for value in values:
        series = series.plus(value, window=50)
    assert (series.first, series.last, series.lowest, series.highest) == (3, 2, 1, 9)
    assert series.smoothed == pytest.approx(statistics.fmean(values))
    assert series.deviation == pytest.approx(statistics.pstdev(values))


def test_memory_is_bounded_over_endless_workers_epochs_and_metric_names():
    stats, sizes = new_stats(), []
    for number in range(1, 1801):
        step(stats, f"w{number}", number, 1 / number, epoch=number)
        stats.record(events.WorkerChanged(f"w{number}", "left"), 0)
        if number % 900 == 0:
            sizes.append(len(msgspec.msgpack.encode(stats.state_dict())))
    run = stats.snapshot()
    assert sizes[1] < 1.1 * sizes[0]
    assert len(run.workers) == MAX_DEPARTED + 1
    assert sum(worker.batches for worker in run.workers.values()) == run.batches == 1800
    assert len(run.history["loss"]) <= 256
    assert run.history["loss"][0][0] < 40 and run.history["loss"][-1][0] > 7100


def test_a_departed_worker_leaves_the_averages_and_old_snapshots_stay():
    stats = new_stats()
    step(stats, "a", 1, 1.0), step(stats, "b", 2, 3.0)
    stats.record(events.Resynced("a"), 0)
    before = stats.snapshot()
    kept = copy.deepcopy(before)
    assert (before.loss, before.views_agreeing) == (2.0, 0.5)
    stats.record(events.WorkerChanged("b", "left"), 1)
    step(stats, "a", 3, 1.0)
    after = stats.snapshot()
    assert (after.loss, after.workers["b"].state, after.views_agreeing) == (1.0, "left", 1.0)
    assert after.rates.samples == after.workers["a"].rates.samples > 0
    assert before == kept


def test_extreme_and_non_finite_figures_survive_a_checkpoint(tmp_path):
    stats, restored = new_stats(), new_stats()
    for number, loss in enumerate([1e300, -1e300, 0.0] * 12, 1):
        step(stats, "a", number, loss)
    for loss in (math.nan, 2.0):
        stats.record(events.Validated(1, 1, loss, {"odd": math.inf}), 1)
    write_state(tmp_path / "state", stats.state_dict())
    restored.load_state_dict(read_state(tmp_path / "state"))
    assert restored.snapshot().history == stats.snapshot().history
    assert restored.snapshot().losses == stats.snapshot().losses
    assert restored.snapshot().validation.metrics == {}


def test_the_paired_interval_covers_the_truth_19_times_in_20():
    pick, covered = random.Random(0), 0
    for _ in range(2000):
        before = [(pick.gauss(5, 3), 8.0) for _ in range(8)]
        gain = paired_improvement(before, [(loss - pick.gauss(0.3, 0.1), weight) for loss, weight in before])
        assert gain.high - gain.low < 0.5  # unpaired, it would be about 6
        covered += gain.low < 0.3 < gain.high
    assert 0.935 < covered / 2000 < 0.965
    assert paired_improvement([(1.0, 1.0)], [(0.0, 1.0)]) is None


def test_gradient_statistics_are_torchs_own():
    weight, gradient = torch.randn(2, 30, 7, generator=torch.Generator().manual_seed(0))
    sparse = torch.eye(3).to_sparse()
    described = _describe([gradient, None, sparse], [weight, torch.ones(4), torch.ones(3, 3)])
    rows = torch.frombuffer(bytearray(described), dtype=torch.float32).view(3, 6)
    figures = [gradient.norm(), gradient.mean(), gradient.std(correction=0), gradient.min(), gradient.max()]
    torch.testing.assert_close(rows[0], torch.stack([*figures, weight.norm()]))
    assert rows[1].tolist() == [0, 0, 0, 0, 0, 2]
    assert rows[2, :2].tolist() == pytest.approx([3**0.5, 1 / 3])


def accuracy_by_class(model, batch):
    right = (model(batch[0]).argmax(1) == batch[1]).float()
    return {"recall": {label: (right[batch[1] == label].mean(), (batch[1] == label).sum()) for label in range(4)}}


def test_a_run_has_every_figure_and_keeps_them_over_a_resume():
    job = toy_job.job(samples=600, metrics=accuracy_by_class)
    first = train(job, out="run", epochs=1, report_every="20ms", **EXACT)
    summary = train(job, out="run", epochs=2, resume=True, **EXACT)
    assert summary["losses"]["first"] == first["losses"]["first"]
    assert summary["first_validation"] == first["first_validation"]
    assert (summary["steps"], summary["batches"], summary["gradient_norms"]["count"]) == (120, 120, 120)
    assert (summary["tokens"], summary["shards_covered"], summary["views_agreeing"]) == (0, 1, 1)
    assert summary["verdict"]["kind"] == "improving"
    gain = summary["first_validation"]["loss"] - summary["best_validation"]["loss"]
    assert summary["improvement"]["difference"] == pytest.approx(gain)
    losses = [event["loss"] for event in read_events("run", "loss") if event["epoch"] == 1]
    assert summary["by_epoch"][1]["training"]["loss"] == pytest.approx(statistics.fmean(losses))
    assert summary["by_epoch"][1]["validation"]["loss"] == summary["validation"]["loss"]
    assert list(summary["gradients"]) == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert any(name.startswith("recall/") for name in summary["metrics"])
    for worker in summary["workers"].values():
        parts = [worker[f"{phase}_seconds"] for phase in ("forward", "backward", "optimizer")]
        assert min(parts) > 0 and sum(parts) <= worker["compute_seconds"]
        assert worker["memory"]["process_bytes"] > 1e6
    model, (inputs, labels) = job.model(), job.val().tensors
    model.load_state_dict(read_model("run"))
    recall = (model(inputs).argmax(1)[labels == 2] == 2).float().mean()
    assert summary["validation"]["metrics"]["recall/2"] == pytest.approx(float(recall))


def test_tokens_come_from_the_loss_weight():
    job = toy_job.job(samples=100, loss=lambda model, batch: (model(batch[0]).square().mean(), 7 * len(batch[0])))
    assert train(job, workers=1)["tokens"] == 700


@pytest.mark.parametrize("mode", ["sync", "local"])
def test_scoring_in_training_changes_no_weight_buffer_or_mode(mode):
    seen = []

    def model():
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.5).eval(), nn.Linear(8, 4))

    def loss(model, batch):
        seen.append((torch.is_grad_enabled(), model[1].training, model[2].training))
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def metrics(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        return {"size": model(batch[0].mul_(2)).abs().mean()}

    settings = EXACT | {"mode": mode} | ({"local_steps": 100} if mode == "local" else {})
    for out, scoring in (("plain", None), ("scored", metrics)):
        job = toy_job.job(samples=200, model=model, loss=loss, metrics=scoring, val=None)
        summary = train(job, workers=1, out=out, **settings)
    assert summary["metrics"]["size"] > 0
    assert set(seen) == {(True, True, False)}
    torch.testing.assert_close(read_model("plain"), read_model("scored"), rtol=0, atol=0)


def test_callbacks_that_fail_or_hang_are_reported_and_harm_nothing(caplog, monkeypatch):
    monkeypatch.setattr(callbacks, "_CLOSING_SECONDS", 1.0)
    ended = []

    def broken(event):
        raise SystemExit("on purpose")

    def stuck(event):
        wait_until(lambda: ended)

    with Cluster(toy_job.job(samples=200, callbacks=[broken, stuck], metrics=lambda *_: {"odd": math.nan})) as cluster:
        cluster.add_worker()
        ended.append(cluster.finish())
    assert ended[0]["samples"] == 200
    assert caplog.text.count("the callback broken failed") == 1
    assert "the callback stuck is too slow" in caplog.text
    lines = (cluster.folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail) for line in lines][-1]["event"] == "end"
