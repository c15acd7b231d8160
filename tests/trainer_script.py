"""A Trainer script for a small language model. Usage: trainer_script.py NAME MODEL WAY [SERVER]

WAY is words joined by +: fsdp, lora, 4bit, mixed.
"""

import sys

import peft
import torch
import transformers
from group_script import DEVICE, RANK, meet, whole

import gradwire
from gradwire.core.model import base
from gradwire.worker.script.group.ranks import reshard

ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(12) + torch.arange(96)[:, None]) % 16]


def train(name, folder, way, server=None):
    words = way.split("+")
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        name,
        per_device_train_batch_size=4,
        num_train_epochs=3,
        learning_rate=0.003,
        bf16="mixed" in words,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        **({"fsdp": True, "fsdp_config": {"version": 2}} if "fsdp" in words else {}),
    )
    bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": DEVICE}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **(bits if "4bit" in words else {}))
    if "4bit" in words:
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if "lora" in words else model
    callbacks = [gradwire.TrainerCallback(server=server, name=name)] if server else []
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:16], callbacks=callbacks)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    reshard(model)
    return {
        "loss": loss,
        "state": whole({n: each.detach() for n, each in model.named_parameters() if each.requires_grad}),
    }


if __name__ == "__main__":
    meet()
    base.MOST_SENT_BYTES = 0
    torch.save(train(*sys.argv[1:]), f"{sys.argv[1]}-{RANK}.pt")
