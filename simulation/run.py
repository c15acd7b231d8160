"""A simulated run. The same job, settings and seed give the same weights, bit for bit, on the same kind of CPU."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gradwire.core import clock
from gradwire.core.job.source import JobSource
from gradwire.core.records import EventDict
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings, read_settings
from gradwire.core.settings.values import link_figures
from gradwire.protocol import network
from gradwire.server.run.choices import with_remembered
from gradwire.server.run.setup import RunSetup
from gradwire.server.server import Server
from gradwire.server.storage.run_folder import RunFolder
from gradwire.simulation.ends import SimulatedNetwork
from gradwire.simulation.scheduler import Process, Scheduler, sleep
from gradwire.simulation.wires import Wire
from gradwire.worker.job.built_job import BuiltJob, torch_engine
from gradwire.worker.job.engine import Engine, Result
from gradwire.worker.job.loop import Worker

T = TypeVar("T")

FAST_LINK = "10gbit,0.2ms"
ADDRESS = "127.0.0.1:1"
_LEAVING_SECONDS = 60.0  # for the workers, once the server has ended


class _HastyClock(clock.Clock):
    """Whatever is done for as long as time allows is then done once, on any machine."""

    def __init__(self) -> None:
        self._readings = itertools.count(step=3600.0)

    def now(self) -> float:
        return next(self._readings)


class _TimedEngine:
    def __init__(self, engine: Engine, seconds: Callable[[], float]) -> None:
        self._engine, self._seconds = engine, seconds

    def compute(self, batch: Any, samples: int, seed: int) -> Result:
        try:
            return self._engine.compute(batch, samples, seed)
        finally:
            sleep(self._seconds())


class Simulation(contextlib.AbstractContextManager["Simulation"]):
    """The server and each worker have a machine of their own. Time passes only inside `run_until` and `finish`."""

    def __init__(self, source: JobSource, link: str = FAST_LINK, **settings: Any) -> None:
        """All workers share the `link`, unless they bring their own. The settings are those of `gradwire serve`."""
        self.events: list[EventDict] = []
        self.workers: list[Worker] = []  # that have started, for `stop()`
        self._source, self._scheduler, self._ends = source, Scheduler(), list[Any]()
        self._processes: list[Process[Any]] = []
        self.wire = self.new_wire(link)
        with contextlib.ExitStack() as stack:
            out = settings.pop("out", None) or Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
            given = read_settings("serve", {"insecure": True, "out": out, **settings})
            folder = RunFolder(given["out"], source.name, given.get("resume", False))
            stack.callback(folder.close)
            previous = clock.current.set(_HastyClock())
            try:
                setup = RunSetup(source, with_remembered(folder, given), folder)
            finally:
                clock.current.reset(previous)
            self.folder = folder.path
            self.serving = self.spawn("server", lambda: self._serve(setup))
            self._resources = stack.pop_all()

    @property
    def now(self) -> float:
        return self._scheduler.now()

    def new_wire(self, link: str) -> Wire:
        return Wire(self._scheduler, *link_figures(link))

    def spawn(self, host: str, task: Callable[[], T], wire: Wire | None = None) -> Process[T]:
        """A machine that runs `task`, such as a script that joins `ADDRESS` and calls `sleep` for each step."""

        def on_the_network() -> T:
            network.current.set(SimulatedNetwork(self._scheduler, host, wire or self.wire, self._ends))
            return task()

        self._processes.append(Process(self._scheduler, host, on_the_network))
        return self._processes[-1]

    def add_worker(
        self,
        step_seconds: float | Callable[[], float],
        wire: Wire | None = None,
        source: JobSource | None = None,
        **settings: Any,
    ) -> Process[None]:
        """The settings are those of `gradwire work`."""
        chosen = Settings(**read_settings("work", {"name": f"w{len(self._processes) - 1}", **settings}))
        seconds = step_seconds if callable(step_seconds) else lambda: step_seconds

        def make_engine(built: BuiltJob) -> Engine:
            return _TimedEngine(torch_engine(built), seconds)

        def work() -> None:
            self.workers.append(worker := Worker(source or self._source, chosen, make_engine=make_engine))
            worker.run()

        return self.spawn(str(chosen.name), work, wire)

    def run_until(self, is_enough: Callable[[], bool] = bool, seconds: float = math.inf) -> None:
        """Or until the server ends. It raises what has left a server with no workers."""
        workers = self._processes[1:]

        def is_over() -> bool:
            are_gone = seconds == math.inf and all(each.outcome.done() for each in workers)
            return self.serving.outcome.done() or (are_gone and self.server.is_serving) or is_enough()

        self._scheduler.run_until(lambda: hasattr(self, "server") and is_over(), seconds)
        for each in workers if all(each.outcome.done() for each in workers) and self.server.is_serving else ():
            if isinstance(error := each.outcome.exception(), Exception):
                raise error

    def finish(self) -> dict[str, Any]:
        """The summary."""
        self.run_until()
        self._scheduler.run_until(self._have_all_ended, _LEAVING_SECONDS)
        return self.serving.outcome.result(0)

    def __exit__(self, *_: object) -> None:
        with self._resources:
            for process in self._processes:
                process.kill()
            self._scheduler.run_until(self._have_all_ended, _LEAVING_SECONDS)

    def _have_all_ended(self) -> bool:
        return all(process.outcome.done() for process in self._processes)

    def _serve(self, setup: RunSetup) -> dict[str, Any]:
        self.server = Server(setup, Address.parse(ADDRESS))
        return self.server.run([self.events.append])


def simulate(
    source: JobSource, step_seconds: Sequence[float], link: str = FAST_LINK, local_data: bool = False, **settings: Any
) -> dict[str, Any]:
    """The summary of a run with a worker for each of `step_seconds`."""
    with Simulation(source, link, min_workers=len(step_seconds), **settings) as simulation:
        for seconds in step_seconds:
            simulation.add_worker(seconds, local_data=local_data, device=settings.get("device"))
        return simulation.finish()
