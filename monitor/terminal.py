"""The terminal: log lines, progress and the closing report."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from gradwire.core.records import EventDict, Snapshot, Transfer
from gradwire.core.text import printable
from gradwire.monitor.dashboard import dashboard
from gradwire.monitor.figures import Rows, transfer_line
from gradwire.monitor.tables import closing_report, progress_line, status_report

log = logging.getLogger(__name__)

_LEVELS = {"quiet": logging.WARNING, "normal": logging.INFO, "verbose": logging.DEBUG}
_ADVICE = ("plateau", "straggler", "link", "data")
_LINE_SECONDS = 3.0
_FRAME_SECONDS = 1.0


class Terminal(logging.Handler):
    """While open, it shows gradwire's log. Everything is printed as plain text, since names come from peers."""

    def __init__(self, level: str) -> None:
        super().__init__(_LEVELS[level])
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._errors = Console(highlight=False, markup=False, emoji=False, stderr=True)
        self._is_live = False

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
        # Only the dashboard's own console can print above it.
        is_apart = is_warning and not (self._is_live and self._errors.is_terminal)
        (self._errors if is_apart else self._console).print(text, soft_wrap=True)

    @property
    def is_interactive(self) -> bool:
        return self._console.file.isatty()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def following(self, snapshot: Callable[[], Snapshot], plain: bool = False) -> AbstractContextManager[None]:
        if self._can_redraw and not plain:
            return self._redrawing(lambda: dashboard(snapshot(), self._console))
        return self._printing_lines(lambda: [progress_line(run := snapshot()), *map(transfer_line, run.transfers)])

    def following_transfers(self, transfers: Callable[[], list[Transfer]]) -> AbstractContextManager[None]:
        if self._can_redraw:
            return self._redrawing(lambda: Group(*(Text(transfer_line(transfer)) for transfer in transfers())))
        return self._printing_lines(lambda: [transfer_line(transfer) for transfer in transfers()])

    @property
    def _can_redraw(self) -> bool:
        is_capable = self.is_interactive and self._console.is_terminal and not self._console.is_dumb_terminal
        return is_capable and not self._console.options.ascii_only and self.level <= logging.INFO

    @contextlib.contextmanager
    def _redrawing(self, draw: Callable[[], RenderableType]) -> Iterator[None]:
        live = Live(
            console=self._console,
            get_renderable=draw,
            refresh_per_second=1 / _FRAME_SECONDS,
            transient=True,
            redirect_stderr=self._errors.is_terminal,
        )
        with live:
            self._is_live = True
            try:
                yield
            finally:
                self._is_live = False

    @contextlib.contextmanager
    def _printing_lines(self, lines: Callable[[], list[str]]) -> Iterator[None]:
        done = threading.Event()

        def follow() -> None:
            shown: list[str] = []
            while not done.wait(_LINE_SECONDS):
                before, shown = shown, lines()
                for line in (line for line in shown if line not in before):
                    log.info("%s", line)

        thread = threading.Thread(target=follow, name="gradwire-terminal", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def show_result(self, snapshot: Snapshot) -> None:
        self._show(closing_report(snapshot))

    def show_status(self, snapshot: Snapshot) -> None:
        self._show(status_report(snapshot))

    def show_table(self, rows: Rows) -> None:
        headings, *cells = ([Text(printable(cell)) for cell in row] for row in rows)
        table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
        for row in cells:
            table.add_row(*row)
        self._console.print(table)

    def _show(self, parts: list[Table | str]) -> None:
        for part in parts:
            self._console.print(printable(part), soft_wrap=True) if isinstance(part, str) else self._console.print(part)


def announce(event: EventDict) -> None:
    """Log the events that a person wants to hear of."""
    match event:
        case {"event": "start", "attempt": attempt} if attempt > 1:
            log.info("resuming at round %d, after %d samples", event["round"], event["samples"])
        case {"event": "worker", "state": "training"}:
            log.info("%s joined", event["worker"])
        case {"event": "worker", "state": "left" | "stalled" | "spare"}:
            log.info("%s %s: %s", event["worker"], event["state"].replace("spare", "stands by"), event["reason"])
        case {"event": "plan", "text": text}:
            log.info("plan: %s", text)
        case {"event": "plan"}:
            log.debug("plan: %s (%s)", event["plan"], event["reason"])
        case {"event": "data", "is_shared": True}:
            log.info("%s shares out each epoch: %s", event["worker"], event["reason"])
        case {"event": "data"}:
            log.info("%s keeps all of its own data: %s", event["worker"], event["reason"])
        case {"event": "validation"}:
            figures = "".join(f", {name} {value:.4f}" for name, value in event["metrics"].items())
            log.info("validation after %d samples: loss %.4f%s", event["samples"], event["loss"], figures)
        case {"event": "failure"}:
            cause = event["reason"].strip().rpartition("\n")[2]
            log.warning("batch %d of epoch %d failed on %s: %s", event["batch"], event["epoch"], event["worker"], cause)
        case {"event": "finding", "count": 1}:
            log.log(logging.INFO if event["kind"] in _ADVICE else logging.WARNING, "%s", event["text"])
        case {"event": "pause"}:
            log.info("paused" if event["is_paused"] else "resumed")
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
