"""LoRA on all-MiniLM-L6-v2 (Sentence Transformers, Apache 2.0 licence): which module is this line of Python from?

It needs transformers and peft, and downloads 90 MB.
"""

import functools
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gradwire

BASE = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("argparse", "inspect", "tarfile", "turtle", "typing", "doctest", "mailbox", "_pydecimal")
TOKENS = 16


def make_model() -> nn.Module:
    import peft
    import transformers

    logging: Any = transformers.logging
    logging.set_verbosity_error()  # each of the many loads would report the new head
    logging.disable_progress_bar()
    base = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=len(MODULES))
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    model: nn.Module = peft.get_peft_model(base, config)
    return model


@functools.cache
def lines(held_out: bool) -> TensorDataset:
    """Every 25th is held out."""
    import transformers

    folder = Path(sysconfig.get_path("stdlib"))
    found = {
        line.strip(): label
        for label, module in enumerate(MODULES)
        for line in (folder / f"{module}.py").read_text(encoding="utf-8").splitlines()
        if len(line.strip()) > 25
    }
    texts = [text for number, text in enumerate(found) if (number % 25 == 0) == held_out]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    return TensorDataset(encoded["input_ids"], encoded["attention_mask"], torch.tensor([found[text] for text in texts]))


def loss(model: Any, batch: list[Tensor]) -> Tensor:
    mean: Tensor = model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss
    return mean


def job(rate: float = 1e-3) -> gradwire.Job:
    return gradwire.Job(
        model=make_model,
        train=lambda: lines(held_out=False),
        val=lambda: lines(held_out=True),
        loss=loss,
        optimizer=lambda model: torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate),
        batch_size=4,
        schedule="linear",
        warmup=0.05,
        clip=1.0,
    )
