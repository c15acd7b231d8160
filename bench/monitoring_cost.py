"""What monitoring costs: one run, in which all of it is switched on and off every few seconds.

On means the workers' probes, the aggregator, health, metrics.jsonl, the dashboard, a client that reloads --web
every 3 s and, where it is installed, TensorBoard. Sampled work that falls due while monitoring is off is done
when it comes on again, so the ratio errs against monitoring.
"""

import argparse
import collections
import contextlib
import http.client
import importlib.util
import io
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from rich.console import Console

from gradwire.core import events
from gradwire.core.job.source import open_job
from gradwire.core.settings.address import Address
from gradwire.launch import working
from gradwire.monitor import (
    exports,
    plots,  # noqa: F401 (loaded before the clock starts)
)
from gradwire.monitor.dashboard import dashboard
from gradwire.monitor.web import WebView
from gradwire.protocol.messages import Report
from gradwire.server.run.setup import RunSetup
from gradwire.server.server import Server
from gradwire.server.storage.run_folder import RunFolder
from gradwire.worker.job.inspector import Inspector
from output import markdown, parser_for, save

SLICE_SECONDS = 2.0
WARM_UP_SLICES = 3
MONITORED = (
    events.BatchComputed | events.RoundApplied | events.PushChecked | events.NetworkReport | events.GradientReport
)
PLAN = {"mode": "local", "local_steps": 8, "up": "topk:0.05", "down": "topk:0.1", "val_batches": 2, "val_every": 1e6}


def current_slice() -> int:
    """By the wall clock, on which all processes of one machine agree."""
    return int(time.time() / SLICE_SECONDS)


def is_on(number: int) -> bool:
    return number % 4 in (1, 2)  # off, on, on, off: a drift of the machine cancels out


def switch(owner: type, method: str, when_off: Callable[..., Any]) -> None:
    when_on = getattr(owner, method)
    setattr(owner, method, lambda *arguments: (when_on if is_on(current_slice()) else when_off)(*arguments))


def work(job: str, server: str, name: str) -> None:
    switch(Inspector, "observe", lambda *_: None)
    switch(
        Inspector, "report", lambda _, figures, bursts: Report(figures, bursts=bursts)
    )  # the planner needs these figures in any case
    working.work(open_job(job), {"server": server, "name": name, "threads": 1, "device": "cpu", "log": "quiet"})


def repeat_while_on(seconds: float, task: Callable[[], object], done: threading.Event) -> threading.Thread:
    def repeat() -> None:
        while not done.wait(seconds):
            if is_on(current_slice()):
                task()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    return thread


def count_batches(job: str, workers: int, seconds: float, with_web: bool, out: str) -> dict[int, int]:
    """Batches computed in each slice."""
    source, batches, done = open_job(job), collections.Counter[int](), threading.Event()
    folder = RunFolder(out, source.name, resume=False)
    chosen = PLAN | {"min_workers": workers, "max_time": seconds, "device": "cpu"}
    server = Server(RunSetup(source, chosen, folder), Address("127.0.0.1", 0))
    record, take_snapshot = server._record, server._take_snapshot

    def count_and_record(event: events.Event) -> None:
        batches[current_slice()] += isinstance(event, events.BatchComputed)
        if is_on(current_slice()) or not isinstance(event, MONITORED):
            record(event)

    server._record = server._peers._record = count_and_record
    server._take_snapshot = lambda status: take_snapshot(status) if is_on(current_slice()) else server.snapshot
    web = WebView(Address("127.0.0.1", 0))
    web.show(job, lambda: server.snapshot)

    def draw_dashboard() -> None:
        console = Console(file=io.StringIO(), force_terminal=True, width=120, height=40)
        console.print(dashboard(server.snapshot, console))

    def load_page() -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", web.address.port)) as connection:
            connection.request("GET", "/")
            connection.getresponse().read()

    viewers = [
        repeat_while_on(1.0, draw_dashboard, done),
        *([repeat_while_on(3.0, load_page, done)] if with_web else []),
    ]
    has_tensorboard = importlib.util.find_spec("tensorboard")
    callbacks = (
        [exports.Export(exports.TensorBoard(folder.path, 0), lambda: server.snapshot)] if has_tensorboard else []
    )
    command = [sys.executable, __file__, "--job", job, "--out", out, "--work", str(server.address)]
    children = [subprocess.Popen([*command, f"worker-{number}"]) for number in range(workers)]
    try:
        server.run(callbacks)
    finally:
        done.set()
        for viewer in viewers:
            viewer.join()
        web.close()
        folder.close()
        for child in children:
            child.kill()
            child.wait()
    busy = sorted(number for number, count in batches.items() if count)
    return {number: batches[number] for number in range(busy[0] + WARM_UP_SLICES, busy[-1] - 1)}


def compare(batches: dict[int, int]) -> dict[str, float]:
    pairs = [sorted((number, number + 1), key=is_on) for number in batches if number % 2 == 0 and number + 1 in batches]
    if len(pairs) < 2:
        sys.exit("too short to compare: raise --seconds")
    off, on = (statistics.fmean(batches[pair[side]] for pair in pairs) for side in (0, 1))
    error = statistics.stdev(batches[pair[1]] - batches[pair[0]] for pair in pairs) / len(pairs) ** 0.5
    rates = {"batches_per_second_off": off / SLICE_SECONDS, "batches_per_second_on": on / SLICE_SECONDS}
    return rates | {"ratio": on / off, "standard_error": error / off, "pairs": len(pairs)}


def plot(batches: dict[int, int]) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes, first = figure.subplots(), min(batches)
    for label in ("off", "on"):
        numbers = [number for number in batches if is_on(number) == (label == "on")]
        seconds = [(number - first) * SLICE_SECONDS for number in numbers]
        axes.scatter(seconds, [batches[number] / SLICE_SECONDS for number in numbers], label=f"monitoring {label}")
    axes.set(xlabel="seconds", ylabel="batches a second", ylim=0)
    axes.legend()
    return figure


def main() -> None:
    parser = parser_for("monitoring", __doc__)
    parser.add_argument("--job", default="fashion", help="fashion, whose steps are short, is the harder case")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=105)
    parser.add_argument("--no-web", action="store_true", help="leave out the client of --web")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.job, *options.work)
        return
    with tempfile.TemporaryDirectory() as folder:
        batches = count_batches(options.job, options.workers, options.seconds, not options.no_web, folder)
    result = compare(batches)
    setup = {"job": options.job, "workers": options.workers, "web": not options.no_web}
    rates = (f"{result[f'batches_per_second_{side}']:.1f}" for side in ("off", "on"))
    row = [options.job, options.workers, *rates, f"{result['ratio']:.3f}", f"{result['standard_error']:.3f}"]
    table = markdown(["job", "workers", "batches/s, monitoring off", "on", "on / off", "standard error"], [row])
    save(options.out, "monitoring_cost", setup | result, table, plot(batches))
    print(table)


if __name__ == "__main__":
    main()
