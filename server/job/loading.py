"""Loading batches and sending them, away from the serving thread."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import dataclass
from typing import Any

import loky
import msgspec
import psutil

from gradwire.compression.lossless import pack
from gradwire.core import clock
from gradwire.core.errors import GradwireError
from gradwire.core.job.datasets import Data
from gradwire.core.job.seeding import load_seed
from gradwire.core.job.source import JobSource
from gradwire.core.job.user_code import describe_exception
from gradwire.core.processes import NO_RESTARTS
from gradwire.core.settings.declared import Settings
from gradwire.protocol.batches import encode_batch
from gradwire.protocol.endpoint import Endpoint
from gradwire.protocol.messages import Lease
from gradwire.server.data.ledger import BatchRef
from gradwire.server.job import loader_process

_SLOW_SECONDS = 0.025  # a batch
_QUICK_SECONDS = 0.002  # batches that load this fast leave together, which saves waking the link for each
_LOADERS_WHEN_SLOW = 4

Delivery = tuple[int, Lease, BatchRef]  # for this peer
Packed = tuple[bytes, int]  # and its size unpacked


@dataclass(frozen=True)
class Unreadable:
    peer: int
    lease: Lease
    reason: str


def pack_batch(batch: Any) -> Packed:
    encoded = encode_batch(batch)
    return pack(encoded, thorough=True), len(encoded)


class Loader:
    """Several loaders are processes for a job file, and threads for a Job, which cannot leave this process."""

    def __init__(self, source: JobSource, settings: Settings, data: Data, link: Endpoint) -> None:
        self._source, self._settings, self._data, self._link = source, settings, data, link
        self._count = 1 if data.is_stream else settings.loaders or self._suitable_count(data.batch_size)
        self._threads = clock.executor(self._count, "loader")
        self._processes: dict[int, Any] = {}  # one for each thread, so that a crash fails one batch alone

    def deliver(self, orders: list[Delivery]) -> None:
        for share in [orders] if self._count == 1 and orders else [[order] for order in orders]:
            self._threads.submit(self._deliver, share)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.shutdown(kill_workers=True)
        self._threads.shutdown()

    def _suitable_count(self, batch_size: int) -> int:
        if not all(self._is_slow_once(batch_size) for _ in range(3)):  # a busy moment must not start processes
            return 1
        copies_that_fit = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
        return max(1, min(_LOADERS_WHEN_SLOW, int(copies_that_fit)))

    def _is_slow_once(self, batch_size: int) -> bool:
        length, began = self._data.length or 0, clock.now()
        with contextlib.suppress(GradwireError):  # a damaged sample is for the run to report or skip
            self._data.batch(range(max(0, length - batch_size), length), seed=0)
        return clock.now() - began >= _SLOW_SECONDS

    def _deliver(self, orders: list[Delivery]) -> None:
        began = clock.now()
        for peer, lease, ref in orders:
            try:
                packed, size = self._load(ref)
            except Exception as error:
                reason = str(error) if isinstance(error, GradwireError) else describe_exception(error)
                self._link.post(Unreadable(peer, lease, reason))
            else:
                is_quick, began = clock.now() - began < _QUICK_SECONDS, clock.now()
                sized = msgspec.structs.replace(lease, batch_bytes=size)
                self._link.send(peer, sized, [packed], lazily=is_quick and ref is not orders[-1][2])

    def _load(self, ref: BatchRef) -> Packed:
        if ref.indices is None:
            return pack_batch(ref.content)
        indices, seed = ref.indices.tolist(), load_seed(self._settings.seed, ref.epoch, ref.index)
        if self._count == 1 or not self._source.path:
            return pack_batch(self._data.batch(indices, seed if self._count == 1 else None))
        if (thread := threading.get_ident()) not in self._processes:
            self._processes[thread] = loky.ProcessPoolExecutor(
                1, initializer=loader_process.start, initargs=[os.getpid()], env=NO_RESTARTS
            )
        job = (str(self._source.path), tuple((self._settings.args or {}).items()), self._settings.seed)
        try:
            packed: Packed = self._processes[thread].submit(_load_in_process, job, indices, seed).result()
        except loky.BrokenProcessPool as error:
            del self._processes[thread]
            raise GradwireError(f"a loader process died: {error}") from None
        return packed


def _load_in_process(job: tuple[Any, ...], indices: list[int], seed: int) -> Packed:
    return pack_batch(loader_process.open_data(*job).batch(indices, seed))
