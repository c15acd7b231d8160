"""A LoRA fine-tune with Hugging Face's Trainer. Needs the `trainer` and `examples` extras.

python examples/trainer_lora.py --text book.txt
gradwire launch examples/trainer_lora.py --workers 2 -- --text book.txt
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

import gradwire

CONTEXT = 32


def main(words: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="by default, Python's own help pages")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--qlora", action="store_true", help="hold the base in 4 bits; needs bitsandbytes and a GPU")
    args = parser.parse_args(words)

    set_seed(0)
    text = args.text.read_text(encoding="utf-8") if args.text else " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, CONTEXT, CONTEXT)]
    bits = (
        BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        if args.qlora
        else None
    )
    base = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=bits)
    is_gpt2 = base.config.model_type == "gpt2"  # it stores its linear layers transposed
    trainer = Trainer(
        get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=is_gpt2)),
        TrainingArguments(
            "lora",
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=[window for number, window in enumerate(windows) if number % 100],
        eval_dataset=windows[::100],
        callbacks=[gradwire.TrainerCallback()],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    print(f"held-out loss: {before:.3f} before, {after:.3f} after; the adapter is in lora/")
    return before, after


if __name__ == "__main__":
    main()
