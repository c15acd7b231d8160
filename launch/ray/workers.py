"""Workers of `run` as Ray tasks. Ray places them and carries their output; training uses gradwire's own link."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from gradwire.core.errors import UsageError
from gradwire.core.files import replacing
from gradwire.core.project.withheld import FILE_NAME
from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.children import OnLine, start_child
from gradwire.launch.processes.restarts import Exit


class RayWorker:
    def __init__(self, job: str, withheld: bytes | None, settings: Settings, chosen: Mapping[str, Any]) -> None:
        fitted = {"threads": max(1, int(settings.worker_cpus)), **chosen}
        if not settings.worker_gpus:
            fitted["device"] = "cpu"  # the node's GPUs may be promised to others
        task: Any = ray.remote(_work_on_this_node)
        # The token is among the arguments, which Ray neither logs nor lists, as it does a runtime environment.
        self._output = task.options(
            name=f"gradwire {chosen['name']}",
            num_cpus=settings.worker_cpus,
            num_gpus=settings.worker_gpus,
            max_retries=0,  # the pool restarts it, and tells the user
        ).remote(job, withheld, fitted)
        self._has_ended = threading.Event()

    def follow(self, on_line: OnLine) -> Exit:
        try:
            while not isinstance(item := ray.get(next(self._output)), Exit):
                on_line(*item)
            return item
        except (RayTaskError, RuntimeEnvSetupError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            return Exit(UsageError.exit_code, f"cannot start on its Ray node, which needs gradwire installed: {cause}")
        except (RayError, StopIteration) as error:
            return Exit(None, f"was lost by Ray ({type(error).__name__})")
        finally:
            self._has_ended.set()

    def ask_to_stop(self) -> None:
        """Ending the task closes its child's input, which is how any child is asked."""
        if not self._has_ended.is_set():
            ray.cancel(self._output, force=True)

    def end_within(self, seconds: float) -> None:
        self._has_ended.wait(seconds)


def _work_on_this_node(job: str, withheld: bytes | None, chosen: Mapping[str, Any]) -> Iterator[tuple[int, str] | Exit]:
    """Lines of output, then the exit. The worker is a child, since Ray reuses its own processes."""
    if withheld:
        with filelock.FileLock(f"{FILE_NAME}.lock"), replacing(Path(FILE_NAME)) as partial:  # workers share the folder
            partial.write_bytes(withheld)
    child = start_child("work", job, chosen, capture=True)
    output: queue.SimpleQueue[tuple[int, str] | Exit] = queue.SimpleQueue()

    def relay() -> None:
        output.put(child.follow(lambda level, line: output.put((level, line))))

    threading.Thread(target=relay, daemon=True).start()
    while not isinstance(item := output.get(), Exit):
        yield item
    yield item
