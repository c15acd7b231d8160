"""When the server validates, and keeping the best model."""

from __future__ import annotations

import threading
from collections.abc import Callable

from gradwire.core import clock
from gradwire.core.errors import UsageError
from gradwire.core.events import Event, Validated
from gradwire.core.records import Criterion
from gradwire.core.text import suggestion
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.job.validation import Validator
from gradwire.server.model.global_model import ModelValues
from gradwire.server.run.arithmetic import ModelThread
from gradwire.server.run.setup import RunSetup
from gradwire.server.run.upkeep import Continuation, Position, Upkeep, warn_on_failure
from gradwire.server.storage.stored_weights import model_state

_SHARE_OF_TIME = 0.02
_LEAST_GAP_SECONDS = 5.0


class Validations(Upkeep):
    def __init__(
        self,
        setup: RunSetup,
        validator: Validator,
        coordinator: Coordinator,
        model_thread: ModelThread,
        post: Callable[[Event], None],
    ) -> None:
        super().__init__("validation failed")
        self._setup, self._validator, self._coordinator, self._post = setup, validator, coordinator, post
        self._model, self._model_thread = setup.model, model_thread
        self._criterion, self._cancelled = Criterion.parse(setup.settings.best), threading.Event()
        self._last = Position.of(coordinator)
        self.seconds = 0.0  # of the last one

    def run_first(self) -> None:
        """Only while the model's thread is idle."""
        self._validate(self._model.values(copy=False), Position.of(self._coordinator))

    def run_last(self, values: ModelValues) -> None:
        """After `close`."""
        self._cancelled.clear()
        warn_on_failure(self._complaint, self._validate, values, Position.of(self._coordinator))

    def start_if_due(self) -> None:
        gap = self._setup.settings.val_every or max(_LEAST_GAP_SECONDS, self.seconds / _SHARE_OF_TIME)
        if self._is_idle and (now := Position.of(self._coordinator)).is_due(self._last, gap, 1.0):
            self._is_copying, self._last = True, now
            self._model_thread.call(self._copy)

    def close(self) -> None:
        self._cancelled.set()
        super().close()

    def _copy(self) -> Continuation:
        values, coordinator = self._model.values(), self._coordinator
        return Continuation(coordinator, lambda: self._start(self._validate, values, Position.of(coordinator)))

    def _validate(self, values: ModelValues, place: Position) -> None:
        setup, validator, began = self._setup, self._validator, clock.now()
        if (result := validator.run(values, place.rounds, place.samples, self._cancelled)) is None:
            return
        self.seconds = clock.now() - began
        self._post(Validated(place.rounds, place.samples, result.loss, result.metrics, place.epochs, validator.parts))
        if (metric := self._criterion.metric) not in (known := ["loss", *validator.names]):
            raise UsageError(
                f"--best: validation has no {metric!r}{suggestion(metric, known)}; it has {', '.join(known)}"
            )
        if self._criterion.prefers(result, setup.manifest.best) and values.trained.isfinite().all():
            validator.copy.load(values)  # out of eval mode again, as model.pt is
            state = model_state(validator.copy.layout)
            warn_on_failure("best.pt was not written", setup.store.write_best, state, self._model.layout, result)
