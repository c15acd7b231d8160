"""A site that has some of Fashion-MNIST's classes: site_script.py SITES SLOWNESS SMALLER SEED RESULT.json

The last site takes SLOWNESS times as long for a step, and the first has SMALLER times fewer samples.
With SITES = 1, the one loop has the samples of all three.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwire
from gradwire.jobs import fashion

_SAMPLES, _EPOCHS, _BATCH_SIZE, _STEP_SECONDS = 9600, 2, 32, 0.01


def main(sites: int, slowness: float, smaller: int, seed: int, result: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    job = fashion.job()
    images, labels = job.train().tensors
    owned = [(labels % 3 == site).nonzero()[: _SAMPLES // (1 if site else smaller), 0] for site in range(3)]
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with gradwire.join(model, optimizer, batch_size=_BATCH_SIZE) as run:
        own = owned[run.index] if sites > 1 else torch.cat(owned)
        loader = DataLoader(TensorDataset(images[own], labels[own]), _BATCH_SIZE, shuffle=True)
        began = time.perf_counter()
        for _ in range(_EPOCHS):
            for batch in loader:
                time.sleep(_STEP_SECONDS * (slowness if run.index == 2 else 1))
                inputs, targets = job.transform(batch, True)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
    if run.index == 0:
        seconds, (inputs, targets) = time.perf_counter() - began, job.transform(job.val().tensors, False)
        accuracy = float((model(inputs).argmax(1) == targets).float().mean())
        result.write_text(json.dumps({"accuracy": accuracy, "seconds": seconds}))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
