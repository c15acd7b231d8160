"""The command `bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gradwire.cli.flags import given_settings, read_flag, settings, worker_counts
from gradwire.core.errors import UsageError

_RESULTS_FORMAT = 1
_WORKLOADS = ("gpt", "convnet", "recall", "lora")
_LINKS = ("fast", "6mbit", "1mbit")
_LINK_HELP = f"a link that the workers share, or `fast`; repeat for more (default: {', '.join(_LINKS)})"
_OUT_HELP = "where the results go; the runs that it has are kept (default: the next runs/bench-speedup-N)"


@click.group()
def bench() -> None:
    """Measure the time to quality, or the codecs."""


@bench.command()
@click.argument("workloads", metavar="[JOB]...", nargs=-1)
@worker_counts("2,4,8,16")
@click.option("--link", "links", metavar="LINK", multiple=True, help=_LINK_HELP)
@click.option("--seeds", metavar="N", default="3", help="runs of each cell (default: 3)")
@click.option("--step", metavar="TIME", default="0.08s", help="that a step takes (default: 0.08s)")
@click.option("--real", is_flag=True, help="also run real processes, whose step sleeps that long")
@click.option("--no-baselines", is_flag=True, help="leave out DDP and PowerSGD")
@settings("run", only=("args", "steps", "device"))
@click.option("--out", metavar="DIR", help=_OUT_HELP)
def speedup(
    workloads: tuple[str, ...],
    counts: list[int],
    links: tuple[str, ...],
    seeds: str,
    step: str,
    real: bool,
    no_baselines: bool,
    **flags: Any,
) -> None:
    """How many times sooner several workers reach one machine's held-out loss, beside DDP and PowerSGD.

    Each JOB is a job file, one of gpt, convnet, recall, lora and gpt-14m, or one of the scripts gpt-loop, convnet-loop
    and lora-trainer. The default is the first four.
    """
    from rich.console import Console

    from gradwire.core.files import write_json
    from gradwire.core.settings import values
    from gradwire.core.settings.declared import read_settings
    from gradwire.launch.bench.results import Results
    from gradwire.launch.bench.speedup import FAST, Entrant, Grid, run_trials, table_rows
    from gradwire.launch.bench.workloads import workload_named
    from gradwire.monitor.speedup_report import speedup_tables

    chosen = read_settings("run", given_settings(flags))
    processes: list[Entrant] = ["gradwire, real"] if real else []
    others: list[Entrant] = [] if no_baselines else ["DDP", "PowerSGD"]
    grid = Grid(
        workloads=[workload_named(name, chosen) for name in dict.fromkeys(workloads or _WORKLOADS)],
        workers=counts,
        links=[
            link if link == FAST else read_flag("--link", link, values.link) for link in dict.fromkeys(links or _LINKS)
        ],
        seeds=read_flag("--seeds", seeds, values.number(1, 1000, whole=True)),
        step_seconds=read_flag("--step", step, values.duration),
        entrants=["gradwire", *processes, *others],
        device=chosen.get("device", "auto"),
    )
    folder = _folder(chosen.get("out"), "bench-speedup")
    results = Results(folder / "speedup-runs.json", grid.workloads)
    missing = [trial for trial in dict.fromkeys(grid.trials()) if not results.has(trial)]
    for number, outcome in enumerate(run_trials(grid, missing), 1):
        results.add(outcome)
        trial, loss = outcome.trial, "diverged" if outcome.loss is None else f"loss {outcome.loss:.4f}"
        place = f"{trial.workers} workers {trial.link}" if trial.workers > 1 else f"{trial.steps} steps"
        print(f"{number}/{len(missing)} {trial.workload}, {trial.entrant}, {place.strip()}: {loss}", flush=True)
    rows, console = list(table_rows(grid, results.outcomes)), Console(markup=False, highlight=False, record=True)
    console.print(*speedup_tables(rows))
    write_json(folder / "speedup.json", {"format": _RESULTS_FORMAT, "step_seconds": grid.step_seconds, "rows": rows})
    (folder / "speedup.txt").write_text(console.export_text(), encoding="utf-8")
    print(f"Saved in {folder}")


def _folder(out: str | None, name: str) -> Path:
    from gradwire.server.storage.run_folder import choose_folder

    folder = choose_folder(out, name, resume=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use the folder {folder}: {error}") from None
    return folder


@bench.command()
@click.argument("job", default="text")
@click.option("--train", is_flag=True, help="also train with each codec, and score on held-out data")
@settings("run", only=("args", "workers", "epochs", "val_batches", "seed", "device", "threads"))
@click.option("--out", metavar="DIR", help="where the results go (default: the next runs/bench-JOB-N)")
def compression(job: str, train: bool, **flags: Any) -> None:
    """Ratio, error and speed of every codec, on a job's real gradients and weight changes.

    JOB is a job file, text (the default) or fashion.
    """
    from rich.console import Console

    from gradwire.core.files import write_json
    from gradwire.core.job.source import open_job
    from gradwire.core.settings.declared import Settings, read_settings
    from gradwire.launch.tools.codec_trials import measure_codecs, train_with_codecs
    from gradwire.monitor.codec_report import codec_tables, plot_codecs

    chosen, source = read_settings("run", given_settings(flags)), open_job(job)
    codecs, trained = measure_codecs(source, Settings(**chosen)), []
    folder = _folder(chosen.get("out"), f"bench-{source.name}")
    console = Console(markup=False, highlight=False, record=True)
    for row in train_with_codecs(source, chosen) if train else ():
        print(f"trained with {row['codec']}", flush=True)
        trained.append(row)
    console.print(*codec_tables(codecs, trained))
    results = {"format": _RESULTS_FORMAT, "job": source.name, "codecs": codecs, "training": trained}
    write_json(folder / "compression.json", results)
    (folder / "compression.txt").write_text(console.export_text(), encoding="utf-8")
    plot_codecs(codecs, trained, folder / "compression.png")
    print(f"Saved in {folder}")
