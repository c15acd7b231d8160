"""examples/trainer_lora.py on a language model of real size: alone, and as two workers on a thin link.

A machine is one thread. Times count from the command's start, so they include loading the model. Where there
is a GPU, a copy's peak is that of its memory there.
"""

import argparse
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from memory import TRAFFIC, peak_of
from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLE = Path(__file__).parents[1] / "examples" / "trainer_lora.py"
AS_A_COPY = "--as-a-copy"


def be_a_copy(words: list[str]) -> None:
    """Runs the example, and leaves its figures in the working folder."""
    steps: list[float] = []
    register_optimizer_step_post_hook(lambda *_: steps.append(time.time()))
    before, after = runpy.run_path(str(EXAMPLE))["main"](words)
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host
    figures = {"first": steps[0], "last": steps[-1], "before": before, "after": after, "peak": peak}
    Path(f"copy-{os.getpid()}.json").write_text(json.dumps(figures))


def measure(words: list[str], steps: int, workers: int, link: str) -> list[str]:
    """With no workers, the script runs alone."""
    script = [__file__, AS_A_COPY, *words, "--steps", str(steps)]
    launch = ["-m", "gradwire", "launch", script[0], "--workers", str(workers), "--threads", "1", "--link", link]
    words = [*launch, "--out", "run", "--", *script[1:]] if workers else script
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("wb") as log:
        started, server = time.time(), 0
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen([sys.executable, *words], cwd=scratch, env=variables, stdout=log, stderr=log) as process:
            while process.poll() is None:
                server = peak_of(process, server)
                time.sleep(0.2)
        ended = time.time()
        assert not process.returncode, Path(scratch, "log").read_text()[-4000:]
        copies = [json.loads(path.read_text()) for path in Path(scratch).glob("copy-*.json")]
        first, last, peak = (max(copy[name] for copy in copies) for name in ("first", "last", "peak"))
        cells = [f"{moment - started:.0f}" for moment in (first, last, ended)]
        cells += [f"{copies[0]['before']:.3f}", f"{copies[0]['after']:.3f}", f"{peak / 1e6:.0f}"]
        if workers:
            summary = json.loads(Path(scratch, "run", "summary.json").read_text())
            assert summary["status"] == "completed", summary["error"]
            sent = sum(summary[name] for name in TRAFFIC)
            cells += [f"{server / 1e6:.0f}", f"{sent / 1e6:.1f}", summary["plan"]]
        return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--link", default="5mbit")
    parser.add_argument("--alone", type=int, nargs="*", default=[20, 40], help="the steps of each run alone")
    parser.add_argument("--together", type=int, nargs="*", default=[40], help="those of each run of two workers")
    args, flags = parser.parse_known_args()  # the others are the example's
    print("workers | steps | first step, s | last, s | end, s | loss before | after | copy, MB | server, MB | sent, MB")
    for workers, lengths in ((2, args.together), (0, args.alone)):
        for steps in lengths:
            print(
                workers or "alone",
                steps,
                *measure(["--model", args.model, *flags], steps, workers, args.link),
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    be_a_copy(sys.argv[2:]) if sys.argv[1:2] == [AS_A_COPY] else main()
