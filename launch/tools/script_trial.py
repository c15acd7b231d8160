"""`check` for a script: a few steps on two copies, and what they show would go wrong."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.source import script_source
from gradwire.core.records import EventDict
from gradwire.core.settings.address import Address
from gradwire.core.text import format_duration, printable
from gradwire.launch.placement import placed_workers
from gradwire.launch.startup import started_server
from gradwire.launch.tools.trial_copy import Seen
from gradwire.monitor.terminal import Terminal
from gradwire.server.storage.run_folder import RunFolder

_STEPS = 20  # of both copies; five of each show whether they read the same batches
_SHARED = "the same in both copies, so they share out each epoch"
_OWN = "each copy would train on all of its own: {}. Unless that is meant, seed the script before it makes its data"
_UNDIVIDED = "each copy would run the whole loop, which suits private data. For shared data, use run.batches(loader)"
_FAULTS = ("duplicates", "set_aside", "non_finite", "lost_site")


def try_script(script: Sequence[str], chosen: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Topics and findings. After the last, it raises UsageError if any of them would spoil a run."""
    summary, events, seen = _run(script, chosen)
    compared = {event["worker"]: event for event in events if event["event"] == "data"}
    is_shared = len(compared) == 2 and all(event["is_shared"] for event in compared.values())
    faults = [each["text"] for each in summary["findings"] if each["kind"] in _FAULTS]
    yield "model", f"{summary['weights']:,} trained weights, the same in both copies"
    if not summary["steps"]:
        faults.append("No optimizer stepped the model inside the block.")
    else:
        yield (
            "steps",
            f"{summary['steps']} on two copies, {format_duration(summary['compute_seconds'] / summary['steps'])} each",
        )
    reason = next((event["reason"] for event in compared.values() if not event["is_shared"]), "it differs")
    yield "data", _SHARED if is_shared else _OWN.format(reason) if compared else _UNDIVIDED
    if is_shared and seen.unfollowed:
        faults.append(
            f"{' and '.join(seen.unfollowed)} would count one copy's steps, and so never reach its end: give it to "
            "join(scheduler=...)."
        )
    yield (
        "length",
        f"{seen.length} steps" if seen.length else "not known, so no time left is shown: give join(steps=...)",
    )
    yield (
        "loss",
        "not seen: call run.report(loss)" if summary["loss"] is None else f"{summary['losses']['first']:.4g} at first",
    )
    yield from (("note", each["text"]) for each in summary["findings"] if each["kind"] == "unscaled")
    yield from (("fault", printable(text)) for text in faults)
    if faults:
        raise UsageError(f"{script[0]} is not ready to train on several machines")


def _run(script: Sequence[str], chosen: Mapping[str, Any]) -> tuple[dict[str, Any], list[EventDict], Seen]:
    source, events = script_source(script), list[EventDict]()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = stack.enter_context(contextlib.closing(RunFolder(str(scratch / "run"), source.name, False)))
        chosen = {**chosen, "workers": 2, "min_workers": 2, "steps": _STEPS, "restarts": 0}
        stack.enter_context(Terminal(chosen.get("log", "quiet")))
        server, _ = stack.enter_context(
            started_server(source, chosen, folder, Address("127.0.0.1", 0), print, is_open_to_others=False)
        )
        copy = ["-m", "gradwire.launch.tools.trial_copy", str(scratch / "seen"), *source.script]
        with placed_workers(server, source, chosen, False, copy) as crew:
            summary = server.run([events.append])
        if failure := crew.first_failure():
            raise failure
        seen = [msgspec.json.decode(path.read_bytes(), type=Seen) for path in scratch.glob("seen*.json")]
        if not seen:
            raise GradwireError(f"{script[0]} did not stay in its block to the end of the trial")
        return summary, events, _together(seen)


def _together(seen: Sequence[Seen]) -> Seen:
    """The faster copy may take nearly all of the steps, and the other has then seen too little."""
    return Seen(sorted({name for each in seen for name in each.unfollowed}), max(each.length for each in seen))
