"""Validations that scripts make and report, and keeping the weights of the best."""

from __future__ import annotations

from collections.abc import Callable, Container

from gradwire.core.errors import PeerError
from gradwire.core.events import Event, Notice, Validated
from gradwire.core.model.layout import read_tensors
from gradwire.core.records import Criterion, Finding, Validation, without_split
from gradwire.core.text import printable, suggestion
from gradwire.protocol import messages
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.control.state.workers import WorkerState
from gradwire.server.run.setup import RunSetup
from gradwire.server.run.upkeep import Position, Upkeep, warn_on_failure
from gradwire.server.storage.stored_weights import model_state


class ReportedValidations(Upkeep):
    """The best counts only once its weights are here, so that the summary and best.pt agree."""

    def __init__(self, setup: RunSetup, coordinator: Coordinator, record: Callable[[Event], None]) -> None:
        super().__init__("best.pt was not written")
        self._setup, self._coordinator, self._record = setup, coordinator, record
        self._criterion, self._best = Criterion.parse(setup.settings.best), setup.manifest.best
        self._awaited: dict[int, list[Validated]] = {}  # by peer
        self.count = 0

    def judge(self, worker: WorkerState, report: messages.Validated, connected: Container[int]) -> bool:
        """Whether the server wants the weights."""
        place, metrics = Position.of(self._coordinator), self._named(report.metrics)
        event = Validated(place.rounds, place.samples, report.loss, metrics, place.epochs, worker=worker.name)
        rivals = [_scored(each) for peer, events in self._awaited.items() if peer in connected for each in events]
        if is_best := all(self._criterion.prefers(_scored(event), rival) for rival in (self._best, *rivals)):
            self._awaited.setdefault(worker.peer, []).append(event)
        else:
            self._tell(event)
        return is_best

    def take_weights(self, worker: WorkerState, body: memoryview) -> None:
        """Raises PeerError."""
        model, layout = self._setup.model, self._setup.model.layout
        if not self._awaited.get(worker.peer):
            raise PeerError("it sends weights that nobody has asked for")
        event, entries = self._awaited[worker.peer].pop(0), [*layout.trained, *layout.buffers]
        values = dict(zip((entry.name for entry in entries), read_tensors(entries, body), strict=True))
        if not all(values[entry.name].isfinite().all() for entry in layout.trained):
            raise PeerError("the weights that it validated are not finite")
        if self._criterion.prefers(scored := _scored(event), self._best):
            values |= {entry.name: values[entry.tied_to] for entry in layout.entries if entry.tied_to in values}
            state = {name: values.get(name, own) for name, own in model_state(layout).items()} | model.extra
            self._best = scored
            self._thread.submit(warn_on_failure, self._complaint, self._setup.store.write_best, state, layout, scored)
        self._tell(event)

    def _tell(self, event: Validated) -> None:
        self.count += 1
        self._record(event)

    def _named(self, reported: dict[str, float]) -> dict[str, float]:
        """`--best eval_f1:max` means the figure that a framework's callback reports as `f1`."""
        metrics, wanted = {printable(name[:200]): value for name, value in reported.items()}, self._criterion.metric
        if without_split(wanted) in metrics:
            return {wanted: metrics[without_split(wanted)]} | metrics
        if not {wanted, without_split(wanted)} & set(known := ["loss", *metrics]):
            text = f"--best: validation has no {wanted!r}{suggestion(wanted, known)}; it has {', '.join(known)}."
            self._record(Notice(Finding("best", f"{text} No best.pt is kept.")))
        return metrics


def _scored(event: Validated) -> Validation:
    return Validation(event.round, event.samples, event.loss, event.metrics)
