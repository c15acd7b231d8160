"""A script as people write it for torchrun. It trains in each of the given ways in turn, each as a run of its own.

Usage: group_script.py NAME WAY=SERVER... Every rank saves what it ended with as NAME-WAY-RANK.pt.
"""

import os
import signal
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import gradwire
import toy_job
from gradwire.core.model import base

ROWS, EPOCHS = 120, 3
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DATA = TensorDataset(*toy_job.points(ROWS, seed=1).tensors, torch.arange(ROWS))


def meet():
    if "RANK" not in os.environ:
        return
    if DEVICE == "cuda":
        os.environ["LOCAL_RANK"] = str(gpu := RANK % torch.cuda.device_count())
        torch.cuda.set_device(gpu)
        os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # NCCL lets ranks share a GPU only if it takes them for two hosts
    distributed.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")


def loss_on(model, inputs, labels):
    return cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 33).requires_grad_(False), nn.Tanh(), nn.Linear(33, 9), nn.Tanh(), nn.Linear(9, 4)
    )


def sharded(model, mesh=None):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def whole(state):
    return {name: (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu() for name, each in state.items()}


def plain_loop(way, server, size=5):
    """`way` is words joined by +."""
    model, words = network().to(DEVICE), way.split("+")
    wrapped = (
        sharded(model) if "fsdp" in words else nn.parallel.DistributedDataParallel(model) if "ddp" in words else model
    )
    data = Subset(DATA, range(RANK, ROWS, RANKS)) if "halves" in words else DATA
    is_shuffled, is_divided = "shuffled" in words, distributed.is_initialized() and "halves" not in words
    sampler = DistributedSampler(data, shuffle=is_shuffled) if is_divided else None
    loader = DataLoader(data, size, is_shuffled and not is_divided, sampler)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * len(loader))
    rows, where = [], {"server": server, "name": sys.argv[1]} if server else {}
    with gradwire.join(model if "inner" in words else wrapped, optimizer, scheduler=scheduler, **where) as run:
        for epoch in range(EPOCHS):
            model[0].requires_grad_("thaws" in words and epoch > 0)
            for inputs, labels, numbers in loader if "private" in words else run.batches(loader):
                if "dies" in words and RANK == 1 and len(rows) > 10:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad(), loss_on(wrapped, inputs, labels).backward(), optimizer.step()
                scheduler.step()
                rows += numbers.tolist()
            with torch.no_grad():
                loss = loss_on(wrapped, *DATA.tensors[:2])
            if RANK == 0:
                run.report_validation(loss)
    with torch.no_grad():
        loss = loss_on(wrapped, *DATA.tensors[:2]).item()
    return {"state": whole(model.state_dict()), "rows": rows, "rate": scheduler.get_last_lr()[0], "loss": loss}


def with_accelerate(_, server):
    import accelerate

    accelerator, model, rows = accelerate.Accelerator(cpu=DEVICE == "cpu"), network(), []
    optimizer, loader = torch.optim.AdamW(model.parameters(), 0.02), DataLoader(DATA, 5, shuffle=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * len(loader))
    wrapped, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    with gradwire.join(wrapped, optimizer, scheduler=scheduler, server=server, name=sys.argv[1]) as run:
        for _ in range(EPOCHS):
            for inputs, labels, numbers in run.batches(loader):
                optimizer.zero_grad(), accelerator.backward(cross_entropy(wrapped(inputs), labels)), optimizer.step()
                scheduler.step()
                rows += numbers.tolist()
    return {"state": whole(model.state_dict()), "rows": rows, "rate": scheduler.get_last_lr()[0]}


def with_trainer(_, server):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, batch, return_outputs=False, **_):
            rows.extend(batch["numbers"].tolist() * model.training)
            loss = cross_entropy(model(batch["inputs"]), batch["labels"])
            return (loss, {}) if return_outputs else loss

    rows, data = [], [dict(zip(("inputs", "labels", "numbers"), row, strict=True)) for row in DATA]
    options = {"use_cpu": DEVICE == "cpu", "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    options |= {"eval_strategy": "epoch", "label_names": ["labels"], "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(
        "trainer", per_device_train_batch_size=3, num_train_epochs=EPOCHS, learning_rate=0.02, **options
    )
    callback = gradwire.TrainerCallback(server=server, name=sys.argv[1])
    trainer = Trainer(network(), arguments, train_dataset=data, eval_dataset=data, callbacks=[callback])
    trainer.train()
    return {"state": whole(trainer.model.state_dict()), "rows": rows, "rate": trainer.lr_scheduler.get_last_lr()[0]}


def with_lightning(way, server):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def configure_model(self):
            sharded(self.net, self.device_mesh["data_parallel"]) if "fsdp" in way else None

        def training_step(self, batch):
            rows.extend(batch[2].tolist())
            return cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    rows, module, strategies = [], Module(), lightning.pytorch.strategies
    strategy = strategies.ModelParallelStrategy(RANKS, 1) if "fsdp" in way else "ddp" if RANKS > 1 else "auto"
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
    callbacks = [gradwire.LightningCallback(server=server, name=sys.argv[1])]
    devices = min(RANKS, torch.cuda.device_count() or RANKS)
    machines = {"accelerator": DEVICE, "devices": devices, "num_nodes": RANKS // devices}
    trainer = lightning.Trainer(strategy=strategy, max_epochs=EPOCHS, callbacks=callbacks, **machines, **quiet)
    trainer.fit(module, DataLoader(DATA, 5, shuffle=True), DataLoader(DATA, 30))
    return {"state": whole(module.state_dict()), "rows": rows, "rate": trainer.optimizers[0].param_groups[0]["lr"]}


if __name__ == "__main__":
    meet()
    for way, server in (word.split("=") for word in sys.argv[2:]):
        base.MOST_SENT_BYTES = 0 if "base" in way.split("+") else 10**6  # here, since tests import the rest
        train = globals().get(f"with_{way.split('+')[0]}", plain_loop)
        torch.save(train(way, server), f"{sys.argv[1]}-{way}-{RANK}.pt")
