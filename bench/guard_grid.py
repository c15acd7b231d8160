"""The guard on a grid of simulated runs: which faulty workers are named, and whether an honest one ever is.

Three workers train a small classifier. The third has the fault, or else data or a pace unlike the others'.
"""

from __future__ import annotations

import collections
import itertools
import logging
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import gradwire
from faulty_job import FAULTS, HOOKS, LOSSES, with_fault
from gradwire.core.job.source import open_job
from gradwire.simulation.run import ADDRESS, Simulation
from gradwire.simulation.scheduler import sleep
from output import markdown, parser_for, save

STEPS, BATCH = 200, 20  # of each worker
PLANS: dict[str, tuple[float, dict[str, Any]]] = {  # the seconds of a step, and the server's settings
    "default": (0.08, {}),
    "default, 1 ms steps": (0.001, {}),
    "sparse": (0.01, {"local_steps": 2, "up": "topk:0.1"}),
    "dense": (0.01, {"local_steps": 2, "up": "int8"}),
    "rare": (0.01, {"local_steps": 12, "up": "int8"}),
}
# Which labels each of three sites holds. Those below 1 are the share that it has of the other labels.
HOLDINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "skewed": lambda labels, site: torch.where(labels % 3 == site, 1.0, 0.1),
    "minority": lambda labels, site: ((labels >= 2) == (site == 2)).float(),
    "disjoint": lambda labels, site: (labels % 3 == site).float(),
}
ODD_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {  # of the third, and honest
    "other scale": lambda loss: 1000 * loss,
    "turns negative": lambda loss: 4 * loss - 4.5,
    "accumulates": lambda loss: loss / 8,
}
KINDS = ("set_aside", "stuck", "suspect")
HONEST_DATA = ("job", "shared", "private", *HOLDINGS, *ODD_LOSSES, "harder")


class Case(NamedTuple):
    data: str
    fault: str
    plan: str
    pace: str = "equal"
    seed: int = 0


def cases(seeds: int) -> Iterable[Case]:
    for plan, seed in itertools.product(PLANS, range(seeds)):
        for data, fault in itertools.product(("job", "shared", "private", "skewed"), FAULTS):
            if (data, fault) != ("shared", "weight"):  # the server counts shared samples itself
                yield Case(data, fault, plan, seed=seed)
        for data, pace in itertools.product(HONEST_DATA, ("equal", "slow", "late")):
            yield Case(data, "none", plan, pace, seed)


def points(seed: int) -> TensorDataset:
    lots = torch.Generator().manual_seed(seed)
    directions, inputs = torch.randn(16, 4, generator=lots), torch.randn(3 * STEPS * BATCH, 16, generator=lots)
    return TensorDataset(inputs, (inputs @ directions).argmax(1))


def make_job(seed: int) -> gradwire.Job:
    return gradwire.Job(
        model=lambda: nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)),
        train=lambda: points(seed),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=(1e-2, 3e-3)[seed % 2]),
        batch_size=BATCH,
    )


def script(case: Case, site: int, seconds: float) -> None:
    job, lots = make_job(case.seed), torch.Generator().manual_seed(3 * case.seed + site)
    fault, data = (case.fault, case.data) if site == 2 else ("none", "")
    model, (inputs, labels) = job.model(), job.train().tensors
    for parameter in model.parameters() if fault in HOOKS else ():
        parameter.register_hook(HOOKS[fault])
    odds = HOLDINGS[case.data](labels, site) if case.data in HOLDINGS else torch.ones(len(labels))
    is_wrong = torch.rand(len(labels), generator=lots) < (1 if fault == "labels" else 0.6 * (data == "harder"))
    labels = labels.where(~is_wrong, torch.randint(4, labels.shape, generator=lots))
    spoil = ODD_LOSSES.get(data) or (fault != "weight" and LOSSES.get(fault)) or (lambda loss: loss)
    optimizer, own = job.optimizer(model), {"batch_size": 10**9 if fault == "weight" else BATCH, "name": f"w{site}"}
    with gradwire.join(model, optimizer, server=ADDRESS, log="quiet", **own) as run:
        private = odds.multinomial(STEPS * BATCH, replacement=True, generator=lots).split(BATCH)
        for rows in run.batches(range(len(labels)), BATCH) if case.data == "shared" else private:
            optimizer.zero_grad()
            spoil(nn.functional.cross_entropy(model(inputs[rows]), labels[rows])).backward()
            sleep(seconds)
            optimizer.step()


def run_case(case: Case) -> dict[str, str]:
    """The kind of each named worker's finding."""
    torch.set_num_threads(1)
    torch.manual_seed(case.seed)
    logging.disable(logging.WARNING)
    (step, settings), job = PLANS[case.plan], make_job(case.seed)
    source = open_job(job if case.data == "job" else None)
    with Simulation(source, min_workers=3 - (case.pace == "late"), seed=case.seed, **settings) as run:
        for site in range(3):
            seconds = step * (4 if (site, case.pace) == (2, "slow") else 1)
            if (site, case.pace) == (2, "late"):
                run.run_until(seconds=0.2 + STEPS * step / 3)
            if case.data == "job":
                own = with_fault(job, case.fault) if site == 2 and case.fault in FAULTS else job
                third = run.add_worker(seconds, source=open_job(own), name=f"w{site}")
            else:
                third = run.spawn(f"w{site}", lambda site=site, seconds=seconds: script(case, site, seconds))
        run.run_until(third.outcome.done)
        if case.fault != "none":
            run.server.stop()
        findings = run.finish()["findings"]
    named = sorted((each["kind"] == "set_aside", each["worker"]) for each in findings if each["kind"] in KINDS)
    return {worker: "set aside" if is_set_aside else "named" for is_set_aside, worker in named}


def table(results: dict[Case, dict[str, str]]) -> str:
    counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case, named in results.items():
        is_faulty = case.fault != "none"
        outcomes = [how if is_faulty and who == "w2" else f"honest, {how}" for who, how in named.items()]
        counts[case.fault, case.data].update(["runs", *outcomes])
    columns = ["runs", "set aside", "named", "honest, set aside", "honest, named"]
    return markdown(["fault", "data", *columns], [[*row, *map(counts[row].__getitem__, columns)] for row in counts])


def plot(results: dict[Case, dict[str, str]]) -> Figure:
    found = collections.defaultdict(list)
    for case, named in results.items():
        found[f"{case.fault}, {case.data}"].append("w2" in named)
    figure = Figure(figsize=(8, 1.5 + 0.25 * len(found)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "runs in which the third worker is named, %"})
    axes.barh(list(found), [100 * sum(each) / len(each) for each in found.values()])
    return figure


def main() -> None:
    parser = parser_for("guard_grid", __doc__)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    grid = list(cases(options.seeds))
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = dict(zip(grid, pool.map(run_case, grid, chunksize=4), strict=True))
    rows = {", ".join(map(str, case)): named for case, named in results.items()}
    save(options.out, "guard_grid", rows, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
