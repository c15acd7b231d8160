"""`check`: one batch along the whole path of a run, in one process and with no socket or run folder."""

from __future__ import annotations

import dataclasses
import math
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradwire.algorithms.measurements import Measurements, ModelFacts, Route
from gradwire.algorithms.planning.planner import make_plan
from gradwire.compression.lossless import unpack
from gradwire.compression.registry import parse_codec
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.building import build_another
from gradwire.core.job.schedule import rate_factor
from gradwire.core.job.seeding import load_seed
from gradwire.core.job.source import JobSource
from gradwire.core.job.user_code import user_code
from gradwire.core.model.layout import Layout, first_difference
from gradwire.core.plan import Plan
from gradwire.core.settings import values
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import pick_device
from gradwire.core.tensors.spool import Chunk, bytes_in
from gradwire.core.tensors.transfer import on_gpu
from gradwire.core.text import format_bytes, format_duration
from gradwire.launch.processes.threads import cpu_threads
from gradwire.launch.tools.waste import find_waste
from gradwire.protocol.batches import decode_batch
from gradwire.protocol.messages import Pull, Push, Update
from gradwire.server.control.coordinator import EDITS_IN_ASYNC
from gradwire.server.data.feeder import Feeder
from gradwire.server.data.ledger import BatchRef
from gradwire.server.guard.guard import Guard
from gradwire.server.job.loading import pack_batch
from gradwire.server.model.requests import AddPush, CloseRound, PushAdded, RoundClosed
from gradwire.server.run.arithmetic import Arithmetic
from gradwire.server.run.choices import check_settings
from gradwire.server.run.setup import RunSetup
from gradwire.server.storage.run_folder import RunFolder
from gradwire.worker.job.built_job import BuiltJob
from gradwire.worker.job.engine import Result

Line = tuple[str, str]  # a topic and what was found

_ASSUMED_LINK = "20mbit,30ms"


def dry_run(source: JobSource, chosen: Mapping[str, Any]) -> Iterator[Line]:
    """Findings come as they are made, so that a mistake shows how far the job got. It raises UsageError."""
    given = {**chosen, "val_batches": 1, "threads": chosen.get("threads") or torch.get_num_threads()}
    check_settings(Settings(**given))
    device = pick_device(Settings(**given).device)
    with on_gpu(device), cpu_threads(given["threads"]), tempfile.TemporaryDirectory() as scratch:
        try:
            yield from _DryRun(RunSetup(source, given, RunFolder(scratch, source.name, resume=False))).lines()
        except GradwireError as error:
            raise UsageError(str(error)) from error.__cause__


class _DryRun:
    def __init__(self, server: RunSetup) -> None:
        assert server.job
        self._server, self._served, self._settings = server, server.job, server.settings
        self._job = server.job.definition
        self._device = pick_device(self._settings.device)
        self._notes: list[str] = []

    def lines(self) -> Iterator[Line]:
        server = self._server
        yield "Model", _describe_model(server.model.layout)
        ref = Feeder(self._served.shape, self._settings.seed, server.epochs).take()[0][0]
        began = time.perf_counter()
        packed, size = pack_batch(self._read(ref, epoch=0))
        loading = (
            "" if self._served.train.is_stream else f", and loads in {format_duration(time.perf_counter() - began)}"
        )
        length = (
            "a stream"
            if self._served.train.length is None
            else f"{self._served.train.length:,} {'batches' if self._served.train.is_batched else 'samples'}"
        )
        yield "Data", f"{length}; a batch of {ref.samples} travels as {format_bytes(len(packed))}{loading}"

        batch = decode_batch(unpack(packed, size))
        built = self._join()
        result, seconds = _step(built, batch, ref.samples)
        place = f"{torch.get_num_threads()} CPU thread(s)" if self._device.type == "cpu" else str(self._device)
        yield "Step", f"{format_duration(seconds)} on {place}; loss {result.loss:.4g}, gradient norm {result.norm:.3g}"
        yield from self._exchange(built, result, seconds, ref.samples, len(packed))
        yield from self._finish()
        if server.bundle:
            yield "Shipping", f"a worker with no copy is sent {server.bundle.describe()}"
        again = None if self._served.train.is_stream else self._read(ref, epoch=1)
        for advice in (*self._notes, *find_waste(self._job, server.model.layout, batch, again, result.gradients)):
            yield "Note", advice

    def _read(self, ref: BatchRef, epoch: int) -> Any:
        if ref.indices is None:
            return ref.content
        return self._served.train.batch(ref.indices.tolist(), load_seed(self._settings.seed, epoch, 0))

    def _join(self) -> BuiltJob:
        server = self._server
        model = build_another(self._job, self._settings.seed, self._served.model)
        if difference := first_difference(
            server.model.layout.on(model).entries, server.model.layout.entries, "on the first call"
        ):
            raise UsageError(f"the job's model() builds another model on each call: {difference}")
        source = JobSource(server.name, lambda **_: dataclasses.replace(self._job, model=lambda: model))
        built = BuiltJob(source, server.offer, self._settings, self._device)
        replica, held = built.replica, server.model.copy_view()
        self._pull_bytes = replica.layout.pull_bytes(with_frozen=replica.frozen_digest != server.model.frozen_digest)
        wanted = replica.differing(memoryview(held.digests))
        body = b"".join(bytes_in(held.tensors[index]) for index in wanted)
        replica.load(Pull(0, held.checksum, wanted), memoryview(body))
        return built

    def _exchange(
        self, built: BuiltJob, result: Result, seconds: float, samples: int, batch_bytes: int
    ) -> Iterator[Line]:
        job, layout, workers = self._job, self._server.model.layout, self._settings.workers
        link = self._settings.link or _ASSUMED_LINK
        down_rate, up_rate, round_trip = values.link_figures(link)
        route = Route(up_rate / workers, down_rate / workers, round_trip)
        measured = Measurements(
            model=ModelFacts(layout.shapes, built.stepper.is_adaptive, steps_locally=bool(built.stepper.hooks)),
            workers=workers,
            effective_workers=workers,
            step_seconds=seconds,
            slowest=route,
            typical=route,
        )
        plan = make_plan(self._settings, measured).plan
        with user_code("the job's schedule"):
            for progress in (0.0, 0.5, 1.0):
                if not 0 <= (factor := rate_factor(job.schedule, job.warmup, progress, progress)) < math.inf:
                    raise UsageError(f"the job's schedule gives the factor {factor} at progress {progress}")
        up, down = self._round(built, result, plan, samples)
        steps = plan.local_steps
        yield "Plan", f"for {workers} workers on a {link} link (--link), about: {plan}"
        each = f"{format_bytes(up / steps)} up, {format_bytes(down / steps)} down, {format_bytes(batch_bytes)} of data"
        yield "Traffic", f"for each worker and step: {each}; up to {format_bytes(self._pull_bytes)} to join"
        busy = max(up / steps / up_rate, (down / steps + batch_bytes) / down_rate)
        verdict = "the link sets the pace" if busy > seconds else "less than the step takes"
        yield "Link", f"{format_duration(busy)} a step: {verdict}"

    def _round(self, built: BuiltJob, result: Result, plan: Plan, samples: int) -> tuple[int, int]:
        """The bytes of a push and of its update."""
        with user_code("the optimizer's step"):
            built.absorb(result, plan, built.scaler.adaptation(None))
        if changed := built.replica.frozen.changed(thorough=True):
            self._notes.append(f"{changed[0]} is frozen and yet changes, so a run will count it as trained")
        replica, arithmetic, up, down = (
            built.replica,
            Arithmetic(self._server.model, Guard(self._server.model, None)),
            0,
            0,
        )
        pushes: list[tuple[Push, tuple[Chunk, ...], float]] = []
        for fragment in [replica.fragments.whole] if plan.payload == "gradient" else replica.fragments.parts:
            header = Push("", 0, 1, 0, [], 0.0, [], 0, [], fragment=fragment.index)
            replica.push(header, parse_codec(plan.up), lambda *pushed: pushes.append(pushed))
            replica.check_pushes(wait=True)
            push, body = pushes[-1][0], b"".join(map(bytes_in, pushes[-1][1]))
            if push.edited and plan.closing == "push":
                raise UsageError(EDITS_IN_ASYNC)
            added = arithmetic.answer(AddPush(0, plan, push, memoryview(body), samples, is_believed=True))
            if isinstance(added, PushAdded) and added.refusal:
                raise UsageError(f"the server would refuse the first push, because {added.refusal}")
            closed = arithmetic.answer(CloseRound(0, plan, 1.0, plan.down))
            assert isinstance(closed, RoundClosed) and closed.publication
            sent = closed.publication
            update = Update(0, 1, sent.checksum, len(sent.payload), sent.buffers, 1, fragment.index)
            replica.commit(update, memoryview(b"".join([bytes_in(sent.payload), sent.buffer_bytes])))
            expected = round(parse_codec(plan.down).bytes_per_weight(fragment.shapes) * fragment.size)
            up, down = up + len(body), down + expected + len(sent.buffer_bytes)
        if not replica.shard.view.agrees(wait=True):
            raise UsageError(f"the update does not decode on {self._device} as it does on the server")
        return up, down

    def _finish(self) -> Iterator[Line]:
        server = self._server
        if self._served.validator and (
            scored := self._served.validator.run(server.model.values(), 0, 0, threading.Event())
        ):
            figures = {"loss": scored.loss, **scored.metrics}
            yield "Validation", "one batch: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        if self._job.export:
            server.model.weights.release()
            self._served.export(server.folder.path)
            written = sorted(path.name for path in server.folder.path.iterdir())
            yield "Export", f"writes {', '.join(written) or 'nothing'} in the run folder"


def _step(built: BuiltJob, batch: Any, samples: int) -> tuple[Result, float]:
    with user_code("computing a batch"):
        built.engine.compute(batch, samples, seed=0)  # the first pass compiles and allocates
        began = time.perf_counter()
        result = built.engine.compute(batch, samples, seed=0)
    if not result.weight:
        raise UsageError("nothing in the first batch counts: its labels are all -100, or its loss has weight 0")
    return result, time.perf_counter() - began


def _describe_model(layout: Layout) -> str:
    parts = [f"{layout.size:,} trained weights ({format_bytes(4 * layout.size)} as fp32)"]
    if layout.untrained:
        parts.append(
            f"{sum(entry.size for entry in layout.untrained):,} frozen" + ", which stay put" * bool(layout.base)
        )
    if layout.buffers:
        parts.append(f"{format_bytes(sum(entry.nbytes for entry in layout.buffers))} of buffers")
    if tied := sum(entry.kind == "tied" for entry in layout.entries):
        parts.append(f"{tied} tied tensor(s)")
    return ", ".join(parts)
