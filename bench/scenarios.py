"""gradwire's quality and throughput away from two equal workers, each against a baseline on the same samples."""

import functools
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure

from baselines import Baselines
from entrants import run_gradwire
from network import Host
from output import markdown, parser_for, save
from workloads import WORKLOADS, Workload

THINNEST = ("--local-steps", 16, "--up", "topk:0.02", "--down", "topk:0.04")
Row = dict[str, Any]


def dense(baselines: Baselines, workload: str, ranks: int, epochs: int, seed: int) -> Row:
    alone = baselines.train(WORKLOADS[workload], 1, seed, epochs / ranks)  # as many steps as each worker takes
    scores = baselines.train(WORKLOADS[workload], ranks, seed, epochs)
    return {"accuracy": scores["accuracy"], "loss": scores["loss"], "alone": alone["accuracy"]}


def ours(workload: str, slowdowns: tuple[float, ...], seed: int, *flags: object) -> Row:
    base = WORKLOADS[workload]
    slowed = Workload(str(Path(__file__).with_name("slowed_job.py")), base.judged_by, {"base": base.job, **base.args})
    hosts = [Host()] * (1 + len(slowdowns))
    return run_gradwire(slowed if max(slowdowns) > 1 else base, hosts, ("--seed", seed, *flags), slowdowns=slowdowns)


def straggler(workload: str, _: Baselines, seed: int) -> tuple[Row, Row]:
    """All three run at half speed or less, so that they do not compete for the two cores."""
    return ours(workload, (2, 2, 20), seed), ours(workload, (2, 2), seed)


# name -> (baselines, seed) -> (gradwire, its baseline)
SCENARIOS: dict[str, Callable[[Baselines, int], tuple[Row, Row]]] = {
    "thinnest": lambda b, seed: (ours("fashion", (1, 1), seed, *THINNEST), dense(b, "fashion", 2, 1, seed)),
    "eight-workers": lambda b, seed: (ours("fashion", (1,) * 8, seed, "--epochs", 3), dense(b, "fashion", 8, 3, seed)),
    "resnet": lambda b, seed: (ours("resnet", (1, 1), seed), dense(b, "resnet", 2, 1, seed)),
    "resnet-1:3:10": lambda b, seed: (ours("resnet", (10, 10 / 3, 1), seed), dense(b, "resnet", 3, 1, seed)),
    "straggler-fashion": functools.partial(straggler, "fashion"),
    "straggler-text": functools.partial(straggler, "text"),
}


def table(results: dict[str, list[tuple[Row, Row]]]) -> str:
    def both(pairs: list[tuple[Row, Row]], name: str, form: str) -> str:
        return " / ".join(
            form.format(mean(r[name] for r in side)) for side in zip(*pairs, strict=True) if name in side[0]
        )

    forms = {"accuracy": "{:.2%}", "alone": "{:.2%}", "loss": "{:.4f}", "seconds": "{:.1f}", "ratio": "{:.0f}x"}
    rows = [[name, len(pairs), *(both(pairs, *form) for form in forms.items())] for name, pairs in results.items()]
    return markdown(
        ["scenario", "seeds", "accuracy / baseline", "one machine", "loss", "seconds", "fewer bytes than fp32"], rows
    )


def plot(results: dict[str, list[tuple[Row, Row]]]) -> Figure:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, pairs in results.items():
        axes.scatter([100 * (run["accuracy"] - base["accuracy"]) for run, base in pairs], [name] * len(pairs))
    axes.axvline(0, color="grey")
    axes.set_xlabel("accuracy against the baseline, in points; a dot for each seed")
    return figure


def main() -> None:
    parser = parser_for("scenarios", __doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    for name in options.only:
        results[name] = [SCENARIOS[name](Baselines(options.out), seed) for seed in range(options.seeds)]
        save(options.out, "scenarios", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
