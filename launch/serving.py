"""`serve` and `run`: a server, its displays and, for `run`, its workers."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gradwire.core.errors import UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.records import Snapshot
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.launch.commands import invite_command, resume_command, ways_to_join
from gradwire.launch.placement import default_address, placed_workers
from gradwire.launch.processes.interrupts import stop_with_parent, stopping_on_signal
from gradwire.launch.startup import started_server
from gradwire.monitor.terminal import Terminal
from gradwire.server.preparation import check_settings, with_remembered
from gradwire.server.server import Server
from gradwire.server.storage.keys import token_path
from gradwire.server.storage.run_folder import RunFolder, read_summary

log = logging.getLogger(__name__)

_AGAIN = "does not wait for what the workers have not sent, and the model then lacks it"


def serve(command: str, source: JobSource, given: Mapping[str, Any], script: Sequence[str] = ()) -> dict[str, Any]:
    """`command` is "serve" or "run". With a script and its arguments, "run" is `launch`."""
    if command == "run" and source.path is None and not script:
        raise UsageError("`run` starts processes, so it takes a job file or a built-in name, not a Job")
    folder = RunFolder(given.get("out"), source.name, given.get("resume", False))
    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        chosen = with_remembered(folder, given)
        if command == "run":
            chosen.setdefault("min_workers", Settings(**chosen).workers)
        settings = Settings(**chosen)
        check_settings(settings)
        terminal = stack.enter_context(Terminal(settings.log))
        if summary := _finished_summary(folder, chosen):
            terminal.say(
                f"The run in {folder.path} is already complete. A larger --epochs, --steps or --max-time extends it."
            )
            terminal.show_result(msgspec.convert(summary, Snapshot))
            return summary
        is_open_to_others = command == "serve" or "bind" in chosen
        address = Address.parse(settings.bind) if is_open_to_others else default_address(settings)
        starting = started_server(source, chosen, folder, address, terminal.say, is_open_to_others=is_open_to_others)
        server, callbacks = stack.enter_context(starting)
        stack.enter_context(stopping_on_signal(server.stop, _AGAIN, server.skip_flush))
        stop_with_parent(server.stop)
        log.info("run folder: %s", folder.path)
        if is_open_to_others:
            _invite(terminal, server, source, folder)
        elif not server.keys or server.keys.is_own:
            log.info("for its figures: gradwire status --server %s", server.address)
        try:
            with contextlib.ExitStack() as running:
                if command == "run":
                    running.enter_context(placed_workers(server, source, chosen, is_open_to_others, script))
                running.enter_context(terminal.following(lambda: server.snapshot, settings.plain))
                return server.run(callbacks)
        finally:
            resume = resume_command(command, source.argument, folder.path, given, chosen, script)
            _sign_off(terminal, server, settings, resume, folder)


def _finished_summary(folder: RunFolder, chosen: Mapping[str, Any]) -> dict[str, Any] | None:
    summary = read_summary(folder.path) if folder.manifest else None
    if summary is None or summary.get("status") != "completed":
        return None
    has_same_limits = all(
        summary["settings"].get(limit) == chosen.get(limit) for limit in ("epochs", "steps", "max_time")
    )
    return summary if has_same_limits else None


def _invite(terminal: Terminal, server: Server, source: JobSource, folder: RunFolder) -> None:
    token = None
    if server.keys is None:
        log.warning("--insecure: anyone who can reach %s can read the data and change the model", server.address)
    elif not server.keys.is_own:  # output that is not a terminal ends up in logs
        token = server.keys.token.text() if terminal.is_interactive else str(token_path(folder.path).resolve())
    terminal.say(f"Listening on {server.address}. {ways_to_join(source, server.address, token, server.bundle)}")
    if server.keys and server.keys.is_own:
        terminal.say(f"Other users, and workers behind a tunnel, need a token:\n  {invite_command(folder.path)}")


def _sign_off(terminal: Terminal, server: Server, settings: Settings, resume: str, folder: RunFolder) -> None:
    snapshot = server.snapshot
    has_result = snapshot.status in ("completed", "stopped") or (snapshot.status == "failed" and snapshot.rounds)
    if not has_result:
        return
    terminal.show_result(snapshot)
    if server.model_path is None or server.model_path.parent != folder.path:
        return  # the error says what became of the weights
    terminal.say(f"Saved in {folder.path}")
    if snapshot.status != "completed":
        terminal.say(f"Resume with:\n  {resume}")
    elif settings.max_time and snapshot.epochs < (settings.epochs or float("inf")) - 1e-6:
        terminal.say(f"Train for longer with:\n  {resume} --max-time {2 * settings.max_time:g}s")
