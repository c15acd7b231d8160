"""The callbacks, inside the real Trainer and Lightning."""

import itertools
import pickle
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils.data import DataLoader

import gradwire
from gradwire.core.errors import UsageError
from gradwire.server.control.work.loops import Loops
from harness import PATIENCE, Cluster, in_thread, read_model
from loops import EXACT, POINTS, accuracy, mlp, where
from reference import assert_same_weights

NOWHERE = {"server": "127.0.0.1:1"}
TEXTS = [{"input_ids": (row := torch.arange(first, first + 8) % 50), "labels": row} for first in range(42)]


@pytest.fixture
def losses(monkeypatch):
    """Each step's, as the server hears it."""
    heard, note_step = [], Loops.note_step
    monkeypatch.setattr(Loops, "note_step", lambda *given: heard.append(given[-1].loss) or note_step(*given))
    return heard


def test_the_names_need_neither_library():
    script = """
import sys
sys.modules.update(transformers=None, lightning=None, pytorch_lightning=None)
from gradwire import *
for callback in (TrainerCallback, LightningCallback):
    try:
        callback()
    except GradwireError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install '.[trainer]'" in output and "pip install '.[lightning]'" in output


# Trainer


@pytest.fixture
def transformers():
    pytest.importorskip("accelerate")
    return pytest.importorskip("transformers")


def make_trainer(transformers, *callbacks, **arguments):
    """`trainer.seen` lists the first token of each text that it has read."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0  # threads share torch's generator
    model, seen = transformers.GPT2LMHeadModel(config), []
    usual = {"output_dir": "out", "per_device_train_batch_size": 4, "learning_rate": 1e-2, "num_train_epochs": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(**usual | quiet | arguments)

    def collate(texts):
        seen.extend(int(text["input_ids"][0]) for text in texts)
        return transformers.default_data_collator(texts)

    trainer = transformers.Trainer(model, arguments, collate, TEXTS, TEXTS[:8], callbacks=list(callbacks))
    trainer.seen = seen
    return trainer


def on(transformers, event, function):
    hook = {event: lambda self, args, state, control, **_: function(state) and None}
    return type("Hook", (transformers.TrainerCallback,), hook)()


def test_one_trainer_takes_the_steps_that_it_takes_alone(transformers, losses):
    def train(*callbacks):
        trainer = make_trainer(transformers, *callbacks, gradient_accumulation_steps=3, logging_steps=1)
        trainer.train()
        return trainer

    plain, alone = train(), train(gradwire.TrainerCallback())
    assert_same_weights(alone.model.state_dict(), plain.model.state_dict(), tolerance=0)
    with Cluster(None, **EXACT) as cluster:
        joined = train(gradwire.TrainerCallback(**where(cluster)))
        summary = cluster.finish()
    assert (summary["status"], summary["batches"], summary["samples"]) == ("completed", 8, 84)
    assert_same_weights(joined.model.state_dict(), plain.model.state_dict(), tolerance=1e-4)
    logged = [entry["loss"] for entry in plain.state.log_history[:-1]]
    assert losses == pytest.approx(logged, rel=1e-3)
    assert vars(joined).keys() == vars(plain).keys()
    with pytest.raises(UsageError, match=r"ended with the first train\(\)"):
        joined.train()


def test_two_trainers_divide_each_epoch_and_save_the_shared_weights(transformers):
    with Cluster(None, min_workers=2) as cluster:
        trainers = [
            make_trainer(transformers, gradwire.TrainerCallback(**where(cluster)), save_steps=10) for _ in range(2)
        ]
        for each in [in_thread(trainer.train) for trainer in trainers]:
            each.result(PATIENCE)
        assert cluster.finish()["samples"] == 2 * 42
    assert sorted(trainers[0].seen + trainers[1].seen) == sorted(2 * list(range(42)))
    final = read_model(cluster.folder)
    for trainer, folder in zip(trainers, ("out", "out/copy-1"), strict=True):
        assert trainer.args.output_dir == "out"
        assert_same_weights(trainer.model.state_dict(), final, tolerance=0)
        saved = load_file(f"{folder}/checkpoint-22/model.safetensors")
        assert_same_weights(saved, {name: final[name] for name in saved}, tolerance=0)


def test_a_trainer_resumes_into_a_new_run(transformers):
    plain = make_trainer(transformers, save_steps=5)
    plain.train()
    with Cluster(None, **EXACT) as cluster:
        resumed = make_trainer(transformers, gradwire.TrainerCallback(**where(cluster)), save_strategy="no")
        resumed.train(resume_from_checkpoint="out/checkpoint-15")
        assert cluster.finish()["batches"] == 7
    assert_same_weights(read_model(cluster.folder), plain.model.state_dict(), tolerance=1e-4)


def test_trainers_that_load_their_best_checkpoints_end_on_one_of_them(transformers):
    def make():
        each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 3}
        worst_first = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        return make_trainer(transformers, gradwire.TrainerCallback(**where(cluster)), **each_epoch, **worst_first)

    with Cluster(None, min_workers=2) as cluster:
        trainers = [make(), make()]
        for each in [in_thread(trainer.train) for trainer in trainers]:
            each.result(PATIENCE)
        assert cluster.finish()["status"] == "completed"
    final = read_model(cluster.folder)
    bests = [load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors") for trainer in trainers]
    assert all(trainer.state.best_model_checkpoint.endswith("checkpoint-11") for trainer in trainers)
    assert any(all(torch.equal(final[name], value) for name, value in best.items()) for best in bests)
    for trainer in trainers:
        assert_same_weights(trainer.model.state_dict(), final, tolerance=0)


@pytest.mark.parametrize("named", [True, "out/checkpoint-20"])
def test_each_trainer_resumes_from_its_own_checkpoint(transformers, named, monkeypatch):
    def in_turn(*arguments):
        """What torch may load is a setting of the process, which this changes and changes back."""
        with lock:
            load(*arguments)

    lock, load = threading.Lock(), transformers.Trainer._load_rng_state
    monkeypatch.setattr(transformers.Trainer, "_load_rng_state", in_turn)
    for folder, steps in (("out", 20), ("out/copy-1", 15)):
        make_trainer(transformers, output_dir=folder, max_steps=steps).train()
    with Cluster(None, min_workers=2) as cluster:
        trainers = [make_trainer(transformers, gradwire.TrainerCallback(**where(cluster))) for _ in range(2)]
        for each in [in_thread(trainer.train, resume_from_checkpoint=named) for trainer in trainers]:
            each.result(PATIENCE)
        assert cluster.finish()["batches"] == 22 - 15  # from the earlier of the two
    assert Path("out/checkpoint-22").exists() and Path("out/copy-1/checkpoint-22").exists()


def test_a_trainer_with_a_scaler_counts_each_step_once(transformers):
    with Cluster(None, **EXACT) as cluster:
        trainer = make_trainer(transformers, gradwire.TrainerCallback(**where(cluster)), save_strategy="no")
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        trainer.train()
        assert cluster.finish()["batches"] == 22
    assert trainer.optimizer.scaler is not None
    assert_same_weights(read_model(cluster.folder), trainer.model.state_dict(), tolerance=0)


@pytest.mark.parametrize("error", [KeyError("its own"), KeyboardInterrupt()])
def test_a_trainer_that_fails_holds_nobody_up(transformers, error):
    def fail(*_):
        if next(passes) == 1:
            raise error

    passes = itertools.count()

    with Cluster(None, min_workers=2) as cluster:
        failing, other = (make_trainer(transformers, save_strategy="no") for _ in range(2))
        failing.model.register_forward_hook(fail)
        for trainer in (failing, other):
            trainer.add_callback(gradwire.TrainerCallback(**where(cluster)))
        outcomes = [in_thread(trainer.train) for trainer in (failing, other)]
        assert outcomes[0].exception(PATIENCE) is error
        outcomes[1].result(PATIENCE)
        assert cluster.finish()["samples"] == 2 * 42
    assert "training_step" not in vars(failing) and "call_event" not in vars(failing.callback_handler)


def test_a_trainer_stops_with_the_run(transformers):
    with Cluster(None, steps=10) as cluster:
        trainer = make_trainer(transformers, gradwire.TrainerCallback(**where(cluster)), max_steps=10**5)
        assert 10 <= trainer.train().global_step < 10**5
        cluster.finish()
    assert_same_weights(trainer.model.state_dict(), read_model(cluster.folder), tolerance=0)


def test_what_a_trainer_cannot_share_is_refused_by_name(transformers):
    trainer = make_trainer(
        transformers,
        on(transformers, "on_train_begin", lambda _: setattr(trainer, "is_deepspeed_enabled", True)),
        gradwire.TrainerCallback(**NOWHERE),
    )
    with pytest.raises(UsageError, match="DeepSpeed"):
        trainer.train()
    with pytest.raises(UsageError, match=r"TrainerCallback\(\) has no keyword 'sever'"):
        gradwire.TrainerCallback(sever="")


# Lightning


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


def make_module(lightning, is_manual=False, on_batch=lambda module: None):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization, self.seen, self.losses = mlp(), not is_manual, [], []

        def training_step(self, batch, _):
            on_batch(self)
            self.seen.append(float(batch[0][0, 0]))
            if not is_manual:
                loss = functional.cross_entropy(self.net(batch[0]), batch[1])
                self.losses.append(loss.item())
                return loss
            self.losses.append(0.0)
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss := functional.cross_entropy(self.net(batch[0]), batch[1]))
                self.losses[-1] += loss.item()
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
            return None

        def configure_optimizers(self):
            if is_manual:
                return [torch.optim.SGD(part.parameters(), 0.05, 0.9) for part in (self.net[:2], self.net[2:])]
            optimizer = torch.optim.SGD(self.parameters(), 0.05, 0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    return Module()


def fit(lightning, module, *callbacks, loader=None, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    usual = {"max_epochs": 2, "enable_checkpointing": False}
    trainer = lightning.Trainer(callbacks=list(callbacks), **quiet | usual | options)
    trainer.fit(module, loader or DataLoader(POINTS, 60), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize(
    ("library", "is_manual", "accumulation"),
    [("lightning.pytorch", False, 3), ("lightning.pytorch", True, 1), ("pytorch_lightning", False, 1)],
)
def test_one_module_takes_the_steps_that_it_takes_alone(library, is_manual, accumulation, losses):
    lightning = pytest.importorskip(library)
    plain, alone, joined = (make_module(lightning, is_manual) for _ in range(3))
    fit(lightning, plain, accumulate_grad_batches=accumulation)
    fit(
        lightning, alone, pickle.loads(pickle.dumps(gradwire.LightningCallback())), accumulate_grad_batches=accumulation
    )
    assert_same_weights(alone.state_dict(), plain.state_dict(), tolerance=0)
    with Cluster(None, **EXACT) as cluster:
        callback = gradwire.LightningCallback(**where(cluster))
        trainer = fit(lightning, joined, callback, accumulate_grad_batches=accumulation)
        summary = cluster.finish()
    assert isinstance(callback, lightning.Callback)
    assert (summary["status"], summary["batches"], summary["samples"]) == (
        "completed",
        2 * -(-11 // accumulation),
        1280,
    )
    assert losses[0] == pytest.approx(sum(plain.losses[:accumulation]) / accumulation, rel=1e-3)
    assert_same_weights(joined.state_dict(), plain.state_dict(), tolerance=1e-4)
    with pytest.raises(UsageError, match=r"ended with the first fit\(\)"):
        trainer.fit(joined, DataLoader(POINTS, 60))


@pytest.mark.parametrize("is_manual", [False, True])
def test_two_modules_divide_each_epoch_and_save_the_shared_weights(lightning, is_manual):
    def train(module):
        saver, callback = lightning.callbacks.ModelCheckpoint("out"), gradwire.LightningCallback(**where(cluster))
        options = {"enable_checkpointing": True, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 3}
        fit(lightning, module, saver, callback, loader=DataLoader(POINTS, 20), **options)
        return Path(saver.best_model_path)

    modules = [make_module(lightning, is_manual) for _ in range(2)]
    with Cluster(None, min_workers=2) as cluster:
        paths = [each.result(PATIENCE) for each in [in_thread(train, module) for module in modules]]
        assert cluster.finish()["samples"] == 3 * 640
    first, second = (module.seen for module in modules)
    assert first and second and sorted(first + second) == sorted(3 * POINTS.tensors[0][::20, 0].tolist())
    assert {path.parent.name for path in paths} == {"out", "copy-1"}
    for module, path in zip(modules, paths, strict=True):
        assert_same_weights(module.state_dict(), read_model(cluster.folder), tolerance=0)
        assert_same_weights(torch.load(path)["state_dict"], read_model(cluster.folder), tolerance=0)
    assert accuracy(modules[0].net) > 0.8


def test_a_module_resumes_into_a_new_run(lightning):
    plain, resumed = make_module(lightning), make_module(lightning)
    fit(lightning, plain)
    fit(lightning, make_module(lightning), max_epochs=1).save_checkpoint("half.ckpt")
    with Cluster(None, **EXACT) as cluster:
        fit(lightning, resumed, gradwire.LightningCallback(**where(cluster)), resume="half.ckpt")
        assert cluster.finish()["batches"] == 11
    assert_same_weights(read_model(cluster.folder), plain.state_dict(), tolerance=1e-4)


def test_each_module_resumes_from_its_own_checkpoint(lightning):
    def resume():
        callback = gradwire.LightningCallback(**where(cluster))
        fit(lightning, make_module(lightning), callback, resume="out/last.ckpt", max_epochs=3)

    for folder, epochs in (("out", 2), ("out/copy-1", 1)):
        fit(lightning, make_module(lightning), max_epochs=epochs).save_checkpoint(f"{folder}/last.ckpt")
    with Cluster(None, min_workers=2) as cluster:
        for each in [in_thread(resume), in_thread(resume)]:
            each.result(PATIENCE)
        assert cluster.finish()["batches"] == 22  # from the earlier of the two


def test_a_module_that_fails_holds_nobody_up(lightning):
    failing = make_module(lightning, on_batch=lambda module: len(module.seen) == 1 and {}["its own"])
    with Cluster(None, min_workers=2) as cluster:
        outcomes = [
            in_thread(fit, lightning, module, gradwire.LightningCallback(**where(cluster)))
            for module in (failing, make_module(lightning))
        ]
        assert repr(outcomes[0].exception(PATIENCE)) == repr(KeyError("its own"))
        outcomes[1].result(PATIENCE)
        assert cluster.finish()["batches"] == 22


def test_a_module_stops_with_the_run_whatever_its_least_length(lightning):
    module = make_module(lightning)
    with Cluster(None, steps=10) as cluster:
        callback = gradwire.LightningCallback(**where(cluster))
        trainer = fit(lightning, module, callback, min_epochs=1000, min_steps=10**4, max_epochs=-1)
        cluster.finish()
    assert 10 <= trainer.global_step < 10**4 and trainer.min_epochs == 1000
    assert_same_weights(module.state_dict(), read_model(cluster.folder), tolerance=0)


def test_a_strategy_that_hides_the_weights_is_refused_by_name(lightning):
    trainer = types.SimpleNamespace(strategy=lightning.strategies.FSDPStrategy())
    with pytest.raises(UsageError, match="FSDPStrategy"):
        gradwire.LightningCallback(**NOWHERE).setup(trainer, make_module(lightning), "fit")
