"""A GPT on one of two tasks, for benchmarks in which stale or sparse training shows.

`recall`  each row repeats a few random words of its own, so only looking back predicts it. That skill forms abruptly,
          and noisy training delays it. The defaults train in a minute on a CPU.
`code`    the bytes of the Python sources of the standard library and, for long rows, of torch.
"""

import functools
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import gradwire

WORDS, SHORTEST, LONGEST = 4, 2, 5
VALIDATION_ROWS = 1024
_SHORT_ROW = 64  # bytes; the standard library alone has enough of those


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(2, width // 64)
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.attend, self.widen = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 4 * width, bias=False)
        self.attended, self.narrow = nn.Linear(width, width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        parts = self.attend(self.norms[0](x)).view(rows, length, 3 * self.heads, -1).transpose(1, 2).chunk(3, dim=1)
        seen = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], is_causal=True)
        x = x + self.attended(seen.transpose(1, 2).reshape(rows, length, width))
        out: Tensor = x + self.narrow(functional.gelu(self.widen(self.norms[1](x))))
        return out


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int, context: int, vocabulary: int) -> None:
        super().__init__()
        deviation = 0.1 if width <= 64 else 0.02
        self.embedding = nn.Parameter(deviation * torch.randn(vocabulary, width))
        self.position = nn.Parameter(deviation * torch.randn(context, width))
        stack = [Layer(width) for _ in range(layers)]
        self.layers = nn.Sequential(*stack)
        self.norm = nn.LayerNorm(width, bias=False)
        for layer in stack:
            for reading, writing in ((layer.attend, layer.attended), (layer.widen, layer.narrow)):
                nn.init.normal_(reading.weight, std=deviation)
                nn.init.normal_(writing.weight, std=deviation / (2 * layers) ** 0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        x: Tensor = self.norm(self.layers(functional.embedding(tokens, self.embedding) + self.position))
        return x @ self.embedding.T


@functools.cache
def recall_rows(count: int, length: int, vocabulary: int, seed: int) -> Tensor:
    random = torch.Generator().manual_seed(seed)
    odds = 1 / (8 + torch.arange(vocabulary))
    words = torch.multinomial(odds, count * WORDS * LONGEST, True, generator=random).view(count, WORDS, LONGEST)
    sizes = torch.randint(SHORTEST, LONGEST + 1, (count, WORDS), generator=random)
    every, letter, rows = torch.arange(count), torch.zeros(count, dtype=torch.long), []
    word = letter
    for _ in range(length):
        word = torch.where(letter == 0, torch.randint(WORDS, (count,), generator=random), word)
        rows.append(words[every, word, letter])
        letter = (letter + 1) % sizes[every, word]
    return torch.stack(rows, dim=1).short()


@functools.cache
def code_rows(count: int, length: int, held_out: bool) -> Tensor:
    paths = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paths += Path(torch.__file__).parent.rglob("*.py") if length > _SHORT_ROW else ()
    source = bytearray(b"".join(path.read_bytes() for path in sorted(paths)))
    rows = torch.frombuffer(source, dtype=torch.uint8).unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[:count] if held_out else rows[VALIDATION_ROWS:][torch.arange(count) % (len(rows) - VALIDATION_ROWS)]


def job(
    task: str = "recall",
    optimizer: str = "adamw",
    rate: float = 0.0,
    batches: int = 6000,
    batch_size: int = 8,
    width: int = 64,
    layers: int = 2,
    context: int = 32,
    vocabulary: int = 64,
) -> gradwire.Job:
    def rows(count: int, held_out: bool) -> TensorDataset:
        if task == "recall":
            return TensorDataset(recall_rows(count, context + 1, vocabulary, seed=int(held_out)))
        return TensorDataset(code_rows(count, context + 1, held_out))

    def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
        if optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), rate or 0.3, momentum=0.9)
        return torch.optim.AdamW(model.parameters(), rate or 3e-3, betas=(0.9, 0.95), weight_decay=0.1)

    return gradwire.Job(
        model=lambda: Gpt(width, layers, context, vocabulary),
        train=lambda: rows(batches * batch_size, held_out=False),
        val=lambda: rows(VALIDATION_ROWS, held_out=True),
        transform=lambda batch, training: (batch[0][:, :-1].long(), batch[0][:, 1:].long()),
        optimizer=make_optimizer,
        batch_size=batch_size,
        schedule="linear",
        warmup=0.05,
        clip=1.0,
    )
