"""The command `demo`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from gradwire.cli.flags import add_command, add_settings, given_settings

_DEFAULTS = {"max_time": "30s", "val_every": "8s", "val_batches": 32}
_PROMPT = "def "


def register(commands: Any) -> None:
    purpose = "train a small language model for half a minute on a server and two workers"
    parser = add_command(commands, "demo", purpose, _demo)
    add_settings(parser, "run", only=("workers", "max_time", "link", "out", "device", "log"))


def _demo(arguments: argparse.Namespace) -> None:
    import torch

    from gradwire.core.job.source import built_in_path, open_job
    from gradwire.core.text import printable
    from gradwire.launch import entry

    job = built_in_path("text")
    summary = entry.serve("run", job, _DEFAULTS | given_settings(arguments))
    model = open_job(job).build({}).model().eval()
    model.load_state_dict(torch.load(Path(summary["folder"]) / "model.pt", weights_only=True))
    sample = printable(model.continue_text(_PROMPT, 240), keep_lines=True)
    print(f"\nThe model continues {_PROMPT!r}:\n{sample}")
