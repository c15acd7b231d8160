"""All that gradwire takes from Ray's private modules, which any release of Ray may change."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import ray

from gradwire.core.errors import UsageError

NEWEST_KNOWN = (2, 61)  # setup.cfg has the same bound, but a cluster's machines often bring a Ray of their own


def running_cluster(address: str | None) -> str | None:
    """The address of the cluster that `ray start` made on this machine. With "auto", there must be one."""
    _check_release()
    from ray._private import services

    try:
        found: str | None = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    except ConnectionError:
        raise UsageError("--address auto: no Ray cluster is running on this machine") from None
    return found


@contextlib.contextmanager
def confined_to_this_machine() -> Iterator[None]:
    """Left alone, a new Ray listens on the network, and its API server probes for a cloud's metadata.

    Ray has no switch for the probe, which it makes even with usage reporting off. No API server is needed here.
    """
    _check_release()
    from ray._private import ray_constants
    from ray._private.node import Node

    node: Any = Node
    variables = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    before = ray_constants.ENABLE_RAY_CLUSTER, node.start_api_server
    os.environ.update(variables)  # for Ray's own processes
    ray_constants.ENABLE_RAY_CLUSTER, node.start_api_server = False, lambda *_, **__: None
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, node.start_api_server = before
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)


def _check_release() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) > NEWEST_KNOWN:
        newest = ".".join(map(str, NEWEST_KNOWN))
        raise UsageError(
            f"gradwire can find or start Ray up to {newest}, and this is Ray {ray.__version__}: "
            f"give a running cluster as --address HOST:PORT, or install ray=={newest}.*"
        )
