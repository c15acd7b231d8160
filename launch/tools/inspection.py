"""`status` and `report`: looking at a run from outside."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.records import Snapshot
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.core.text import format_duration
from gradwire.monitor.comparison import differences
from gradwire.monitor.figures import Rows
from gradwire.monitor.page import render_page
from gradwire.protocol import messages
from gradwire.protocol.endpoint import Opened, Received
from gradwire.protocol.sockets.dialer import Dialer
from gradwire.protocol.tokens import Token
from gradwire.server.stats.replay import load_snapshot
from gradwire.server.storage.manifest import Manifest
from gradwire.server.storage.run_folder import read_summary


def ask_server(settings: Settings) -> Snapshot:
    address, token = Address.parse(settings.server), Token.read(settings.token) if settings.token else None
    deadline = time.monotonic() + settings.timeout
    with contextlib.closing(Dialer(address, settings.timeout, token)) as link:
        link.start()
        while (event := link.next_event(deadline - time.monotonic())) is not None:
            match event:
                case Opened():
                    link.obstacle = "it is connected, but busy"
                    link.send(event.peer, messages.Ask())
                case Received(message=messages.Status()):
                    link.drop(event.peer, "it has its answer")
                    try:
                        return msgspec.msgpack.decode(event.body, type=Snapshot)
                    except msgspec.DecodeError as error:
                        raise GradwireError(f"cannot read the answer of {address}: {error}") from None
                case Exception():
                    raise event
        raise GradwireError(f"no answer from {address} in {format_duration(settings.timeout)}: {link.obstacle}")


def write_report(folders: Sequence[Path], out: Path | None) -> tuple[Path, Rows]:
    """The page's path, and what differs between several runs. The PNGs lie beside the page."""
    from gradwire.monitor.plots import draw_plots

    names = [folder.resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = {label: load_snapshot(folder) for label, folder in zip(labels, folders, strict=True)}
    settings = {label: _settings_of(folder) for label, folder in zip(labels, folders, strict=True)}
    differing = differences(runs, settings) if len(runs) > 1 else []
    plots, out = draw_plots(runs), out or folders[0] / ("report" if len(runs) == 1 else "comparison")
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, png in plots.items():
            (out / f"{name}.png").write_bytes(png)
        (out / "report.html").write_text(render_page(runs, plots, differences=differing), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the report into {out}: {error.strerror}; name another with --out") from None
    return out / "report.html", differing


def _settings_of(folder: Path) -> dict[str, Any]:
    """A report takes no more than the run's metrics, which may have been copied by themselves."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / "run.json").read_bytes(), type=Manifest).settings
    return dict((read_summary(folder) or {}).get("settings", {}))
