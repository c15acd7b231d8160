"""What many workers, or a large model, cost one real server in `local` mode. About three minutes.

workers   8, 32 and 128 clients
payload   pushes and updates of as many values against a model ten times as large
size      12 M and 120 M weights with 2 and 8 clients; needs about 10 GB of memory and 4 GB of disk

A client "computes" a batch in a fixed time, so a round that takes longer than its pace was held up by the server,
or by the clients' one thread: see their CPU share. "CPU per push" is all of the server's CPU time but that of closing
rounds, so it includes the push's 8 batches, reports and update; "decoding" is the part spent on the payload itself.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from gradwire.compression.registry import parse_codec
from gradwire.core.model.fragments import Fragments, fragment_count
from gradwire.core.model.layout import Layout
from load_clients import Model, Swarm, connected
from load_server import make_job
from network import free_port
from output import markdown, parser_for, save

LOCAL_STEPS = 8
WARM_ROUNDS = 3
LEAST_ROUNDS = 3
PAYLOAD_POOL_WEIGHTS = 10**7  # small models get several payloads, so that they do not all hit the same cache lines
PATIENCE_SECONDS = 300
PARTS = ("workers", "payload", "size")


@dataclass(frozen=True)
class Case:
    part: str
    clients: int
    weights: int
    up: float = 0.05
    down: float = 0.1
    step_seconds: float = 0.2


def cases(options: Any) -> list[Case]:
    by_workers = [Case("workers", clients, options.weights, step_seconds=options.step) for clients in options.clients]
    usual = by_workers[len(by_workers) // 2]
    larger = replace(usual, part="payload", weights=10 * usual.weights, up=usual.up / 10, down=usual.down / 10)
    by_payload = [larger] if "workers" in options.parts else [replace(usual, part="payload"), larger]
    by_size = [Case("size", clients, weights, step_seconds=0.05) for weights in options.sizes for clients in (2, 8)]
    return [case for case in by_workers + by_payload + by_size if case.part in options.parts]


def model_for(case: Case) -> Model:
    layout, codec = Layout(make_job(case.weights).model()), parse_codec(f"topk:{case.up:g}")
    generator = torch.Generator().manual_seed(0)
    count = min(8, max(1, PAYLOAD_POOL_WEIGHTS // case.weights))
    changes = (torch.randn(layout.size, generator=generator).mul_(1e-3) for _ in range(count))
    parts = Fragments(layout.shapes).parts
    payloads = [[codec.encode(change[part.span], part.shapes) for part in parts] for change in changes]
    remainders = (torch.randn(part.size, generator=generator).mul_(1e-3) for part in parts)
    last = [parse_codec("int8").encode(each, part.shapes) for each, part in zip(remainders, parts, strict=True)]
    return Model(layout.fingerprint, layout.frozen_digest(), payloads, last)


def server_settings(case: Case, address: str, folder: str) -> dict[str, Any]:
    plan = {"mode": "local", "local_steps": LOCAL_STEPS, "up": f"topk:{case.up:g}", "down": f"topk:{case.down:g}"}
    place = {"bind": address, "out": str(Path(folder, "run")), "device": "cpu", "threads": 1, "log": "quiet"}
    return {"weights": case.weights, "min_workers": case.clients, "max_time": "1h", **plan, **place}


def drive(swarm: Swarm, server: subprocess.Popen[bytes], seconds: float, case: Case) -> tuple[int, float]:
    """Warm up, keep going for `seconds`, then stop the run. Gives the steady rounds and the clients' CPU share."""
    planned = seconds + (WARM_ROUNDS + LEAST_ROUNDS + 1) * LOCAL_STEPS * case.step_seconds
    deadline, fragments = time.monotonic() + PATIENCE_SECONDS + planned, fragment_count(case.weights)

    def until(condition: Any) -> None:
        while not condition():
            if server.poll() or time.monotonic() > deadline:
                raise RuntimeError(f"the server failed or hangs (exit code {server.poll()})")
            swarm.turn()

    def rounds() -> int:
        return max(client.version for client in swarm.clients) // fragments

    until(lambda: rounds() >= WARM_ROUNDS)
    began, cpu = time.monotonic(), time.process_time()
    until(lambda: time.monotonic() - began >= seconds and rounds() >= WARM_ROUNDS + LEAST_ROUNDS)
    steady, share = rounds() - WARM_ROUNDS, (time.process_time() - cpu) / (time.monotonic() - began)
    server.terminate()
    until(lambda: server.poll() is not None or all(client.has_ended for client in swarm.clients))
    return steady, share


def measure(case: Case, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        address, path = f"127.0.0.1:{free_port()}", Path(folder, "readings.json")
        script, settings = Path(__file__).with_name("load_server.py"), server_settings(case, address, folder)
        with subprocess.Popen(
            [sys.executable, script, path, json.dumps(settings)], stdout=subprocess.DEVNULL
        ) as server:
            try:
                model = model_for(case)
                with connected(address, case.clients, model, case.step_seconds) as swarm:
                    rounds, client_share = drive(swarm, server, seconds, case)
                server.wait(PATIENCE_SECONDS)
            finally:
                server.kill()
        readings = json.loads(path.read_text())
    return {
        **asdict(case),
        **figures(readings, rounds, 4 * case.weights),
        "payload_bytes": sum(map(len, next(model.payloads))),
        "client_cpu_share": client_share,
        "restarts": sum(client.restarts for client in swarm.clients),
        "readings": readings,
    }


def figures(readings: dict[str, Any], rounds: int, model_bytes: int) -> dict[str, float | None]:
    steady = readings["rounds"][WARM_ROUNDS - 1 : WARM_ROUNDS + rounds]
    names = ("seconds", "cpu_seconds", "pushes", "payload_seconds", "closing_seconds")
    spent = {name: steady[-1][name] - steady[0][name] for name in names}
    resident, bare = max(reading["resident_bytes"] for reading in steady), readings["bare"]["resident_bytes"]

    def copies(size: int | None) -> float | None:
        return None if size is None else (size - bare) / model_bytes

    return {
        "rounds": rounds,
        "pushes_per_round": spent["pushes"] / rounds,
        "round_seconds": spent["seconds"] / rounds,
        "server_cpu_share": spent["cpu_seconds"] / spent["seconds"],
        "all_cpu_ms_per_push": 1000 * spent["cpu_seconds"] / spent["pushes"],
        "cpu_ms_per_push": 1000 * (spent["cpu_seconds"] - spent["closing_seconds"]) / spent["pushes"],
        "decoding_ms_per_push": 1000 * spent["payload_seconds"] / spent["pushes"],
        "closing_ms_per_round": 1000 * spent["closing_seconds"] / rounds,
        "bare_mb": bare / 1e6,
        "steady_mb_above_bare": (resident - bare) / 1e6,
        "steady_copies": copies(resident),
        "peak_copies": copies(steady[-1]["peak_bytes"]),
        "peak_copies_with_checkpoint": copies(readings["end"]["peak_bytes"]),
    }


def table(results: list[dict[str, Any]]) -> str:
    def copies(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}"

    rows = [
        {
            "Part": r["part"],
            "Clients": r["clients"],
            "Weights": f"{r['weights'] / 1e6:g} M",
            "Push, KB": f"{r['payload_bytes'] / 1e3:.0f}",
            "Pushes a round": f"{r['pushes_per_round']:.1f}",
            "CPU per push, ms": f"{r['cpu_ms_per_push']:.2f}",
            "of it decoding": f"{r['decoding_ms_per_push']:.2f}",
            "Closing a round, ms": f"{r['closing_ms_per_round']:.0f}",
            "Round (pace), s": f"{r['round_seconds']:.2f} ({LOCAL_STEPS * r['step_seconds']:g})",
            "Server CPU": f"{r['server_cpu_share']:.0%}",
            "Clients' CPU": f"{r['client_cpu_share']:.0%}",
            "Memory above bare, MB": f"{r['steady_mb_above_bare']:.0f}",
            "Copies: steady": copies(r["steady_copies"]),
            "peak": copies(r["peak_copies"]),
            "with the flush and a checkpoint": copies(r["peak_copies_with_checkpoint"]),
        }
        for r in results
    ]
    return markdown(list(rows[0]), [list(row.values()) for row in rows])


def plot(results: list[dict[str, Any]]) -> Figure:
    measures = {
        "cpu_ms_per_push": "server CPU per push, ms",
        "round_seconds": "round, s",
        "steady_mb_above_bare": "memory above bare, MB",
    }
    names = [f"{r['clients']} clients, {r['weights'] / 1e6:g} M weights" for r in results]
    figure = Figure(figsize=(11, 1.5 + 0.3 * len(results)), layout="constrained")
    for axes, (measure, label) in zip(figure.subplots(1, 3, sharey=True), measures.items(), strict=True):
        axes.barh(names, [r[measure] for r in results])
        axes.set_xlabel(label)
    return figure


def main() -> None:
    parser = parser_for("load", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--clients", nargs="+", type=int, default=[8, 32, 128])
    parser.add_argument("--weights", type=int, default=10**6, help="of the model in `workers` and `payload`")
    parser.add_argument("--step", type=float, default=Case.step_seconds, help="seconds, in `workers` and `payload`")
    parser.add_argument("--sizes", nargs="+", type=int, default=[12 * 10**6, 120 * 10**6], help="weights, in `size`")
    parser.add_argument("--seconds", type=float, default=8.0, help="of steady state in each case")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = []
    for case in cases(options):
        print(f"{case.part}: {case.clients} clients, {case.weights:,} weights", flush=True)
        results.append(measure(case, options.seconds))
        save(options.out, "load", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
