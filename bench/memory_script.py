"""For memory.py: a model of any size whose step costs little, as a script and as a job.

python bench/memory_script.py WEIGHTS FROZEN STEPS [FILE]. With a file, the frozen weights are mapped from it.
"""

import sys

import torch
from torch import Tensor, nn

import gradwire

WIDTH, LAYER = 1024, 4096


class Wide(nn.Module):
    """Every trained weight gets a gradient."""

    def __init__(self, weights: int, frozen: int, mapped: str = "") -> None:
        super().__init__()
        torch.manual_seed(0)
        rows = [min(LAYER, weights // WIDTH - start) for start in range(0, weights // WIDTH, LAYER)]
        self.trained = nn.ParameterList(torch.randn(count, WIDTH).mul_(0.03) for count in rows)
        count = frozen // WIDTH // LAYER
        base = torch.from_file(mapped, size=count * LAYER * WIDTH).view(count, LAYER, WIDTH) if mapped else None
        parts = (torch.randn(LAYER, WIDTH) if base is None else base[index] for index in range(count))
        self.frozen = nn.ParameterList(nn.Parameter(part, requires_grad=False) for part in parts)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs + 0.01 * (self.frozen[0][0] if self.frozen else 0)
        return sum(((inputs @ each.T) - 1).square().mean() for each in self.trained)


def samples(steps: int) -> list[Tensor]:
    return list(torch.randn(2 * steps, WIDTH, generator=torch.Generator().manual_seed(0)))


def job(weights: str, frozen: str, steps: str, mapped: str = "") -> gradwire.Job:
    return gradwire.Job(
        model=lambda: Wide(int(weights), int(frozen), mapped),
        train=lambda: samples(int(steps)),
        loss=lambda model, batch: model(batch),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        batch_size=2,
    )


def main(weights: str, frozen: str, steps: str, mapped: str = "") -> None:
    model = Wide(int(weights), int(frozen), mapped)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradwire.join(model, optimizer) as run:
        for batch in run.batches(samples(int(steps)), 2):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
