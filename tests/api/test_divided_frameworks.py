"""Trainer and Lightning on several copies do what they do alone. In virtual time."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import gradwire
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from harness import read_model
from loops import POINTS, mlp
from reference import assert_same_weights
from simulated import STEP, seen, simulation

ROWS = [{"points": point, "labels": label, "row": row} for row, (point, label) in enumerate(POINTS)][:190]
PACES = (STEP, STEP, 3 * STEP)


class Rows(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def copies(train, paces=PACES, disturb=lambda running, started: None, **settings):
    with simulation(None, min_workers=len(paces), out="run", **settings) as running:
        started = [running.spawn(f"w{number}", lambda pace=pace: train(pace)) for number, pace in enumerate(paces)]
        disturb(running, started)
        summary = running.finish()
        return [each.outcome.result(0) for each in started], summary, running


def kill_one_and_add_one(train):
    def disturb(running, started):
        running.run_until(lambda: running.server.snapshot.epochs > 1.2)
        started.pop(1).kill()
        running.run_until(seconds=0.2)
        started.append(running.spawn("late", lambda: train(STEP)))

    return disturb


def rates_by_row(logs):
    return sorted((row, rate) for log in logs for rows, rate in log for row in rows)


# Trainer


class Scored(torch.nn.Module):
    def __init__(self, on_batch):
        super().__init__()
        self.net, self.on_batch = mlp(), on_batch

    def forward(self, points, labels, row):
        self.on_batch(row.tolist()) if self.training else None
        return {"loss": functional.cross_entropy(logits := self.net(points), labels), "logits": logits}


def train_trainer(pace, data=ROWS, callbacks=(), **arguments):
    """With no pace, alone. `trainer.read` has each batch's rows and rate."""
    transformers, read = pytest.importorskip("transformers"), []

    def on_batch(rows):
        read.append((rows, trainer.optimizer.param_groups[0]["lr"]))
        pace and sleep(pace)

    usual = {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "num_train_epochs": 3, "warmup_steps": 5}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    given = transformers.TrainingArguments("out" if pace else "alone", **usual | quiet | arguments)
    ours = [gradwire.TrainerCallback(server=ADDRESS)] if pace else []
    scores = {"compute_metrics": lambda told: {"accuracy": (told.predictions.argmax(1) == told.label_ids).mean()}}
    trainer = transformers.Trainer(
        Scored(on_batch), given, None, data, ROWS[:40], callbacks=[*ours, *callbacks], **scores
    )
    trainer.read, trainer.result = read, trainer.train()
    return trainer


def logged(trainer, name):
    return [entry["step"] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    "arguments",
    [
        {"eval_strategy": "epoch", "save_strategy": "epoch"},
        {"eval_strategy": "steps", "eval_steps": 20, "save_strategy": "steps", "save_steps": 30, "max_steps": 70},
        {"gradient_accumulation_steps": 5, "num_train_epochs": 2.5, "eval_strategy": "epoch"},
        {"data": Rows(), "max_steps": 110, "eval_strategy": "steps", "eval_steps": 25},
    ],
)
def test_trainers_take_the_rows_rates_and_intervals_of_one(arguments):
    alone = train_trainer(None, logging_steps=10, **arguments)
    trainers, summary, _ = copies(lambda pace: train_trainer(pace, logging_steps=10, **arguments))
    ours, theirs = rates_by_row(each.read for each in trainers), rates_by_row([alone.read])
    assert [row for row, _ in ours] == [row for row, _ in theirs]
    assert [rate for _, rate in ours] == pytest.approx([rate for _, rate in theirs])
    assert (summary["status"], summary["batches"]) == ("completed", alone.state.global_step)
    assert len(trainers[0].read) > 2 * len(trainers[2].read) > 0
    for trainer in trainers:
        assert trainer.state.global_step == alone.state.global_step == trainer.lr_scheduler.last_epoch
        assert logged(trainer, "eval_loss") == logged(alone, "eval_loss")
        assert set(logged(trainer, "loss")) <= set(logged(alone, "loss"))
        assert trainer.result.training_loss == pytest.approx(alone.result.training_loss, rel=0.35)
    assert logged(trainers[0], "loss") == logged(alone, "loss")
    assert {each.name for each in Path("out").glob("checkpoint-*")} == {
        each.name for each in Path("alone").glob("checkpoint-*")
    }
    final = trainers[0].evaluate()
    assert (summary["validation"]["loss"], summary["validation"]["metrics"]) == (
        final["eval_loss"],
        {"accuracy": final["eval_accuracy"]},
    )
    assert Path("run/best.pt").exists()


def test_trainers_outlast_a_kill_and_a_late_one_takes_up_the_schedule():
    def train(pace):
        return train_trainer(pace, eval_strategy="epoch")

    trainers, summary, _ = copies(train, disturb=kill_one_and_add_one(train))
    assert (summary["status"], summary["samples"]) == ("completed", 3 * len(ROWS))
    late = trainers[-1]
    assert 0.004 < late.read[0][1] < 0.0065 and late.state.global_step == 144
    assert logged(late, "eval_loss") == [96, 144]
    assert_same_weights(late.model.state_dict(), read_model("run"), tolerance=0)


def test_trainers_with_rows_of_their_own_read_them_all():
    halves = {STEP: ROWS[:95], 2 * STEP: ROWS[95:]}
    trainers, summary, running = copies(lambda pace: train_trainer(pace, halves[pace]), list(halves))
    assert [row for row, _ in rates_by_row(each.read for each in trainers)] == sorted(3 * list(range(190)))
    assert summary["status"] == "completed" and not any(event["is_shared"] for event in seen(running, "data"))


def test_one_trainers_early_stop_ends_them_all_on_the_best_weights():
    def train(pace):
        stopper = [pytest.importorskip("transformers").EarlyStoppingCallback(2)] * (pace == STEP)
        worst_first = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        return train_trainer(
            pace, callbacks=stopper, eval_strategy="epoch", save_strategy="epoch", num_train_epochs=20, **worst_first
        )

    trainers, summary, _ = copies(train, (STEP, 2 * STEP))
    assert summary["status"] == "completed" and summary["epochs"] < 3.5
    for trainer in trainers:
        assert_same_weights(trainer.model.state_dict(), read_model("run"), tolerance=0)
    state = json.loads(Path(trainers[0].state.best_model_checkpoint, "trainer_state.json").read_text())
    assert trainers[1].evaluate()["eval_loss"] == pytest.approx(state["best_metric"])


# Lightning


def train_module(pace, interval="step", loader=None, saving=None, callbacks=(), **options):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.read, self.validated, self.pending = mlp(), [], [], []
            self.automatic_optimization = interval != "manual"

        def training_step(self, batch, _):
            batch = batch[0] if isinstance(batch, list) else batch
            self.read.append((batch["row"].tolist(), self.trainer.optimizers[0].param_groups[0]["lr"]))
            self.pending.append(loss := functional.cross_entropy(self.net(batch["points"]), batch["labels"]))
            pace and sleep(pace)
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss), self.optimizers().step(), self.optimizers().zero_grad()
            return self.lr_schedulers().step() if self.trainer.is_last_batch else None

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.pending).mean())  # which takes a batch at least
            self.pending = []

        def validation_step(self, batch, _):
            self.log("val_loss", functional.cross_entropy(self.net(batch["points"]), batch["labels"]), batch_size=40)

        def on_validation_end(self):
            self.validated.append(self.global_step)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99 if interval == "step" else 0.5)
            return [optimizer], [scheduler if interval == "manual" else {"scheduler": scheduler, "interval": interval}]

    saver = lightning.callbacks.ModelCheckpoint("out" if pace else "alone", save_top_k=-1, **saving or {})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    ours = [gradwire.LightningCallback(server=ADDRESS)] if pace else []
    trainer = lightning.Trainer(
        callbacks=[*ours, saver, *callbacks], accelerator="cpu", **{"max_epochs": 3} | quiet | options
    )
    trainer.fit(module := Module(), loader() if loader else DataLoader(ROWS, 4), DataLoader(ROWS[:40], 40))
    module.last_step = trainer.global_step
    return module


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interval": "epoch", "accumulate_grad_batches": 5, "check_val_every_n_epoch": 3},
        {"max_steps": 70, "val_check_interval": 20, "saving": {"every_n_train_steps": 35}},
        {"interval": "manual", "limit_train_batches": 30},
        {"interval": "epoch", "loader": lambda: DataLoader(Rows(), 4)},
        {"loader": lambda: [DataLoader(ROWS, 4), DataLoader(ROWS, 8)]},
    ],
)
def test_modules_take_the_rows_rates_and_intervals_of_one(options):
    alone = train_module(None, **options)
    modules, summary, _ = copies(lambda pace: train_module(pace, **options))
    ours, theirs = rates_by_row(each.read for each in modules), rates_by_row([alone.read])
    assert [row for row, _ in ours] == [row for row, _ in theirs]
    assert [rate for _, rate in ours] == pytest.approx([rate for _, rate in theirs])
    assert (summary["status"], summary["batches"]) == ("completed", alone.last_step)
    assert len(modules[0].read) > 2 * len(modules[2].read) > 0
    for module in modules:
        assert (module.last_step, module.validated) == (alone.last_step, alone.validated)
    names = sorted(each.name for each in Path("alone").glob("*.ckpt"))
    assert sorted(each.name for each in Path("out").glob("*.ckpt")) == names
    assert_same_weights(torch.load(f"out/{names[-1]}")["state_dict"], read_model("run"), tolerance=0)
    assert summary["validation"]["loss"] < 1.2 and Path("run/best.pt").exists()


def test_modules_outlast_a_kill_and_a_late_one_takes_up_the_schedule():
    def train(pace):
        return train_module(pace, "epoch")

    modules, summary, _ = copies(train, disturb=kill_one_and_add_one(train))
    assert (summary["status"], summary["samples"]) == ("completed", 3 * len(ROWS))
    assert (modules[-1].read[0][1], modules[-1].read[-1][1], modules[-1].validated) == (0.005, 0.0025, [96, 144])


def test_one_modules_early_stop_ends_them_all():
    def train(pace):
        stopper = pytest.importorskip("lightning.pytorch").callbacks.EarlyStopping("val_loss", patience=2, mode="max")
        return train_module(pace, callbacks=[stopper] * (pace == STEP), max_epochs=20)

    modules, summary, _ = copies(train, (STEP, 2 * STEP))
    assert summary["status"] == "completed" and summary["epochs"] < 3.5
    for module in modules:
        assert_same_weights(module.state_dict(), read_model("run"), tolerance=0)
