"""Starting a process again when it crashes."""

from __future__ import annotations

import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass

from gradwire.core.errors import GradwireError, JobDiffersError, UsageError

log = logging.getLogger(__name__)

BARRED_EXIT_CODE, OTHER_JOB_EXIT_CODE = 73, 74  # only between gradwire's own processes
_FINAL_CODES = (0, UsageError.exit_code, BARRED_EXIT_CODE, OTHER_JOB_EXIT_CODE)


@dataclass(frozen=True)
class Exit:
    code: int | None  # None if the process was lost without one
    description: str
    last_words: str = ""

    @classmethod
    def with_code(cls, code: int) -> Exit:
        return cls(code, f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")

    @property
    def was_killed(self) -> bool:
        """From outside, as when memory runs out. On Windows that looks like any other failure."""
        return (self.code or 0) < 0 and self.code != -signal.SIGINT

    def as_error(self, name: str) -> GradwireError:
        kind = {UsageError.exit_code: UsageError, OTHER_JOB_EXIT_CODE: JobDiffersError}.get(
            self.code or 0, GradwireError
        )
        return kind(f"{name} {self.description}{': ' * bool(self.last_words)}{self.last_words}")


def with_restarts(
    name: str, run: Callable[[int], Exit], restarts: int, is_stopping: Callable[[], bool], only_if_killed: bool = False
) -> Exit:
    """`run` gets the number of earlier tries. A mistake would only repeat, and a barred worker is not wanted back."""
    tries = 0
    while (ended := run(tries)).code not in _FINAL_CODES and tries < restarts and not is_stopping():
        if only_if_killed and not ended.was_killed:
            break
        tries += 1
        log.warning("%s %s; starting it again (%d more after this)", name, ended.description, restarts - tries)
    return ended
