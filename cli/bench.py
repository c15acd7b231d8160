"""The command `bench`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from gradwire.cli.flags import add_command, add_counts, add_settings, given_counts, given_settings, read_flag
from gradwire.core.errors import UsageError

_RESULTS_FORMAT = 1
_WORKLOADS = ("gpt", "convnet", "recall", "lora")
_LINKS = ("fast", "6mbit", "1mbit")


def register(commands: Any) -> None:
    kinds = commands.add_parser("bench", help="measure the time to quality, or the codecs").add_subparsers(
        dest="kind", required=True
    )
    _register_speedup(kinds)
    purpose = "ratio, error and speed of every codec, on a job's real gradients and weight changes"
    parser = add_command(kinds, "compression", purpose, _compression)
    parser.add_argument("job", metavar="JOB", nargs="?", default="text", help="a job file, text (default) or fashion")
    parser.add_argument("--train", action="store_true", help="also train with each codec, and score on held-out data")
    add_settings(parser, "run", only=("args", "workers", "epochs", "val_batches", "seed", "device", "threads"))
    parser.add_argument("--out", metavar="DIR", help="where the results go (default: the next runs/bench-JOB-N)")


def _register_speedup(kinds: Any) -> None:
    purpose = "how many times sooner several workers reach one machine's held-out loss, beside DDP and PowerSGD"
    parser = add_command(kinds, "speedup", purpose, _speedup)
    told = f"job files, or of {', '.join(_WORKLOADS)} and gpt-14m (default: the first four)"
    parser.add_argument("workloads", metavar="JOB", nargs="*", help=told)
    add_counts(parser, "2,4,8,16")
    told = f"a link that the workers share, or `fast`; repeat for more (default: {', '.join(_LINKS)})"
    parser.add_argument("--link", dest="links", metavar="LINK", action="append", help=told)
    parser.add_argument("--seeds", metavar="N", default="3", help="runs of each cell (default: 3)")
    parser.add_argument("--step", metavar="TIME", default="0.08s", help="that a step takes (default: 0.08s)")
    parser.add_argument("--real", action="store_true", help="also run real processes, whose step sleeps that long")
    parser.add_argument("--no-baselines", action="store_true", help="leave out DDP and PowerSGD")
    add_settings(parser, "run", only=("args", "steps", "device"))
    told = "where the results go; the runs that it has are kept (default: the next runs/bench-speedup-N)"
    parser.add_argument("--out", metavar="DIR", help=told)


def _speedup(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from gradwire.core.files import write_json
    from gradwire.core.settings import values
    from gradwire.core.settings.declared import read_settings
    from gradwire.launch.bench.results import Results
    from gradwire.launch.bench.speedup import FAST, Entrant, Grid, run_trials, table_rows
    from gradwire.launch.bench.workloads import workload_named
    from gradwire.monitor.speedup_report import speedup_tables

    chosen = read_settings("run", given_settings(arguments))
    real: list[Entrant] = ["gradwire, real"] if arguments.real else []
    others: list[Entrant] = [] if arguments.no_baselines else ["DDP", "PowerSGD"]
    links = arguments.links or _LINKS
    grid = Grid(
        workloads=[workload_named(name, chosen) for name in dict.fromkeys(arguments.workloads or _WORKLOADS)],
        workers=given_counts(arguments),
        links=[link if link == FAST else read_flag("--link", link, values.link) for link in dict.fromkeys(links)],
        seeds=read_flag("--seeds", arguments.seeds, values.number(1, 1000, whole=True)),
        step_seconds=read_flag("--step", arguments.step, values.duration),
        entrants=["gradwire", *real, *others],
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


def _compression(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from gradwire.core.files import write_json
    from gradwire.core.job.source import open_job
    from gradwire.core.settings.declared import Settings, read_settings
    from gradwire.launch.tools.codec_trials import measure_codecs, train_with_codecs
    from gradwire.monitor.codec_report import codec_tables, plot_codecs

    chosen, source = read_settings("run", given_settings(arguments)), open_job(arguments.job)
    codecs, trained = measure_codecs(source, Settings(**chosen)), []
    folder = _folder(chosen.get("out"), f"bench-{source.name}")
    console = Console(markup=False, highlight=False, record=True)
    for row in train_with_codecs(source, chosen) if arguments.train else ():
        print(f"trained with {row['codec']}", flush=True)
        trained.append(row)
    console.print(*codec_tables(codecs, trained))
    results = {"format": _RESULTS_FORMAT, "job": source.name, "codecs": codecs, "training": trained}
    write_json(folder / "compression.json", results)
    (folder / "compression.txt").write_text(console.export_text(), encoding="utf-8")
    plot_codecs(codecs, trained, folder / "compression.png")
    print(f"Saved in {folder}")
