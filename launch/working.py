"""`work`: one worker in this process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradwire.core.errors import BarredError, JobDiffersError, RunFailedError
from gradwire.core.job.source import JobSource
from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.awake import staying_awake
from gradwire.launch.processes.interrupts import is_child, stop_with_parent, stopping_on_signal
from gradwire.launch.processes.restarts import BARRED_EXIT_CODE, OTHER_JOB_EXIT_CODE
from gradwire.launch.processes.threads import cpu_threads
from gradwire.monitor.terminal import Terminal
from gradwire.worker.job.built_job import EngineMaker, torch_engine
from gradwire.worker.job.loop import Worker

_ORPHAN_SECONDS = 5.0
_AGAIN = "exits at once, and the run loses what this worker has not sent"


def work(source: JobSource, chosen: Mapping[str, Any], make_engine: EngineMaker = torch_engine) -> None:
    settings = Settings(**chosen)
    worker = Worker(source, settings, make_engine=make_engine)
    stop_with_parent(worker.stop, _ORPHAN_SECONDS, lambda: worker.client.is_leaving)
    stopping = stopping_on_signal(worker.stop, _AGAIN)
    with Terminal(settings.log) as terminal, cpu_threads(settings.threads), stopping, staying_awake():
        try:
            with terminal.following_transfers(worker.client.transfers):
                worker.run()
        except (BarredError, JobDiffersError) as error:
            if is_child():
                error.exit_code = BARRED_EXIT_CODE if isinstance(error, BarredError) else OTHER_JOB_EXIT_CODE
            raise
        except RunFailedError:
            if not is_child() or settings.restarts:  # otherwise the parent is `run`, which tells the cause itself
                raise
