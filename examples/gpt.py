"""A small GPT that learns the characters of a text, in a loop with a scheduler, accumulation and clipping.

python examples/gpt.py --text book.txt
gradwire launch examples/gpt.py --workers 2 -- --text book.txt
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

import gradwire

CONTEXT, WIDTH, BATCH, MICRO_BATCH, TOP_RATE = 64, 96, 16, 8, 3e-3


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of guessing each byte from those before it."""
        hidden = self.tokens(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=windows.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.cross_entropy(self.head(self.norm(hidden)).transpose(1, 2), windows[:, 1:])


def rate(done: float) -> float:
    """A warm-up over the first tenth, and a cosine down to a tenth."""
    return min(10 * done, 1.0) * (0.55 + 0.45 * math.cos(math.pi * done))


def main(words: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="by default, Python's own help pages")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args(words)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    data = torch.tensor(list(text), device=device)
    cut = len(data) * 9 // 10
    train, held_out = (part.unfold(0, CONTEXT + 1, CONTEXT) for part in (data[:cut], data[cut:]))
    loader, held_out = DataLoader(list(train), BATCH, shuffle=True), held_out[:64]
    model, steps = GPT().to(device), args.epochs * len(loader)
    optimizer = torch.optim.AdamW(model.parameters(), TOP_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate((step + 1) / steps))
    before = model(held_out).item()

    with gradwire.join(model, optimizer, scheduler=scheduler) as run:
        for _ in range(args.epochs):
            for batch in run.batches(loader):
                for part in batch.split(MICRO_BATCH):
                    (model(part) * len(part) / len(batch)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            with torch.no_grad():
                run.report_validation(model(held_out))

    after = model(held_out).item()
    print(f"held-out loss: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
