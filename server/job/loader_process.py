"""What runs in a process that loads batches for the server."""

import contextlib
import functools
import os
import signal
import threading

import psutil
import torch

from gradwire.core.job.datasets import Data
from gradwire.core.job.source import open_job


def start(server_pid: int) -> None:
    def end_with_server() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            server = psutil.Process(server_pid)
            while server.status() != psutil.STATUS_ZOMBIE:
                threading.Event().wait(1.0)
        os._exit(0)

    for number in (signal.SIGINT, getattr(signal, "SIGHUP", signal.SIGINT)):  # the server ends them, once it has saved
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=end_with_server, daemon=True).start()


@functools.cache
def open_data(path: str, args: tuple[tuple[str, str], ...], seed: int) -> Data:
    return Data(open_job(path).build(dict(args)), "train", seed)
