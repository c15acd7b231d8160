"""A server and a worker for people who have a model and a dataset in hand. See docs/reference/python.md."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from gradwire.algorithms.planning.planner import choose_mode
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.building import copy_model
from gradwire.core.job.definition import Job
from gradwire.core.job.loss import as_job_loss
from gradwire.core.job.source import JobSource
from gradwire.core.model.modes import modes_kept
from gradwire.core.optimizers.recipe import OptimizerRecipe
from gradwire.core.settings import values
from gradwire.core.settings.address import Address
from gradwire.core.settings.config import gather_settings
from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.threads import cpu_threads
from gradwire.launch.startup import started_server
from gradwire.protocol.messages import Lease
from gradwire.protocol.tokens import Token
from gradwire.server.run.choices import check_settings, with_remembered
from gradwire.server.server import Server
from gradwire.server.stats.callbacks import Callback
from gradwire.server.storage.keys import users_token
from gradwire.server.storage.run_folder import RunFolder
from gradwire.worker.job.loop import Worker
from gradwire.worker.meter import Meter

log = logging.getLogger("gradwire")

LossCallback = Callable[[float, str], object]
NetworkCallback = Callable[[int, int, float, float, int, int], object]

_JOB_FIELDS = {field.name for field in dataclasses.fields(Job)} - {"model", "train"}
_WAKE_SECONDS = 0.25  # on Windows, Ctrl-C does not interrupt a wait
_NOT_FOR_CLASSES = {
    "bind": "use ip and port",
    "server": "use server_address",
    "out": "use checkpoint_dir",
    "checkpoint_every": "use checkpoint_interval, in minutes",
    "args": "there is no job file to receive them",
    "restarts": "it starts processes, so it needs a job file and gradwire.serve or gradwire.work",
    "plain": "the classes print nothing",
    "log": 'the classes print nothing, and log to logging.getLogger("gradwire")',
}


class _Recipe(msgspec.Struct, frozen=True):
    """What a node must know of the server's job. It travels as the job's one argument."""

    batch_size: int | None
    clip: float | None
    optimizer: OptimizerRecipe | None  # only where nodes step


class CentralServer:
    """Holds `model` and `dataset`, and trains the model in place on the nodes that connect.

    Further keywords are fields of `gradwire.Job` and settings of `gradwire serve`.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        batch_size: int = 16,
        ip: str = "localhost",
        port: int = 5555,
        checkpoint_dir: str | PathLike[str] = "checkpoints",
        checkpoint_interval: float = 5,
        secure: bool = False,
        *,
        optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
        val: Any = None,
        token: str | None = None,
        insecure: bool = False,
        **settings: Any,
    ) -> None:
        self.model = _checked_model(model)
        fields = {name: settings.pop(name) for name in _JOB_FIELDS & settings.keys()}
        self._job = Job(
            model=lambda: model,
            train=lambda: dataset,
            val=None if val is None else lambda: val,
            optimizer=_optimizer_maker(optimizer),
            batch_size=batch_size,
            **fields | {"loss": as_job_loss(fields.get("loss"))},
        )
        self._given = _gather("serve", settings, bind=(ip, port), token=token, insecure=insecure or None)
        self._given["checkpoint_every"] = 60 * _minutes(checkpoint_interval)
        if self._given.get("up") == "none":  # that is for each node to say; this is the codec of those that compress
            del self._given["up"]
        check_settings(Settings(**self._given))
        self._address = Address.parse(self._given["bind"])
        self._secure_as_asked(secure)
        self._checkpoint_dir = Path(checkpoint_dir).expanduser()
        self._server: Server | None = None
        self._turn = _Turn("start()")

    @property
    def address(self) -> tuple[str, int]:
        """Where the server listens. With `port=0` the port is known once `running` is true."""
        return self._address.host, self._address.port

    @property
    def token(self) -> str | None:
        """What nodes on other machines need in order to join a secure server."""
        return Token.read(self._given["token"]).text() if "token" in self._given else None

    @property
    def running(self) -> bool:
        """Whether the server is listening and has not been asked to stop. Setting it to False is `stop()`."""
        return self._server is not None and not self._turn.must_stop

    @running.setter
    def running(self, value: bool) -> None:
        if not value:
            self.stop()
        elif not self.running:
            raise UsageError("running = True cannot start the server: call start()")

    def start(self) -> dict[str, Any]:
        """Train until `stop()` or a limit, and return the summary. Ctrl-C saves the run before it is raised."""
        with self._turn, contextlib.ExitStack() as stack:
            folder = RunFolder(None, "run", self._given.get("resume", False), self._checkpoint_dir)
            stack.callback(folder.close)
            stack.enter_context(modes_kept(self.model))
            source = JobSource(type(self.model).__name__, lambda recipe: self._job)
            run = (source, self._chosen(folder), folder, Address.parse(self._given["bind"]))
            server, callbacks = stack.enter_context(started_server(*run, log.info, endless=True))
            stack.callback(setattr, self, "_server", None)
            self._address, self._server = server.address, server
            if self._turn.must_stop:
                server.stop()
            return _run_to_its_end(server, callbacks)

    def stop(self) -> None:
        """Ask `start()` to save and return. Safe from any thread, from a callback and from a signal handler."""
        self._turn.ask_to_stop()
        if server := self._server:
            server.stop()

    def _secure_as_asked(self, secure: bool) -> None:
        is_insecure, has_token = self._given.get("insecure"), "token" in self._given
        if secure and is_insecure:
            raise UsageError("secure=True and insecure=True contradict each other")
        if secure and not has_token:
            self._given["token"] = users_token()
        elif not (has_token or is_insecure or self._address.is_loopback()):
            raise UsageError(
                f"others can reach {self._address}: pass secure=True and give the nodes server.token, "
                "or pass insecure=True on a network that you trust"
            )

    def _chosen(self, folder: RunFolder) -> dict[str, Any]:
        job, chosen = self._job, with_remembered(folder, self._given)
        if not chosen.keys() & {"local_steps", "outer_lr", "outer_momentum", "staleness"}:
            chosen.setdefault("mode", "sync")  # the server steps, so any optimizer will do
        chosen.setdefault("threads", torch.get_num_threads())
        chosen.setdefault("device", str(next(self.model.parameters()).device))
        nodes_step = choose_mode(Settings(**chosen)) in ("local", "auto")
        optimizer = OptimizerRecipe.of(job, self.model) if nodes_step else None
        chosen["args"] = {"recipe": msgspec.json.encode(_Recipe(job.batch_size, job.clip, optimizer)).decode()}
        return chosen


class TrainingNode:
    """Computes batches for a `CentralServer`, on a copy of `model`. Further keywords are those of `gradwire work`."""

    def __init__(
        self,
        model: nn.Module,
        server_address: tuple[str, int] | str = ("localhost", 5555),
        secure: bool = False,
        collect_metrics: bool = False,
        compress_gradients: bool = False,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        transform: Callable[[Any, bool], Any] | None = None,
        device: str | torch.device | None = None,
        token: str | None = None,
        **settings: Any,
    ) -> None:
        self.model = _checked_model(model)
        # A copy, so that a server and several nodes can be given the same object.
        self._job = Job(model=lambda: copy_model(model), train=list, loss=as_job_loss(loss), transform=transform)
        given = _gather("work", settings, server=server_address, token=token, device=device and str(device))
        if given.get("local_data"):
            raise UsageError("a TrainingNode has no dataset of its own, so it takes no local_data")
        if not compress_gradients:
            given.setdefault("up", "none")
        if secure and "token" not in given:
            if not Address.parse(given["server"]).is_loopback():
                raise UsageError("secure=True needs the server's token: pass its server.token as token=")
            given["token"] = users_token()
        self._settings = Settings(**given)
        self._collects_metrics = collect_metrics
        self._worker: Worker | None = None
        self._turn = _Turn("train()")

    def train(self, loss_callback: LossCallback | None = None, network_callback: NetworkCallback | None = None) -> None:
        """Wait for the server, and compute until it ends or `stop()` is called."""
        with self._turn, cpu_threads(self._settings.threads):
            source = JobSource(type(self.model).__name__, self._job_from)
            reported = network_callback if self._collects_metrics else None
            self._worker = worker = _ReportingWorker(source, self._settings, loss_callback, reported)
            try:
                if not self._turn.must_stop:
                    worker.run()
            finally:
                self._worker = None

    def stop(self) -> None:
        """Ask `train()` to push what it has and return. The server goes on."""
        self._turn.ask_to_stop()
        if worker := self._worker:
            worker.stop()

    def _job_from(self, recipe: str = "", **_: Any) -> Job:
        try:
            told = msgspec.json.decode(recipe, type=_Recipe)
        except msgspec.DecodeError:
            raise UsageError("that server runs a job file, not a CentralServer: join it with `gradwire work`") from None
        optimizer = told.optimizer.build if told.optimizer else None
        return dataclasses.replace(self._job, batch_size=told.batch_size, clip=told.clip, optimizer=optimizer)


class _ReportingWorker(Worker):
    """A batch's traffic is reported when the next batch is done, so that it includes the batch's own push."""

    def __init__(
        self, source: JobSource, settings: Settings, on_loss: LossCallback | None, on_network: NetworkCallback | None
    ) -> None:
        super().__init__(source, settings, self._report)
        self._on_loss, self._on_network = on_loss, on_network
        self._unreported: Meter | None = None

    def run(self) -> None:
        super().run()
        self._report_traffic()

    def _report(self, lease: Lease, loss: float) -> None:
        self._report_traffic()
        self._unreported = self.client.session.meter if self.client.session else None
        if self._on_loss:
            self._on_loss(loss, f"{lease.epoch}_batch{lease.index}")

    def _report_traffic(self) -> None:
        if self._on_network and self._unreported:
            since = self._unreported.take("network_callback")
            self._on_network(
                int(since.sent_bytes),
                int(since.received_bytes),
                float(since.encode_seconds + since.decode_seconds),
                float(since.network_seconds),
                int(since.raw_bytes),
                int(since.compressed_bytes),
            )


class _Turn:
    """One blocking call at a time. A stop that overtakes the first call counts; one after a call has ended does not."""

    def __init__(self, call: str) -> None:
        self.must_stop = False
        self._call, self._lock = call, threading.Lock()
        self._has_ended = False

    def ask_to_stop(self) -> None:
        self.must_stop = True

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise GradwireError(f"{self._call} is already running in another thread")
        if self._has_ended:
            self.must_stop = False

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        self._lock.release()


def _run_to_its_end(server: Server, callbacks: list[Callback]) -> dict[str, Any]:
    """On a thread of its own, so that a KeyboardInterrupt cannot land in the middle of a step."""
    outcome: Future[dict[str, Any]] = Future()

    def run() -> None:
        try:
            outcome.set_result(server.run(callbacks))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="gradwire-server", daemon=True).start()
        while not outcome.done():
            wait([outcome], _WAKE_SECONDS)
    finally:
        if not outcome.done():
            server.stop()
            try:
                wait([outcome])
            except KeyboardInterrupt:
                server.skip_flush()
                raise
    return outcome.result()


def _gather(command: str, settings: Mapping[str, Any], **own: Any) -> dict[str, Any]:
    for name in settings.keys() & _NOT_FOR_CLASSES.keys():
        raise UsageError(f"{name} is not a keyword of this class: {_NOT_FOR_CLASSES[name]}")
    return gather_settings(command, {**settings, **own})


def _checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("the model has no weights to train")
    return model


def _minutes(interval: Any) -> float:
    try:
        return float(values.number(0, inclusive=False)(interval))
    except ValueError:
        raise UsageError(f"checkpoint_interval is a number of minutes above 0, not {interval!r}") from None


def _optimizer_maker(optimizer: Any) -> Any:
    return (lambda _: optimizer) if isinstance(optimizer, torch.optim.Optimizer | list | tuple) else optimizer
