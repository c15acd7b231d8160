"""Fine-tune a Hugging Face language model on a text file, whole or with LoRA. Needs the `examples` extra.

gradwire run examples/finetune.py --arg text=book.txt
gradwire run examples/finetune.py --arg text=book.txt --arg lora=8
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwire

HELD_OUT_EVERY = 10


def make_model(name: str, lora_rank: int) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name)
    if not lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    is_gpt2 = model.config.model_type == "gpt2"  # it stores its linear layers transposed
    config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, fan_in_fan_out=is_gpt2)
    return get_peft_model(model, config)


def load_windows(text: str, name: str, context: int, held_out: bool) -> list[dict[str, Tensor]]:
    content = Path(text).expanduser().read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(content, verbose=False)["input_ids"])
    if len(tokens) < 2 * context:
        raise ValueError(f"{text} has {len(tokens)} tokens, and training needs at least {2 * context}")
    windows = tokens[: len(tokens) // context * context].view(-1, context)
    return [
        {"input_ids": window, "labels": window}  # the model shifts the labels itself
        for index, window in enumerate(windows)
        if (index % HELD_OUT_EVERY == 0) == held_out
    ]


def job(
    text: str, lora: int = 0, model: str = "distilbert/distilgpt2", context: int = 128, batch_size: int = 4
) -> gradwire.Job:
    """`lora` is the adapters' rank; 0 trains every weight."""

    def export(trained: Any, folder: Path) -> None:
        trained.save_pretrained(folder / "pretrained")
        AutoTokenizer.from_pretrained(model).save_pretrained(folder / "pretrained")

    return gradwire.Job(
        model=lambda: make_model(model, lora),
        train=lambda: load_windows(text, model, context, held_out=False),
        val=lambda: load_windows(text, model, context, held_out=True),
        optimizer=lambda built: torch.optim.AdamW(built.parameters(), lr=1e-3 if lora else 5e-5),
        schedule="linear",
        warmup=0.1,
        clip=1.0,
        batch_size=batch_size,
        static=True,
        export=export,
    )
