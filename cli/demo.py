"""The command `demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gradwire.cli.flags import given_settings, settings

_DEFAULTS = {"max_time": "30s", "val_every": "8s", "val_batches": 32}
_PROMPT = "def "


@click.command()
@settings("run", only=("workers", "max_time", "link", "out", "device", "log"))
def demo(**flags: Any) -> None:
    """Train a small language model for half a minute, on two workers."""
    import torch

    from gradwire.core.job.source import built_in_path, open_job
    from gradwire.core.text import printable
    from gradwire.launch import entry

    job = built_in_path("text")
    summary = entry.serve("run", job, _DEFAULTS | given_settings(flags))
    model = open_job(job).build({}).model().eval()
    model.load_state_dict(torch.load(Path(summary["folder"]) / "model.pt", weights_only=True))
    sample = printable(model.continue_text(_PROMPT, 240), keep_lines=True)
    print(f"\nThe model continues {_PROMPT!r}:\n{sample}")
