"""Every setting, declared once. Flags, help, config keys and Python keywords all derive from here."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.settings import values
from gradwire.core.text import suggestion

SERVER = frozenset({"serve", "run"})
WORKER = frozenset({"work", "run"})
ALL = SERVER | WORKER
WORK = frozenset({"work"})
RUN = frozenset({"run"})

MAX_WORKERS = 1024

_few = values.number(1, MAX_WORKERS, whole=True)  # each is a process or a thread
_many = values.number(1, 1e18, whole=True)  # messages carry these as signed 64-bit numbers
_count = values.number(1, whole=True)
_count_or_zero = values.number(0, whole=True)
_epochs = values.number(1e-9)
_resources = values.number(0, 1024)


def _web_address(value: Any) -> str:
    return values.address(f"127.0.0.1:{value}" if str(value).strip().isdigit() else value)


@dataclass(frozen=True)
class Declaration:
    name: str
    default: Any
    read: values.Reader
    commands: frozenset[str]
    metavar: str
    help: str
    remembered: bool  # by --resume

    @property
    def flag(self) -> str:
        return "--arg" if self.name == "args" else "--" + self.name.replace("_", "-")

    def words(self, value: Any) -> list[str]:
        """This setting as it is typed on a command line."""
        if self.read is values.switch:
            return [self.flag] if value else []
        if self.read is values.pairs:
            items = [f"{key}={item}" for key, item in value.items()]
        else:
            items = [] if value is None else value if self.read is values.patterns else [str(value)]
        # On its own, a value that begins with a dash would be taken for a flag.
        return [word for item in items for word in ([f"{self.flag}={item}"] if item[:1] == "-" else [self.flag, item])]


def _setting(
    default: Any, read: values.Reader, commands: frozenset[str], metavar: str, help: str, *, remembered: bool = True
) -> Any:
    return field(default=default, metadata={"declared": (read, commands, metavar, help, remembered)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`None` leaves the choice to gradwire."""

    # fmt: off
    workers: int = _setting(2, _few, RUN, "N", "worker processes to start")
    bind: str = _setting("127.0.0.1:5555", values.address, SERVER, "HOST:PORT",
        "where the server listens; `run` takes a free loopback port unless this is given")
    server: str = _setting("127.0.0.1:5555", values.address_to_dial, WORK, "HOST:PORT", "the server to join")
    args: dict[str, str] | None = _setting(None, values.pairs, SERVER, "KEY=VALUE",
        "an argument for the job's function; repeat for more")

    mode: str = _setting("auto", values.word, SERVER, "MODE",
        "auto, sync, async or local")
    scaling: str | None = _setting(None, values.choice("auto", "none"), SERVER, "auto|none",
        "whether the optimizer is adapted to the number of workers (default: auto, but none in sync and async mode)")
    up: str | None = _setting(None, values.text, ALL, "CODEC",
        "codec for pushes, such as none, int8, topk:0.03 or lowrank:4; on `work`, for that worker alone")
    down: str | None = _setting(None, values.text, SERVER, "CODEC", "codec for updates")
    local_steps: int | None = _setting(None, _many, SERVER, "H", "steps between pushes, in local mode")
    outer_lr: float | None = _setting(None, values.number(0, 1000, inclusive=False), SERVER, "RATE",
        "the outer optimizer's rate, in local mode")
    outer_momentum: float | None = _setting(None, values.number(0, below=1), SERVER, "M",
        "the outer optimizer's momentum, in local mode")
    round_batches: int | None = _setting(None, _many, SERVER, "B",
        "batches in a round of sync mode (default: one per worker)")
    staleness: int | None = _setting(None, _count_or_zero, SERVER, "S", "how many rounds old a push may be")

    epochs: float | None = _setting(None, _epochs, SERVER, "E",
        "passes over the data, fractions too (default: 1, or no limit with --steps or --max-time)")
    steps: int | None = _setting(None, _many, SERVER, "N", "batches in all, over as many epochs as that takes")
    max_time: float | None = _setting(None, values.duration, SERVER, "TIME",
        "training time, such as 90s, 5m or 2h; the schedule anneals to it")
    deadline: str | None = _setting(None, values.moment, SERVER, "WHEN",
        "be stopped and saved by this time, such as 07:30", remembered=False)
    min_workers: int | None = _setting(None, _few, SERVER, "N",
        "workers to wait for before the start (default: 1, or all that `run` starts)", remembered=False)
    seed: int = _setting(0, values.number(0, 2**32 - 1, whole=True), SERVER, "N",
        "seeds the model, the order of the data and every batch")
    val_every: float | None = _setting(None, values.duration, SERVER, "TIME",
        "time between validations (default: as often as costs 2% of the time)")
    val_batches: int | None = _setting(None, _count, SERVER, "N", "validate on this many batches (default: all)")
    best: str | None = _setting(None, values.criterion, SERVER, "METRIC:max",
        "the validation figure that picks best.pt, such as f1:max (default: loss:min)")
    export_best: bool = _setting(False, values.switch, SERVER, "", "give the job's export the best model, not the last")
    loaders: int | None = _setting(None, _few, SERVER, "N",
        "batches to load at once (default: 1, or more if loading is slow)")

    out: str | None = _setting(None, values.path, SERVER, "DIR",
        "the run folder (default: the next of runs/JOB-1, runs/JOB-2, ...)", remembered=False)
    resume: bool = _setting(False, values.switch, SERVER, "",
        "go on with the run in --out, or with the job's latest", remembered=False)
    init_from: str | None = _setting(None, values.text, SERVER, "PATH",
        "start from these weights: a state dict, a checkpoint or a run folder")
    checkpoint_every: float = _setting(300.0, values.duration, SERVER, "TIME", "time between checkpoints")
    keep_checkpoints: int = _setting(3, values.number(2, whole=True), SERVER, "N", "checkpoints to keep")
    milestone_every: float | None = _setting(None, _epochs, SERVER, "EPOCHS",
        "also keep a checkpoint for good every so many epochs")
    max_disk: int | None = _setting(None, values.size, SERVER, "SIZE", "a cap on the run folder, such as 20GB")
    skip_batches: int = _setting(0, _count_or_zero, SERVER, "N",
        "batches that may fail on every worker and be skipped before the run fails")

    token: str | None = _setting(None, values.token, ALL, "TOKEN",
        "a token or the path of its file (also GRADWIRE_TOKEN)", remembered=False)
    insecure: bool = _setting(False, values.switch, SERVER, "",
        "let in anyone who can reach the port, with no token and no encryption")
    ship: list[str] | None = _setting(None, values.patterns, SERVER, "PATTERN",
        "send these files of the job's folder, besides its code, to workers that have no copy; repeat for more")
    no_ship: list[str] | None = _setting(None, values.patterns, SERVER, "PATTERN", "never send these files")
    data: list[str] | None = _setting(None, values.patterns, RUN, "PATH",
        "a file or folder that friends' machines fetch once, for the script to read; repeat for more")
    timeout: float = _setting(30.0, values.timeout, ALL, "TIME",
        "silence after which a peer counts as gone, and the least time a lease may take")
    restarts: int = _setting(0, _count_or_zero, ALL, "N",
        "times to restart a process that crashes; by default, `launch` restarts one that was killed", remembered=False)

    name: str | None = _setting(None, values.text, WORK, "NAME", "this worker's name (default: the host's)")
    device: str = _setting("auto", values.text, ALL, "DEVICE",
        "auto, cpu, cuda, cuda:1 or mps; on `serve`, where validation runs", remembered=False)
    threads: int | None = _setting(None, _few, ALL, "N", "CPU threads for torch", remembered=False)
    precision: str = _setting("fp32", values.choice("fp32", "bf16", "fp16"), WORKER, "TYPE",
        "fp32, or mixed precision with bf16 or fp16")
    micro_batch: int | None = _setting(None, _count, WORKER, "N",
        "samples computed at once; halved when memory runs out")
    cache: int = _setting(10**9, values.size, WORKER, "SIZE", "memory for the samples of a static job")
    local_data: bool = _setting(False, values.switch, WORKER, "",
        "read the worker's own copy of the data and receive only indices")
    ignore_job_hash: bool = _setting(False, values.switch, WORK, "",
        "join although the job file differs from the server's")
    trust_code: bool = _setting(False, values.switch, WORK, "",
        "with no job: run the code that the server sends, without asking")
    give_up_after: float | None = _setting(None, values.duration, WORK, "TIME",
        "fail after this long without a server (default: never)")
    stay: bool = _setting(False, values.switch, WORK | {"serve"}, "",
        "wait for the next run when one ends; on a server, for a script's next block", remembered=False)

    on: str = _setting("local", values.choice("local", "ray"), RUN, "WHERE",
        "where workers run: local or ray", remembered=False)
    address: str | None = _setting(None, values.text, RUN, "ADDRESS",
        "the Ray cluster to use (default: a running one, or a new one on this machine)", remembered=False)
    worker_cpus: float = _setting(1.0, _resources, RUN, "N", "CPUs that each worker asks Ray for")
    worker_gpus: float = _setting(0.0, _resources, RUN, "N", "GPUs that each worker asks Ray for")
    link: str | None = _setting(None, values.link, RUN, "LINK",
        "try a network on this machine: 20mbit, 50mbit/10mbit (down/up) or 20mbit,50ms (round trip)", remembered=False)

    early_stop: int | None = _setting(None, _count, SERVER, "N",
        "stop when N validations in a row do not beat the best; with no validation data, when the loss levels off")
    report_every: float = _setting(0.5, values.duration, SERVER, "TIME", "time between a worker's reports")
    window: int = _setting(50, _many, SERVER, "N", "batches that smoothed figures and rates cover")
    plain: bool = _setting(False, values.switch, SERVER, "", "print lines in place of the dashboard", remembered=False)
    web: str | None = _setting(None, _web_address, SERVER, "PORT",
        "serve the report, refreshing, on this loopback port, or on HOST:PORT", remembered=False)
    tensorboard: bool = _setting(False, values.switch, SERVER, "", "write TensorBoard files into the run folder")
    mlflow: str | None = _setting(None, values.text, SERVER, "FILE", "log to the MLflow store in this SQLite file")
    log: str = _setting("normal", values.choice("quiet", "normal", "verbose"), ALL, "LEVEL",
        "quiet, normal or verbose", remembered=False)
    # fmt: on


DECLARED = {
    declared.name: Declaration(declared.name, declared.default, *declared.metadata["declared"])
    for declared in fields(Settings)
}


def declared_for(command: str) -> list[Declaration]:
    return [declaration for declaration in DECLARED.values() if command in declaration.commands]


def read_settings(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert what the user gave. Settings they left out stay out, so that layers can be merged."""
    known = {declaration.name: declaration for declaration in declared_for(command)}
    checked = {}
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"`{command}` has no setting {name!r}{suggestion(name, known)}")
        if value is not None:
            try:
                checked[name] = known[name].read(value)
            except (TypeError, ValueError, UsageError) as error:
                shown = "" if name == "token" else f" {_shortened(value)}"
                raise UsageError(f"{known[name].flag}{shown}: {error}") from None
    return checked


def _shortened(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 120
    try:
        return brief.repr(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits
        return "..."


def as_flags(given: Mapping[str, Any]) -> list[str]:
    return [word for name, value in given.items() for word in DECLARED[name].words(value)]
