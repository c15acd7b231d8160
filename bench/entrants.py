"""Starting each entrant's real processes on the given hosts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gradwire.core.settings.address import Address
from gradwire.core.settings.values import link_figures
from gradwire.launch.shaper import Shaper
from network import INTERFACE, Host, free_port
from workloads import Workload

DDP_VARIANTS = ("plain", "fp16", "powersgd1", "powersgd4", "periodic")
_PATIENCE_SECONDS = 1800


@contextlib.contextmanager
def started(commands: Sequence[list[str]], **options: Any) -> Iterator[list[subprocess.Popen[str]]]:
    """Each gets a process group of its own, so that whatever it starts ends with it."""
    processes = [subprocess.Popen(command, text=True, start_new_session=True, **options) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_pair(script: str, hosts: Sequence[Host], arguments: Any) -> Iterator[dict[str, Any]]:
    """Two ranks of a script in this folder. Yields what rank 0 prints."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE if hosts[0].namespace else "lo"}
    with tempfile.TemporaryDirectory() as folder:
        path, shared = Path(__file__).with_name(script), (Path(folder, "store"), json.dumps(arguments))
        commands = [host.command(sys.executable, path, rank, host.address, *shared) for rank, host in enumerate(hosts)]
        with started(commands, stdout=subprocess.PIPE, env=environment) as ranks:
            yield from map(json.loads, ranks[0].stdout)
            if any(rank.wait(_PATIENCE_SECONDS) for rank in ranks):
                raise RuntimeError(f"{script} failed")


def run_gradwire(
    workload: Workload,
    hosts: Sequence[Host],
    server_flags: Sequence[object] = (),
    worker_flags: Sequence[object] = (),
    proxy: str | None = None,
    slowdowns: Sequence[float] = (),
) -> dict[str, Any]:
    """The server on the first host and a worker on each of the others, from the command line."""
    server, workers = hosts[0], hosts[1:]
    gradwire = (sys.executable, "-m", "gradwire")
    address = dialled = Address(server.address, free_port())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        if proxy:
            dialled = stack.enter_context(contextlib.closing(Shaper(address, *link_figures(proxy)))).address
        options = ["--bind", address, "--min-workers", len(workers), "--out", folder, "--log", "quiet", *server_flags]
        serve = server.command(*gradwire, "serve", *workload.flags, *options)
        processes = stack.enter_context(started([serve], stdout=subprocess.DEVNULL))
        options = ["--server", dialled, "--threads", 1, "--log", "quiet", *worker_flags]
        if server.namespace:  # off loopback the link is encrypted, as it is for users
            options += ["--token", _wait_for(folder / "private" / "token", processes[0])]
        work = [h.command(*gradwire, "work", workload.job, "--name", f"w{i}", *options) for i, h in enumerate(workers)]
        for command, slowdown in zip(work, slowdowns, strict=False):
            command[:0] = ["env", f"SLOWDOWN={slowdown}"]
        before = sum(host.bytes_sent() for host in hosts if host.namespace)
        processes += stack.enter_context(started(work))
        if any(process.wait(_PATIENCE_SECONDS) for process in processes):
            raise RuntimeError("a gradwire process failed")
        sent = sum(host.bytes_sent() for host in hosts if host.namespace) - before
        return describe_run(folder) | ({"bytes": sent} if sent else {})


def read_run(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Its summary and its events."""
    summary = json.loads((folder / "summary.json").read_text())
    return summary, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def describe_run(folder: Path) -> dict[str, Any]:
    summary, events = read_run(folder)
    workers = summary["workers"].values()
    kinds = ("model_bytes_up", "model_bytes_down", "pull_bytes", "data_bytes", "control_bytes")
    totalled = (
        *kinds,
        "compute_seconds",
        "optimizer_seconds",
        "backward_seconds",
        "encode_seconds",
        "decode_seconds",
        "waiting_seconds",
        "pushes_refused",
    )
    totals = {name: sum(worker[name] for worker in workers) for name in totalled}
    scores = summary["validation"] and {"loss": summary["validation"]["loss"], **summary["validation"]["metrics"]}
    steps = [event["seconds"] for event in events if event["event"] == "loss"]
    timed = steps[len(steps) // 5 :]
    memory = [event["memory"]["gpu_reserved_bytes"] or 0 for event in events if "memory" in event]
    return {
        "seconds": summary["train_seconds"],
        **(scores or {}),
        "step_seconds": (timed[-1] - timed[0]) / (len(timed) - 1),
        "gpu_bytes": max(memory, default=0),
        "findings": [finding["text"] for finding in summary["findings"]],
        "bottleneck": (summary["bottleneck"] or {}).get("text"),
        "bytes": sum(totals[kind] for kind in kinds),
        "ratio": summary["compression"]["ratio"],
        "rounds": summary["rounds"],
        "samples": summary["samples"],
        "batches": [worker["batches"] for worker in workers],
        "plans": [f"{e['seconds']:.1f} s: {e['plan']} ({e['reason']})" for e in events if e["event"] == "plan"],
        **totals,
    }


def _wait_for(path: Path, process: subprocess.Popen[str]) -> Path:
    while not path.exists():
        if process.poll() is not None:
            raise RuntimeError("the server failed")
        time.sleep(0.05)
    return path
