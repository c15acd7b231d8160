"""The workers that `run` or `launch` has started, and what the end of one means for the run."""

from __future__ import annotations

import logging

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.settings.declared import Settings
from gradwire.launch.processes.restarts import Exit
from gradwire.server.server import Server

log = logging.getLogger(__name__)


class Crew:
    def __init__(self, server: Server, settings: Settings, others_may_join: bool, are_scripts: bool) -> None:
        self._servers, self._settings = [server], settings
        self._others_may_join, self._are_scripts = others_may_join, are_scripts
        self._ended: dict[str, Exit] = {}
        self._late: list[str] = []  # those that ended while no run was under way

    @property
    def size(self) -> int:
        return self._settings.workers - len(self._ended)

    def move_to(self, server: Server) -> None:
        """That of the scripts' next block, which waits only for those that still run."""
        self._servers.append(server)
        if not self._others_may_join:
            server.wait_for_at_most(lambda: self.size)

    def on_lost(self, name: str, ended: Exit) -> None:
        server, is_first = self._servers[-1], len(self._servers) == 1
        self._ended[name] = ended
        if not server.is_serving or not (is_first or server.has_model):
            self._late.append(name)
            return
        error = (
            GradwireError(f"{name} ended without calling gradwire.join")
            if self._are_scripts and not ended.code and not server.has_started
            else ended.as_error(name)
        )
        is_under_way = server.has_started or not is_first
        needed = 1 if is_under_way else self._settings.min_workers or 1
        is_mistake = isinstance(error, UsageError) and not (self._are_scripts and is_under_way)
        if is_mistake or (self.size < needed and not self._others_may_join):
            server.fail(error)
        elif self._are_scripts and (ended.code or is_first):
            log.warning("%s; the others go on", error)

    def first_failure(self) -> GradwireError | None:
        return next((ended.as_error(name) for name, ended in self._ended.items() if ended.code), None)

    def raise_late_error(self) -> None:
        stayed = set().union(*(server.stayed_to_the_end for server in self._servers))
        for name in (name for name in self._late if self._ended[name].code and name in stayed):
            raise GradwireError(f"the run is saved, but afterwards {self._ended[name].as_error(name)}")
