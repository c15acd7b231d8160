"""Time to quality: how many times sooner several workers reach a held-out loss than one machine does.

Every entrant trains on the same samples with the job's own settings. One machine also trains on shares of them, each
with a whole schedule, and its time to any loss is read from that curve.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import math
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import loky
import msgspec

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.source import open_job
from gradwire.core.processes import NO_RESTARTS
from gradwire.core.settings.declared import read_settings
from gradwire.core.tensors.devices import pick_device, usable_cores
from gradwire.launch.bench import baselines, loops
from gradwire.launch.bench.workloads import Workload
from gradwire.launch.processes.threads import cpu_threads
from gradwire.launch.serving import serve
from gradwire.simulation.run import FAST_LINK, simulate

Entrant = Literal["one machine", "gradwire", "gradwire, real", "DDP", "PowerSGD", "one machine, real"]

FAST = "fast"
_SHARES = (8, 4, 2, 1)  # one machine trains on 1 / each of the samples
_TIMED_STEPS = 60
_FURTHEST = 2.0  # times the steps at an end of the curve, beyond which it is not trusted
_NEVER_SECONDS = 1e9


class Trial(msgspec.Struct, frozen=True):
    workload: str
    entrant: Entrant
    seed: int
    steps: int
    workers: int = 1
    link: str = ""  # none, where it does not change the loss
    step_seconds: float = 0.0


class Outcome(msgspec.Struct, frozen=True):
    trial: Trial
    loss: float | None  # None if it diverged
    seconds: float = 0.0
    bytes_a_step: int = 0
    plan: str = ""


@dataclass(frozen=True, kw_only=True)
class Grid:
    workloads: Sequence[Workload]
    workers: Sequence[int]
    links: Sequence[str]
    seeds: int
    step_seconds: float
    entrants: Sequence[Entrant]
    device: str

    def trials(self) -> Iterator[Trial]:
        for seed, workload in itertools.product(range(self.seeds), self.workloads):
            name, steps = workload.name, workload.steps
            yield from (Trial(name, "one machine", seed, max(1, steps // share)) for share in _SHARES)
            entrants = [each for each in self.entrants if each == "gradwire" or not workload.loop]
            for entrant, workers in itertools.product(entrants, self.workers):
                if entrant in ("DDP", "PowerSGD"):
                    yield Trial(name, entrant, seed, steps, workers)
                else:
                    yield from (
                        Trial(name, entrant, seed, steps, workers, link, self.step_seconds) for link in self.links
                    )
            if "gradwire, real" in entrants:
                yield Trial(name, "one machine, real", seed, _TIMED_STEPS, step_seconds=self.step_seconds)


def run_trials(grid: Grid, trials: Iterable[Trial]) -> Iterator[Outcome]:
    """Those in virtual time share the cores. Then the real ones have the machine, one at a time."""
    workloads, trials = {each.name: each for each in grid.workloads}, list(trials)
    simulated = [trial for trial in trials if not trial.entrant.endswith("real")]
    processes = min(len(simulated), usable_cores()) if pick_device(grid.device).type == "cpu" else 1
    if processes > 1:
        with loky.ProcessPoolExecutor(processes, env=NO_RESTARTS) as pool:
            started = [pool.submit(_run, workloads[trial.workload], trial, grid.device) for trial in simulated]
            try:
                yield from (each.result() for each in loky.as_completed(started))
            finally:
                pool.shutdown(kill_workers=True)
    for trial in trials:
        if processes <= 1 or trial not in simulated:
            yield _run(workloads[trial.workload], trial, grid.device)


def _run(workload: Workload, trial: Trial, device: str) -> Outcome:
    workload = workload.sleeping(trial.step_seconds) if trial.entrant.endswith("real") else workload
    source = open_job(workload.path)
    given: dict[str, Any] = {"args": workload.args, "steps": trial.steps, "seed": trial.seed, "device": device}
    given |= {"val_every": _NEVER_SECONDS, "local_data": True}  # DDP's ranks read their own data too
    try:
        with cpu_threads(1):
            if workload.loop:
                return _run_script(workload, trial, device)
            if trial.entrant == "gradwire":
                link = FAST_LINK if trial.link == FAST else trial.link
                return _outcome(trial, simulate(source, [trial.step_seconds] * trial.workers, link, **given))
            if trial.entrant == "gradwire, real":
                given |= {"workers": trial.workers, "link": None if trial.link == FAST else trial.link, "log": "quiet"}
                with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                    return _outcome(
                        trial, serve("run", source, read_settings("run", given | {"out": Path(folder, "run")}))
                    )
            job, is_low_rank = source.build(workload.args), trial.entrant == "PowerSGD"
            trained = baselines.train_plainly(
                job, trial.steps, trial.workers, is_low_rank, trial.seed, pick_device(device)
            )
    except UsageError:
        raise
    except (GradwireError, FloatingPointError) as error:
        return Outcome(trial, None, plan=str(error).splitlines()[0])
    return Outcome(trial, *dataclasses.astuple(trained))


def _run_script(workload: Workload, trial: Trial, device: str) -> Outcome:
    given = (workload.loop, open_job(workload.path).build(workload.args), trial.steps, trial.seed, pick_device(device))
    if trial.entrant == "one machine":
        return Outcome(trial, loops.train_alone(*given))
    link = FAST_LINK if trial.link == FAST else trial.link
    loss, summary = loops.train_copies(*given, [trial.step_seconds] * trial.workers, link)
    return _outcome(trial, summary | {"validation": {"loss": loss}})


def _outcome(trial: Trial, summary: dict[str, Any]) -> Outcome:
    sent = (summary["model_bytes_up"] + summary["model_bytes_down"]) // max(1, summary["batches"])
    return Outcome(trial, summary["validation"]["loss"], summary["train_seconds"], sent, summary["plan"])


def steps_to(loss: float, curve: Sequence[tuple[int, float]]) -> float:
    """That one machine needs. Between the steps and losses of its `curve`, the loss falls with the log of the steps."""
    points: list[tuple[int, float]] = []
    for steps, reached in sorted(curve):
        points += [(steps, reached)] if not points or reached < points[-1][1] else []
    if len(points) == 1:
        return points[0][0] if loss <= points[0][1] else points[0][0] / _FURTHEST
    pairs = list(itertools.pairwise(points))
    (fewer, higher), (more, lower) = next((pair for pair in pairs if loss >= pair[1][1]), pairs[-1])
    log_steps = math.log(fewer) + math.log(more / fewer) * (higher - loss) / (higher - lower)
    return math.exp(min(math.log(points[-1][0] * _FURTHEST), max(math.log(points[0][0] / _FURTHEST), log_steps)))


def table_rows(grid: Grid, outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    """One for each workload, link, number of workers and entrant, over the seeds that are there."""
    for workload, link, workers, entrant in itertools.product(grid.workloads, grid.links, grid.workers, grid.entrants):
        own = [each for each in outcomes if each.trial.workload == workload.name]
        wanted = [(entrant, workers, workload.steps, *end) for end in (("", 0.0), (link, grid.step_seconds))]
        trials = ((each, each.trial) for each in own if each.trial.seed < grid.seeds)
        runs = [each for each, t in trials if (t.entrant, t.workers, t.steps, t.link, t.step_seconds) in wanted]
        if runs:
            speed_ups, alone = zip(*(_speed_up(grid, link, run, own) for run in runs), strict=True)
            yield {
                **{"workload": workload.name, "link": link, "workers": workers, "entrant": entrant},
                "speed_up": statistics.fmean(speed_ups),
                "speed_ups": list(speed_ups),
                "loss": statistics.fmean(math.inf if run.loss is None else run.loss for run in runs),
                "one_machine_loss": statistics.fmean(alone),
                "plans": sorted({run.plan for run in runs if run.plan}),
            }


def _speed_up(grid: Grid, link: str, run: Outcome, outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """And one machine's loss on all the samples."""
    trial, step, seconds = run.trial, grid.step_seconds, run.seconds
    same_seed = [each for each in outcomes if each.trial.seed == trial.seed]
    alone = (each for each in same_seed if each.trial.entrant == "one machine")
    curve = {each.trial.steps: math.inf if each.loss is None else each.loss for each in alone}
    if trial.entrant == "gradwire, real":
        timed = Trial(trial.workload, "one machine, real", trial.seed, _TIMED_STEPS, step_seconds=step)
        step = next(each.seconds for each in same_seed if each.trial == timed) / _TIMED_STEPS
    elif trial.entrant != "gradwire":
        exchange = (run.bytes_a_step, trial.workers, FAST_LINK if link == FAST else link, trial.entrant == "PowerSGD")
        seconds = trial.steps // trial.workers * baselines.all_reduce_step_seconds(step, *exchange)
    if run.loss is None:
        return 0.0, curve[trial.steps]
    return steps_to(run.loss, list(curve.items())) * step / seconds, curve[trial.steps]
