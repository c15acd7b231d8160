"""The peak memory of a server and its workers, and their bytes: for full training, and on a frozen base.

Growth is the peak resident size beyond that of the same run with a model of 65,536 weights. In full training one
worker joins late, and a checkpoint is written every few seconds.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

SCRIPT = str(Path(__file__).with_name("memory_script.py"))
SMALL = 2**16
TRAFFIC = ("model_bytes_up", "model_bytes_down", "pull_bytes", "data_bytes", "control_bytes")


@dataclass(frozen=True)
class Case:
    weights: int
    frozen: int = 0
    is_mapped: bool = False
    has_late_worker: bool = False  # the other runs are over before one has started


CASES = {
    "full": Case(10**8, has_late_worker=True),
    "base": Case(2**17, 92_300_000),
    "base-x10": Case(2**17, 923_000_000, is_mapped=True),
}


def peak_of(process: subprocess.Popen[bytes], earlier: int) -> int:
    """Linux keeps the highest resident size of a process."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return earlier


def unmapped_of(process: subprocess.Popen[bytes], earlier: int) -> int:
    """The same without pages of files, which the system drops when it needs them. It is only as good as the polling."""
    with contextlib.suppress(OSError, IndexError):
        now = Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]
        return max(earlier, 1024 * int(now))
    return earlier


def measure(case: Case, is_job: bool, workers: int, steps: int, flags: list[str], trace: bool) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        run, mapped = Path(scratch, "run"), Path(scratch, "base")
        if case.is_mapped:
            torch.from_file(str(mapped), shared=True, size=case.frozen).normal_()
        given = {
            "weights": case.weights,
            "frozen": case.frozen,
            "steps": steps,
            "mapped": mapped if case.is_mapped else "",
        }
        with socket.create_server(("127.0.0.1", 0)) as spare:
            address = f"127.0.0.1:{spare.getsockname()[1]}"

        def start(*words: object) -> subprocess.Popen[bytes]:
            variables = os.environ | {"GRADWIRE_SERVER": address, "OMP_NUM_THREADS": "1"}
            output = None if trace else subprocess.DEVNULL
            process = subprocess.Popen([sys.executable, *map(str, words)], stdout=output, stderr=output, env=variables)
            stack.callback(process.kill)
            return process

        job = [SCRIPT, *(f"--arg={name}={value}" for name, value in given.items())] * is_job
        work = ["-m", "gradwire", "work", SCRIPT, "--server", address] if is_job else [SCRIPT, *given.values()]
        early = workers - case.has_late_worker
        options = ["--out", run, "--checkpoint-every", "8s", "--min-workers", early, "--timeout", "5m", *flags]
        processes = [start("-m", "gradwire", "serve", *job, "--bind", address, *options)]
        processes += [start(*work) for _ in range(early)]
        peaks, told, unmapped = [0] * (workers + 1), (0, 0), 0
        while processes[0].poll() is None:
            events = run / "metrics.jsonl"
            if len(processes) == workers and events.exists() and '"event":"round"' in events.read_text():
                processes.append(start(*work))
            peaks = [*map(peak_of, processes, peaks), *peaks[len(processes) :]]
            unmapped = unmapped_of(processes[0], unmapped)
            if trace and (now := (peaks[0] // 10**8, max(peaks[1:]) // (2 * 10**8))) != told:
                print(
                    f"peaks: {peaks[0] / 1e6:.0f} MB in the server, {max(peaks[1:]) / 1e6:.0f} MB in a worker",
                    flush=True,
                )
                told = now
            time.sleep(0.05)
        summary = json.loads((run / "summary.json").read_text())
        assert summary["status"] == "completed", summary["error"]
        sent = sum(summary[name] for name in TRAFFIC)
        memory = {"server": peaks[0], "unmapped": unmapped, "worker": max(peaks[1:])}
        return memory | {"sent": sent, "joined": len(summary["workers"])}


def alone(case: Case, steps: int) -> int:
    """The peak of the script with no server."""
    words = [sys.executable, SCRIPT, str(case.weights), str(case.frozen), str(steps)]
    with subprocess.Popen(words, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        peak = 0
        while process.poll() is None:
            peak = peak_of(process, peak)
            time.sleep(0.05)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kinds", nargs="+", choices=["script", "job"], default=["script", "job"])
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--trace", action="store_true", help="show the processes' output, and each new peak")
    args, flags = parser.parse_known_args()
    print("case | kind | workers | server | without mapped files | worker, beyond training alone | sent, MB")
    for kind in args.kinds:
        empty = measure(Case(SMALL), kind == "job", 2, args.steps, flags, False)
        for name in args.cases:
            case = CASES[name]
            found = measure(case, kind == "job", args.workers, args.steps, flags, args.trace)
            own_steps = args.steps // args.workers
            plain = 0 if case.is_mapped else alone(case, own_steps) - alone(Case(SMALL), own_steps)
            grown = [found[key] - empty[key] - plain * (key == "worker") for key in ("server", "unmapped", "worker")]
            cells = [f"{each / 1e6:.0f} MB, {each / 4 / (case.weights + case.frozen):.2f} copies" for each in grown]
            print(name, kind, found["joined"], *cells, f"{found['sent'] / 1e6:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
