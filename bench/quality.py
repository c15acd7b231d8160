"""How much of dense training's gain gradwire keeps, at equal steps for each worker.

The gain is (one machine's loss - ours) / (one machine's - dense). Both baselines get their best rate; gradwire runs
at the job's own.
"""

import itertools
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure

from baselines import Baselines
from entrants import run_gradwire
from network import Host
from output import markdown, parser_for, save
from workloads import WORKLOADS, Workload

SPARSE = ("--local-steps", 2, "--up", "topk:0.01", "--down", "topk:0.02")
Row = dict[str, Any]


def sized(name: str, optimizer: str, batches: int) -> Workload:
    base = WORKLOADS[name]
    return Workload(base.job, base.judged_by, {**base.args, "optimizer": optimizer, "batches": str(batches)})


def ours(workload: Workload, workers: int, seed: int, setting: str) -> Row:
    flags = ("--seed", seed, *(SPARSE if setting == "sparse" else ()))
    proxy = None if setting in ("default", "sparse") else setting
    return run_gradwire(workload, [Host()] * (1 + workers), flags, proxy=proxy)


def gain(rows: list[Row]) -> float:
    alone, dense, reached = (mean(row[side]["loss"] for row in rows) for side in ("alone", "dense", "gradwire"))
    return (alone - reached) / (alone - dense)


def table(results: dict[str, list[Row]]) -> str:
    lines = [
        [
            name,
            *(f"{mean(row[side]['loss'] for row in rows):.3f}" for side in ("alone", "dense", "gradwire")),
            f"{gain(rows):.0%} ({', '.join(format(gain([row]), '.0%') for row in rows)})",
            f"{mean(row['gradwire']['ratio'] for row in rows):.0f}x",
        ]
        for name, rows in results.items()
    ]
    return markdown(["run", "one machine", "dense", "gradwire", "gain (by seed)", "fewer bytes than fp32"], lines)


def plot(results: dict[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, rows in results.items():
        axes.scatter([100 * gain([row]) for row in rows], [name] * len(rows))
    axes.axvline(100, color="grey")
    axes.set_xlabel("share of dense training's gain over one machine, %; a dot for each seed")
    return figure


def main() -> None:
    parser = parser_for("quality", __doc__)
    parser.add_argument("--workload", choices=("recall", "gpt"), default="recall", help="gpt needs a GPU")
    parser.add_argument("--optimizers", nargs="+", choices=("adamw", "sgd"), default=["adamw", "sgd"])
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["default", "sparse"],
        help=f"default; sparse, which is {' '.join(map(str, SPARSE))}; or a link that all share, such as 3mbit",
    )
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    baselines, results = Baselines(options.out), dict[str, list[Row]]()
    for setting, optimizer, workers in itertools.product(options.settings, options.optimizers, options.workers):
        alone, whole = (sized(options.workload, optimizer, count * options.steps) for count in (1, workers))
        results[f"{optimizer}, {workers} workers, {setting}"] = [
            {
                "alone": baselines.train(alone, 1, seed),
                "dense": baselines.train(whole, workers, seed),
                "gradwire": ours(whole, workers, seed, setting),
            }
            for seed in range(options.seeds)
        ]
        save(options.out, "quality", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
