"""Joining a Ray cluster, or starting one for a run, and asking what it has."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import ray

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.settings.address import Address, names_loopback
from gradwire.core.settings.declared import Settings
from gradwire.launch.ray import internals

_ANSWER_SECONDS = 5.0
_OBJECT_STORE_BYTES = 80 * 2**20  # about Ray's least; only lines of output pass through it


@contextlib.contextmanager
def connected(address: str | None, runtime_environment: Mapping[str, Any]) -> Iterator[None]:
    if ray.is_initialized():
        raise UsageError("--on ray makes its own connection, to ship the job's folder: call ray.shutdown() first")
    found = _find_cluster(address)
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if found is None:
            stack.enter_context(internals.confined_to_this_machine())
            options |= {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        stack.callback(ray.shutdown)
        try:
            ray.init(found or "local", runtime_env=dict(runtime_environment), **options)
        except Exception as error:
            raise GradwireError(f"cannot {f'use Ray at {found}' if found else 'start Ray'}: {error}") from error
        yield


def host_for_other_nodes() -> str | None:
    """This machine's address in the cluster, or None if every node is on this machine."""
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    hosts = {node["NodeManagerAddress"] for node in _nodes()}
    if all(host in own or names_loopback(host) for host in hosts):
        return None
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def check_resources(settings: Settings) -> None:
    """Ray would queue a worker that can never fit, and the run would wait for it without a word."""
    asked = {"CPU": settings.worker_cpus, "GPU": settings.worker_gpus}
    for kind, amount in asked.items():
        if amount > 1 and amount % 1:
            raise UsageError(f"--worker-{kind.lower()}s {amount:g}: Ray takes a whole number, or a fraction below 1")
    if not settings.worker_gpus and settings.device.startswith("cuda"):
        raise UsageError(f"--device {settings.device} on Ray needs --worker-gpus")
    nodes = [node["Resources"] for node in _nodes()]
    room = sum(min(_room(node.get(kind, 0), amount) for kind, amount in asked.items()) for node in nodes)
    if room < min(settings.workers, settings.min_workers or settings.workers):
        cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in asked)
        raise UsageError(
            f"the Ray cluster has room for {room:g} of {settings.workers} workers with {settings.worker_cpus:g} CPUs "
            f"and {settings.worker_gpus:g} GPUs each (it has {cpus:g} CPUs and {gpus:g} GPUs in all); "
            "lower --workers, --worker-cpus or --worker-gpus"
        )


def _find_cluster(address: str | None) -> str | None:
    """HOST:PORT of a cluster that answers, or None if a new one is to be started."""
    found = os.environ.get("RAY_ADDRESS") or address if address in (None, "auto") else address
    if found in (None, "auto"):
        found = internals.running_cluster(found)
    if found is None or found == "local":
        return None
    if "://" in found or not found.rpartition(":")[2].isdigit():
        raise UsageError(f"Ray's address {found!r}: run this on a node of the cluster, and give its head as HOST:PORT")
    head = Address.parse(found)
    try:
        socket.create_connection((head.host, head.port), _ANSWER_SECONDS).close()  # Ray would retry for minutes
    except OSError as error:
        raise UsageError(f"no Ray cluster at {found}: {error.strerror or error}") from None
    return found


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _room(present: float, asked: float) -> float:
    return math.floor(present / asked + 1e-9) if asked else math.inf
