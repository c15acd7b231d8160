"""`serve` and `run`: a server, its displays and, for `run`, its workers."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gradwire.core.errors import UsageError
from gradwire.core.job.bundle import Bundle
from gradwire.core.job.source import JobSource
from gradwire.core.records import Snapshot
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.core.text import command_line
from gradwire.launch.blocks import block_folder, is_called, unfinished_block
from gradwire.launch.crew import Crew
from gradwire.launch.friends.commands import invite_command, resume_command, ways_to_join
from gradwire.launch.placement import default_address, placed_workers
from gradwire.launch.processes.interrupts import stop_with_parent, stopping_on_signal
from gradwire.launch.startup import script_to_send, started_server
from gradwire.monitor.terminal import Terminal
from gradwire.server.run.choices import check_settings, with_remembered
from gradwire.server.server import Server
from gradwire.server.stats.callbacks import Callback
from gradwire.server.storage.keys import token_path
from gradwire.server.storage.run_folder import RunFolder, read_summary

log = logging.getLogger(__name__)

_NEXT_BLOCK_SECONDS = 5.0
_AGAIN = "does not wait for what the workers have not sent, and the model then lacks it"


def serve(command: str, source: JobSource, given: Mapping[str, Any]) -> dict[str, Any]:
    """`command` is "serve" or "run". With a script as the source, "run" is `launch`."""
    if command == "run" and source.path is None and not source.script:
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
            if block := unfinished_block(folder.path):
                raise UsageError(
                    f"the script's first block is complete, and a later one is not. Skip the finished blocks in the "
                    f"script, and resume with --out {block}"
                )
            terminal.say(
                f"The run in {folder.path} is already complete. A larger --epochs, --steps or --max-time extends it."
            )
            terminal.show_result(msgspec.convert(summary, Snapshot))
            return summary
        runs = _Runs(command, source, given, chosen, terminal)
        stack.callback(runs.sign_off)
        return runs.serve(folder)


class _Runs:
    """Of one command: a job's, or one for each `join` block of a script."""

    def __init__(
        self,
        command: str,
        source: JobSource,
        given: Mapping[str, Any],
        chosen: Mapping[str, Any],
        terminal: Terminal,
    ) -> None:
        self._command, self._source, self._given, self._chosen, self._script = (
            command,
            source,
            given,
            chosen,
            source.script,
        )
        self._settings, self._terminal = Settings(**chosen), terminal
        self._is_open_to_others = command == "serve" or "bind" in chosen
        self._served: list[tuple[Server, RunFolder]] = []
        self._crew: Crew | None = None
        self._bundle: Bundle | None = None

    @property
    def _server(self) -> Server:
        return self._served[-1][0]

    def serve(self, folder: RunFolder) -> dict[str, Any]:
        """The first run's summary."""
        settings = self._settings
        address = Address.parse(settings.bind) if self._is_open_to_others else default_address(settings)
        if self._script and (self._is_open_to_others or settings.ship or settings.data):
            self._bundle = script_to_send(self._source, settings, address, folder)
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as first_run:
            server, callbacks = first_run.enter_context(self._started(folder, address))
            stack.enter_context(
                stopping_on_signal(lambda: self._server.stop(), _AGAIN, lambda: self._server.skip_flush())
            )
            stop_with_parent(lambda: self._server.stop())
            log.info("run folder: %s", folder.path)
            if self._is_open_to_others:
                _invite(self._terminal, server, self._source, folder)
            elif not server.keys or server.keys.is_own:
                log.info("for its figures: gradwire status --server %s", server.address)
            if self._command == "run":
                placing = placed_workers(server, self._source, self._chosen, self._is_open_to_others, self._script)
                self._crew = stack.enter_context(placing)
            with self._terminal.following(lambda: server.snapshot, settings.plain):
                summary = server.run(callbacks)
            first_run.close()
            while not self._source.has_job and is_called(server.address, self._awaiting_a_block()):
                self._serve_block(folder.path, server.address)
            return summary

    def sign_off(self) -> None:
        for number, (server, folder) in enumerate(self._served):
            arguments = (self._source.argument, folder.path, self._given, self._chosen, self._script)
            resume = None if number and self._script else resume_command(self._command, *arguments)
            _sign_off(self._terminal, server, self._settings, resume, folder)

    @contextlib.contextmanager
    def _started(self, folder: RunFolder, address: Address) -> Iterator[tuple[Server, list[Callback]]]:
        place = (folder, address, self._terminal.say)
        with started_server(
            self._source, self._chosen, *place, False, self._is_open_to_others, self._bundle
        ) as started:
            self._served.append((started[0], folder))
            yield started

    def _awaiting_a_block(self) -> Callable[[], bool]:
        """`launch` knows whether its scripts still run. `serve` does not, and so waits a moment, or with --stay."""
        until = math.inf if self._settings.stay else time.monotonic() + _NEXT_BLOCK_SECONDS
        return lambda: (
            not self._server.was_stopped and (self._crew.size > 0 if self._crew else time.monotonic() < until)
        )

    def _serve_block(self, first: Path, address: Address) -> None:
        earlier = sum(server.has_started for server, _ in self._served)
        with (
            block_folder(first, earlier + 1, self._given.get("resume", False)) as folder,
            self._started(folder, address) as (server, callbacks),
        ):
            if self._crew:
                self._crew.move_to(server)
            if self._crew or not self._settings.stay:  # a server that stays also takes the first block of a new script
                server.follow_blocks(earlier)
            log.info("run folder of the next block: %s", folder.path)
            with self._terminal.following(lambda: server.snapshot, self._settings.plain):
                server.run(callbacks, self._awaiting_a_block())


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


def _sign_off(terminal: Terminal, server: Server, settings: Settings, resume: str | None, folder: RunFolder) -> None:
    snapshot = server.snapshot
    has_result = snapshot.status in ("completed", "stopped") or (snapshot.status == "failed" and snapshot.rounds)
    if not has_result:
        return
    terminal.show_result(snapshot)
    if server.model_path is None or server.model_path.parent != folder.path:
        return  # the error says what became of the weights
    terminal.say(f"Saved in {folder.path}")
    if folder.manifest and folder.manifest.origin.adapter:
        terminal.say(f"PEFT loads the adapter from {folder.path / 'adapter'}")
    if folder.manifest and any(entry.kind == "base" for entry in folder.manifest.layout):
        export = command_line(["gradwire", "export", str(folder.path)])
        terminal.say(f"model.pt lacks the frozen base. For a whole model, run this where the base is:\n  {export}")
    if resume is None:
        return
    if snapshot.status != "completed":
        terminal.say(f"Resume with:\n  {resume}")
    elif settings.max_time and snapshot.epochs < (settings.epochs or float("inf")) - 1e-6:
        terminal.say(f"Train for longer with:\n  {resume} --max-time {2 * settings.max_time:g}s")
