"""A small byte-level transformer that learns Python from the standard library's own source."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import gradwire

CONTEXT = 64
WIDTH = 128
HEADS = 4
LAYERS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        rows, length, _ = x.shape
        heads = self.attention_in(self.attention_norm(x)).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).reshape(rows, length, WIDTH))
        out: Tensor = x + self.mlp(x)
        return out


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position.weight[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits

    @torch.no_grad()
    def continue_text(self, prompt: str, length: int, temperature: float = 0.6) -> str:
        tokens = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1)))
        return bytes(tokens).decode(errors="replace")


def windows(held_out: bool, limit: int = 0) -> TensorDataset:
    """Windows of CONTEXT + 1 bytes; every 20th is held out. `limit` picks so many, evenly spread."""
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    rows = torch.frombuffer(bytearray(source), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    rows = rows[(torch.arange(len(rows)) % 20 == 0) == held_out]
    if 0 < limit < len(rows):
        rows = rows[torch.arange(limit) * len(rows) // limit]
    return TensorDataset(rows)


def next_byte_pairs(batch: list[Tensor], training: bool) -> tuple[Tensor, Tensor]:
    tokens = batch[0].long()
    return tokens[:, :-1], tokens[:, 1:]


def job(train_windows: int = 0, val_windows: int = 0) -> gradwire.Job:
    return gradwire.Job(
        model=ByteModel,
        train=lambda: windows(held_out=False, limit=train_windows),
        val=lambda: windows(held_out=True, limit=val_windows),
        transform=next_byte_pairs,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=2e-3),
        schedule="linear",
        warmup=0.05,
        batch_size=8,
        static=True,
    )
