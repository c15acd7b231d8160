"""What joining a run costs a script on a GPU, in its memory and in the time of a step.

A transformer trains with AdamW under autocast: alone, joined, and joined on a GPU that other tensors have filled.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import gradwire
from network import free_port

WIDTH, TOKENS, BATCH = 2048, 1024, 16


def train(layers: int, steps: int, server: str | None, room: int | None = None) -> tuple[int, float, int]:
    """The peak of bytes on the GPU, the seconds of a step after the first fifth, and the bytes of the weights."""
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - room if room else 0, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True, "device": "cuda"}
    model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, **options) for _ in range(layers)))
    optimizer, began = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), 0.0
    with gradwire.join(model, optimizer, steps=steps, **({"server": server, "log": "quiet"} if server else {})):
        for step in range(steps):
            if step == steps // 5:
                torch.cuda.synchronize()
                began = time.perf_counter()
            inputs = torch.randn(BATCH, TOKENS, WIDTH, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / (steps - steps // 5)
    return torch.cuda.max_memory_allocated() - len(ballast), seconds, sum(each.nbytes for each in model.parameters())


def joined(layers: int, steps: int, room: int | None) -> tuple[int, float, int]:
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "gradwire", "serve", "--bind", address, "--out", f"{folder}/run", "--device", "cpu"]
        with subprocess.Popen([sys.executable, *words, "--log", "quiet"]) as server:
            try:
                return train(layers, steps, address, room)
            finally:
                server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="of 50 M weights each")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    peak, seconds, copy = train(args.layers, args.steps, None)
    print("case | GPU, MB | copies beyond training alone | ms a step")
    print(f"alone | {peak / 1e6:.0f} | | {1000 * seconds:.0f}", flush=True)
    for name, room in (("joined", None), ("joined, on a full GPU", round(1.1 * peak))):
        own, seconds, _ = joined(args.layers, args.steps, room)
        print(f"{name} | {own / 1e6:.0f} | {(own - peak) / copy:.2f} | {1000 * seconds:.0f}", flush=True)


if __name__ == "__main__":
    main()
