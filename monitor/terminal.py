"""The terminal: log lines, progress and the closing report."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from gradwire.core.records import Event, Snapshot
from gradwire.core.text import printable
from gradwire.monitor.tables import closing_report, progress_line

log = logging.getLogger(__name__)

_LEVELS = {"quiet": logging.WARNING, "normal": logging.INFO, "verbose": logging.DEBUG}
_LINE_SECONDS = 3.0


class Terminal(logging.Handler):
    """While open, it shows gradwire's log. Everything is printed as plain text, since names come from peers."""

    def __init__(self, level: str) -> None:
        super().__init__(_LEVELS[level])
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._errors = Console(highlight=False, markup=False, emoji=False, stderr=True)

    def __enter__(self) -> Terminal:
        logger = logging.getLogger("gradwire")
        self._before = (logger.level, logger.propagate)
        if not any(isinstance(handler, Terminal) for handler in logger.handlers):  # one serves every thread
            logger.addHandler(self)
            logger.setLevel(self.level)
            logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        logger = logging.getLogger("gradwire")
        if self in logger.handlers:
            logger.removeHandler(self)
            logger.setLevel(self._before[0])
            logger.propagate = self._before[1]

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = Text(printable(self.format(record), keep_lines=True), "yellow" if is_warning else "")
        (self._errors if is_warning else self._console).print(text, soft_wrap=True)

    @property
    def is_interactive(self) -> bool:
        return self._console.file.isatty()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextlib.contextmanager
    def following(self, snapshot: Callable[[], Snapshot]) -> Iterator[None]:
        done = threading.Event()

        def follow() -> None:
            shown = ""
            while not done.wait(_LINE_SECONDS):
                if (line := progress_line(snapshot())) != shown:
                    log.info("%s", shown := line)

        thread = threading.Thread(target=follow, name="gradwire-terminal", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def show_result(self, snapshot: Snapshot) -> None:
        for part in closing_report(snapshot):
            self._console.print(part, soft_wrap=isinstance(part, str))


def announce(event: Event) -> None:
    """Log the events that a person wants to hear of."""
    match event:
        case {"event": "start", "attempt": attempt} if attempt > 1:
            log.info("resuming at round %d, after %d samples", event["round"], event["samples"])
        case {"event": "worker", "state": "training"}:
            log.info("%s joined", event["worker"])
        case {"event": "worker", "state": "left" | "stalled"}:
            log.info("%s %s: %s", event["worker"], event["state"], event["reason"])
        case {"event": "plan"}:
            log.info("plan: %s (%s)", event["plan"], event["reason"])
        case {"event": "validation"}:
            figures = "".join(f", {name} {value:.4f}" for name, value in event["metrics"].items())
            log.info("validation after %d samples: loss %.4f%s", event["samples"], event["loss"], figures)
        case {"event": "failure"}:
            cause = event["reason"].strip().rpartition("\n")[2]
            log.warning("batch %d of epoch %d failed on %s: %s", event["batch"], event["epoch"], event["worker"], cause)
        case {"event": "skip"}:
            log.warning("skipped: %s", event["reason"])
        case {"event": "resync"}:
            log.warning("%s's view had another checksum, so it pulls the model again", event["worker"])
        case {"event": "push"}:
            log.debug("refused a push from %s: %s", event["worker"], event["reason"])
        case {"event": "checkpoint"}:
            log.debug("wrote %s", event["file"])
        case {"event": "round"}:
            log.debug("round %d: %d samples, from %s", event["round"], event["samples"], ", ".join(event["by"]))
