"""One worker's pace against a plain loop with the same optimizer kernels, from the first fifth of a run to its end."""

import time
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure

from entrants import run_gradwire
from network import Host
from output import markdown, parser_for, save
from workloads import WORKLOADS, Recipe, Workload

CASES = {
    "sleep-25m": ("--local-steps", 2, "--up", "topk:0.05", "--down", "topk:0.1"),
    "sleep-25m, default": (),
    "gpt-124m": (),  # needs a GPU
}
Row = dict[str, Any]


def plain_loop(workload: Workload) -> Row:
    recipe = Recipe(workload, seed=0, ranks=1, device="auto")
    first, began = recipe.steps // 5, 0.0
    for step in range(recipe.steps):
        if step == first:
            recipe.wait_for_device()
            began = time.perf_counter()
        next(recipe.losses(recipe.model, step, [0])).backward()
        recipe.step()
    recipe.wait_for_device()
    peak = torch.cuda.max_memory_reserved() if recipe.device.type == "cuda" else None
    return {"step_seconds": (time.perf_counter() - began) / (recipe.steps - first), "gpu_bytes": peak}


def table(results: dict[str, list[Row]]) -> str:
    lines = []
    for name, rows in results.items():
        plain, ours = (mean(row[side]["step_seconds"] for row in rows) for side in ("plain", "gradwire"))
        ours_bytes, plain_bytes = (rows[0][side]["gpu_bytes"] for side in ("gradwire", "plain"))
        memory = plain_bytes and f"{ours_bytes / plain_bytes:.2f}x"
        lines.append([name, f"{1000 * plain:.1f}", f"{1000 * ours:.1f}", f"{plain / ours:.0%}", memory or ""])
    return markdown(["case", "plain loop, ms a step", "gradwire", "share of the pace", "GPU memory"], lines)


def plot(results: dict[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(7, 2.5), layout="constrained")
    axes = figure.subplots()
    for name, rows in results.items():
        shares = [100 * row["plain"]["step_seconds"] / row["gradwire"]["step_seconds"] for row in rows]
        axes.scatter(shares, [name] * len(rows))
    axes.set_xlabel("share of a plain loop's pace, %; a dot for each turn")
    return figure


def main() -> None:
    parser = parser_for("pace", __doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if "sleep" in name])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, list[Row]] = {}
    for name in options.cases:
        workload = WORKLOADS[name.partition(",")[0]]
        for _ in range(options.turns):
            plain = plain_loop(workload)
            torch.cuda.empty_cache()
            row = {"plain": plain, "gradwire": run_gradwire(workload, [Host()] * 2, CASES[name])}
            results.setdefault(name, []).append(row)
        save(options.out, "pace", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
