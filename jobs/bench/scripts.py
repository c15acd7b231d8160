"""The two ways in which the benchmark trains as a user's script does. `script` holds a job's model, data and recipe."""

import tempfile
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradwire


def loop(script: Any) -> None:
    model, optimizer, scheduler = script.model, script.optimizer, script.scheduler
    loader = DataLoader(script.data, script.size, shuffle=True)
    with gradwire.join(model, optimizer, scheduler=scheduler, **script.where) as run:
        for _ in range(script.epochs):
            for batch in run.batches(loader):
                optimizer.zero_grad()
                script.loss(model, batch).backward()
                if script.job.clip:
                    nn.utils.clip_grad_norm_(model.parameters(), script.job.clip)
                optimizer.step()
                scheduler.step()


def trainer(script: Any) -> None:
    import transformers

    methods = {"compute_loss": lambda _, model, batch, **__: script.loss(model, batch["batch"])}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=script.epochs,
            per_device_train_batch_size=script.size,
            max_grad_norm=script.job.clip or 0,
            seed=script.seed,
            use_cpu=script.device.type == "cpu",
            remove_unused_columns=False,
            report_to="none",
            disable_tqdm=True,
            save_strategy="no",
            logging_strategy="no",
        )
        type("Trainer", (transformers.Trainer,), methods)(
            script.model,
            arguments,
            lambda rows: {"batch": torch.utils.data.default_collate(rows)},
            script.data,
            callbacks=[gradwire.TrainerCallback(**script.where)],
            optimizers=(script.optimizer, script.scheduler),
        ).train()
