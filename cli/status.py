"""The command `status`."""

from __future__ import annotations

import json
from typing import Any

import click

from gradwire.cli.flags import given_settings, settings

_PATIENCE_SECONDS = 10.0


@click.command()
@settings("work", only=("server", "token"))
@click.option("--timeout", metavar="TIME", help=f"how long to wait (default: {_PATIENCE_SECONDS:g}s)")
@click.option("--json", "as_json", is_flag=True, help="print the whole snapshot as JSON")
def status(as_json: bool, **flags: Any) -> None:
    """Show the state of a running server."""
    import msgspec

    from gradwire.core.settings.config import gather_settings
    from gradwire.core.settings.declared import Settings
    from gradwire.launch.tools.inspection import ask_server
    from gradwire.monitor.terminal import Terminal

    chosen = gather_settings("work", {"timeout": _PATIENCE_SECONDS} | given_settings(flags))
    snapshot = ask_server(Settings(**chosen))
    if as_json:  # msgspec makes it strict, and json makes it ASCII, which is safe on any terminal
        print(json.dumps(msgspec.json.decode(msgspec.json.encode(snapshot))))
    else:
        Terminal("normal").show_status(snapshot)
