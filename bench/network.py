"""Hosts in network namespaces of their own, joined by a bridge, each behind a link that `tc tbf` shapes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    namespace: str | None = None  # None is this machine's loopback
    address: str = "127.0.0.1"

    def command(self, *words: object) -> list[str]:
        return [*(["ip", "netns", "exec", self.namespace] if self.namespace else []), *map(str, words)]

    def bytes_sent(self) -> int:
        """By the kernel's count."""
        listing = subprocess.check_output(self.command("ip", "-json", "-statistics", "link", "show", INTERFACE))
        return int(json.loads(listing)[0]["stats64"]["tx"]["bytes"])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def can_make_namespaces() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0 and bool(shutil.which("ip") and shutil.which("tc"))


@contextlib.contextmanager
def shaped_hosts(count: int, down_rate: float, up_rate: float) -> Iterator[list[Host]]:
    """Rates are in bytes a second. The hosts have no route to anywhere else."""
    switch = f"gradwire-{os.getpid()}-switch"
    hosts = [Host(f"gradwire-{os.getpid()}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        for index, host in enumerate(hosts):
            _run(f"ip -n {switch} link add port{index} type veth peer name {INTERFACE} netns {host.namespace}")
            _run(f"ip -n {switch} link set port{index} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _run(f"ip -n {host.namespace} link set {interface} up")
            for namespace, device, rate in ((switch, f"port{index}", down_rate), (host.namespace, INTERFACE, up_rate)):
                burst = max(8192, int(rate * 0.002))
                _run(
                    f"tc -n {namespace} qdisc add dev {device} root tbf rate {rate:.0f}bps burst {burst} latency 100ms"
                )
        yield hosts


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
