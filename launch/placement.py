"""Where the workers of `run` go, and what they are told. Ray is an extra, so it is imported only when asked for."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradwire.core.errors import UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import DECLARED, WORKER, Settings
from gradwire.core.settings.values import link_figures
from gradwire.core.tensors.devices import usable_cores
from gradwire.launch.crew import Crew
from gradwire.launch.friends.commands import from_this_machine
from gradwire.launch.processes.children import start_child
from gradwire.launch.processes.pool import Pool
from gradwire.launch.ray.shipping import runtime_environment, shipped_argument, withheld_from_ray
from gradwire.launch.scripts import start_script
from gradwire.launch.shaper import Shaper
from gradwire.server.server import Server

_PASSED_ON = {name for name, it in DECLARED.items() if it.commands == WORKER} | {"device", "threads", "timeout"}
_ONLY_ON_RAY = ("address", "worker_cpus", "worker_gpus")
_RESTARTS_OF_SCRIPTS = 3  # of one that was killed; its own error would only repeat
_RESTARTS_ON_RAY = 5  # shared clusters take nodes away as a matter of course


@contextlib.contextmanager
def scheduler(source: JobSource, chosen: Mapping[str, Any], config: str | None) -> Iterator[None]:
    """Connects to whatever places the workers. The other functions here need it open."""
    if chosen.get("on") != "ray":
        for name in (name for name in _ONLY_ON_RAY if name in chosen):
            hint = "; the server's own address is --bind" if name == "address" else ""
            raise UsageError(f"{DECLARED[name].flag} applies to --on ray{hint}")
        yield
        return
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--on ray needs Ray: in gradwire's folder, run pip install '.[ray]'")
    from gradwire.launch.ray import cluster as ray_cluster

    may_hold_token = [str(name) for name in (chosen.get("token"), config) if name]
    with ray_cluster.connected(chosen.get("address"), runtime_environment(source, Settings(**chosen), may_hold_token)):
        yield


def default_address(settings: Settings) -> Address:
    """Where `run` listens when --bind is not given."""
    return Address(_host_for_other_nodes(settings) or "127.0.0.1", 0)


@contextlib.contextmanager
def placed_workers(
    server: Server, source: JobSource, chosen: Mapping[str, Any], others_may_join: bool, script: Sequence[str] = ()
) -> Iterator[Crew]:
    """With a `script` and its arguments, that is each worker. It may go on after its loop, and is waited for."""
    settings = Settings(**chosen)
    crew = Crew(server, settings, others_may_join, bool(script))
    with contextlib.ExitStack() as stack:
        address = _address_to_dial(server.address, settings)
        if settings.link:
            address = stack.enter_context(contextlib.closing(Shaper(address, *link_figures(settings.link)))).address
        shared = {name: value for name, value in chosen.items() if name in _PASSED_ON}
        shared |= {"server": str(address), "log": "quiet", "token": _token_for_workers(server, settings)}
        workers = [{**shared, "name": f"worker-{number}"} for number in range(1, settings.workers + 1)]
        if settings.on == "ray":
            from gradwire.launch.ray.workers import RayWorker

            on_ray = functools.partial(
                RayWorker, shipped_argument(source), withheld_from_ray(source, settings), settings
            )
            pool = Pool(on_ray, workers, chosen.get("restarts", _RESTARTS_ON_RAY), crew.on_lost)
        elif script:
            told = [{**each, "index": index} for index, each in enumerate(_sharing_this_machine(workers))]
            restarts = chosen.get("restarts", _RESTARTS_OF_SCRIPTS)
            pool = Pool(functools.partial(start_script, script), told, restarts, crew.on_lost, "restarts" not in chosen)
        else:
            here = functools.partial(start_child, "work", source.argument, capture=True)
            pool = Pool(here, _sharing_this_machine(workers), settings.restarts, crew.on_lost)
        stack.callback(pool.close)
        yield crew
        if script and server.has_started:
            pool.wait()
            crew.raise_late_error()


def _token_for_workers(server: Server, settings: Settings) -> str | None:
    """The user's secret outlasts the run, so it does not pass through Ray. Their workers there read it themselves."""
    if server.keys is None or (server.keys.is_own and settings.on == "ray"):
        return None
    return server.keys.token.text()


def _sharing_this_machine(workers: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """The workers' settings, with the cores and GPUs dealt out among them."""
    threads = max(1, usable_cores() // len(workers))
    for index, chosen in enumerate(workers):
        has_gpu = chosen.get("device", "auto") in ("auto", "cuda") and torch.cuda.is_available()
        device = {"device": f"cuda:{index % torch.cuda.device_count()}"} if has_gpu else {}
        yield {"threads": threads, **chosen, **device}


def _address_to_dial(bound: Address, settings: Settings) -> Address:
    host = _host_for_other_nodes(settings)
    if host is None:
        return from_this_machine(bound)
    if bound.is_loopback():
        raise UsageError(f"the other nodes of the Ray cluster cannot reach {bound}: drop --bind, or bind to {host}")
    return Address(host, bound.port) if bound.is_wildcard else bound


def _host_for_other_nodes(settings: Settings) -> str | None:
    """None if all workers will be on this machine. Raises if they cannot be placed at all."""
    if settings.on != "ray":
        return None
    from gradwire.launch.ray import cluster as ray_cluster

    ray_cluster.check_resources(settings)
    host = ray_cluster.host_for_other_nodes()
    if host and settings.link:
        raise UsageError("--link imitates a network on this machine, and the Ray cluster has nodes on others")
    return host
