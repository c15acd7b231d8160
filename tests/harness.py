"""Ways to run gradwire in a test: as threads of this process (quick), or as real processes."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path

import psutil
import torch

from gradwire.core.job.source import open_job
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings, read_settings
from gradwire.server.run.choices import with_remembered
from gradwire.server.run.setup import RunSetup
from gradwire.server.server import Server
from gradwire.server.storage.run_folder import RunFolder
from gradwire.worker.job.loop import Worker

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
TOY_JOB = str(TESTS / "toy_job.py")
EXACT = {"mode": "sync", "up": "none", "down": "none"}
MODES = ("sync", "async", "local")
PATIENCE = 120
_FIRST_PORT = 20_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24)  # systems begin at 32,768
_OWN_PORTS = itertools.islice(itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 500)), os.getpid() % 500, None)


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def wait_for_output(text):
    """All that `capsys` holds by then. Its `readouterr` would lose what another thread prints meanwhile."""
    return wait_until(lambda: text in (printed := sys.stdout.getvalue()) and printed, repr(text))


def free_port():
    """One that no other test process asks for, and that the system gives to nobody before the test listens on it."""
    for port in _OWN_PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def as_in_a_terminal():
    """For a child, before it starts. Under nohup it would inherit that these signals are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def in_thread(function, *arguments, **keywords):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def read_events(folder, kind=None):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    events = [json.loads(line) for line in lines if line.endswith("\n")]
    return [event for event in events if kind in (None, event["event"])]


def read_summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def read_model(folder, name="model.pt"):
    return torch.load(Path(folder) / name, weights_only=True)


class Cluster:
    """A real server and real workers on loopback, as threads. They share torch's generator."""

    def __init__(self, job, **settings):
        self.source = open_job(job)
        self.events = []
        self.workers = []
        given = read_settings("serve", {"bind": "127.0.0.1:0", **settings})
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(
                contextlib.closing(RunFolder(given.get("out"), self.source.name, given.get("resume", False)))
            )
            chosen = with_remembered(folder, given)
            self.server = Server(RunSetup(self.source, chosen, folder), Address.parse(chosen["bind"]))
            self._resources = stack.pop_all()
        self.folder = folder.path
        self._serving = in_thread(self.server.run, [self.events.append])

    def add_worker(self, job=None, **settings):
        given = {"server": str(self.server.address), "name": f"w{len(self.workers)}", "device": "cpu", **settings}
        worker = Worker(open_job(job) if job else self.source, Settings(**read_settings("work", given)))
        worker.outcome = in_thread(worker.run)
        self.workers.append(worker)
        return worker

    def seen(self, kind, /, **fields):
        return [e for e in list(self.events) if e["event"] == kind and all(e.get(k) == v for k, v in fields.items())]

    def finish(self):
        if not wait([self._serving], PATIENCE).done:
            for ended in (worker.outcome for worker in self.workers if worker.outcome.done()):
                ended.result()  # its error says why the run is stuck
        return self._serving.result(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop()
        for worker in self.workers:
            worker.stop()
        for future in (self._serving, *(worker.outcome for worker in self.workers)):
            future.exception(PATIENCE)
        self._resources.close()


def train(job, workers=2, worker_settings=None, **settings):
    """Train to the end in threads, and return the summary."""
    with Cluster(job, min_workers=workers, **settings) as cluster:
        for _ in range(workers):
            cluster.add_worker(**(worker_settings or {}))
        summary = cluster.finish()
        for worker in cluster.workers:
            worker.outcome.result(PATIENCE)
    return summary


class Command:
    def __init__(self, words, log, **options):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output, self.output

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.output
        return self.output

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class Shell(contextlib.AbstractContextManager):
    """Starts real `gradwire` commands, and ends those that a test leaves."""

    def __init__(self, folder):
        self._folder, self._started = folder, []

    def start(self, *words, **options):
        return self.run([sys.executable, "-m", "gradwire", *words], **options)

    def run(self, words, **options):
        log = self._folder / f"command-{len(self._started)}.log"
        self._started.append(Command(list(map(str, words)), log, **options))
        return self._started[-1]

    def __exit__(self, *_):
        for command in self._started:
            if command.process.poll() is None:
                for process in (*command.children(), command.process):
                    with contextlib.suppress(psutil.Error, OSError):
                        process.kill()
            command.process.wait()


def torchrun_words(ranks, restarts=0):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"]
    words = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting, "--max-restarts", restarts]
    return [sys.executable, *map(str, words)]


def on_loopback():
    """An environment for torch.distributed. Without RES_OPTIONS, it asks a name server what 127.0.0.1 is called."""
    loopback = next(name for name, entries in psutil.net_if_addrs().items() if entries[0].address == "127.0.0.1")
    return os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "RES_OPTIONS": "attempts:0"}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
