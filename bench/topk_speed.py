"""The whole `topk` codec against `torch.topk` alone: the top 1/32 of 25 M floats, on one core."""

import timeit

import torch
from matplotlib.figure import Figure

from gradwire.compression.registry import decode, parse_codec
from output import markdown, parser_for, save

SIZE, DENSITY = 25_000_000, 1 / 32


def main() -> None:
    options = parser_for("topk", __doc__).parse_args()
    torch.set_num_threads(1)
    vector, shapes = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)), ((SIZE,),)
    codec, target, magnitudes = parse_codec(f"topk:{DENSITY}"), torch.zeros(SIZE), vector.abs()
    payload = codec.encode(vector, shapes)
    tasks = {
        "torch.topk, unsorted": lambda: torch.topk(magnitudes, int(SIZE * DENSITY), sorted=False),
        "encode": lambda: codec.encode(vector, shapes),
        "decode and add": lambda: decode(payload, shapes).add_to(target),
    }
    seconds = {name: min(timeit.repeat(task, number=1, repeat=5)) for name, task in tasks.items()}
    baseline = seconds["torch.topk, unsorted"]
    rows = [[name, f"{1000 * time:.0f}", f"{baseline / time:.1f}x"] for name, time in seconds.items()]
    table = markdown(["best of 5", "ms", "faster than torch.topk"], rows)
    figure = Figure(figsize=(6, 2), layout="constrained")
    figure.subplots().barh(list(seconds), list(seconds.values()))
    figure.supxlabel("seconds")
    save(options.out, "topk", seconds, table, figure)
    print(table)


if __name__ == "__main__":
    main()
