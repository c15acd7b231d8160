"""When the server writes a checkpoint, what goes into one, and the last weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.errors import GradwireError
from gradwire.core.events import Checkpointed, Event
from gradwire.core.tensors.tree import map_tensors
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.model.global_model import DIVERGED, ModelValues
from gradwire.server.run.arithmetic import ModelThread
from gradwire.server.run.setup import RunSetup
from gradwire.server.run.upkeep import Continuation, Position, Upkeep, warn_on_failure
from gradwire.server.storage.stored_weights import model_state

_ASSUMED_DISK_RATE = 100e6
_LONG_FLUSH_SECONDS = 3.0

Tell = Callable[[str | Exception], None]  # a checkpoint's path once it is written, or the error


class Saver(Upkeep):
    def __init__(
        self,
        setup: RunSetup,
        coordinator: Coordinator,
        model_thread: ModelThread,
        stats_state: Callable[[], Any],
        post: Callable[[Event], None],
    ) -> None:
        super().__init__("no checkpoint was written")
        self._settings, self._store, self._model, self._model_thread = (
            setup.settings,
            setup.store,
            setup.model,
            model_thread,
        )
        self._coordinator, self._stats_state, self._post = coordinator, stats_state, post
        self._has_saved_in_flush = False
        self._asking: list[Tell] = []
        self._last = Position.of(coordinator)

    @property
    def seconds(self) -> float:
        """About how long the last files take."""
        return 6 * self._model.layout.pull_bytes(with_frozen=True) / _ASSUMED_DISK_RATE

    def ask(self, tell: Tell = lambda _: None) -> None:
        """For a checkpoint as soon as one can be written."""
        self._asking.append(tell)

    def start_if_due(self) -> None:
        settings, now = self._settings, Position.of(self._coordinator)
        is_due = now.is_due(self._last, settings.checkpoint_every, settings.milestone_every)
        # A machine that is being shut down may not last until the end of the flush.
        is_at_risk = self._coordinator.seconds_ending > _LONG_FLUSH_SECONDS and not self._has_saved_in_flush
        if (is_due or is_at_risk or self._asking) and self._is_idle:
            self._is_copying, self._has_saved_in_flush = True, self._has_saved_in_flush or is_at_risk
            self._model_thread.call(self._lend if self._model.is_large else self._copy)
            if self._model.is_large:
                self._model_thread.hold()

    def save_last(self) -> ModelValues:
        """After `close`. The model comes first, since it is the smaller file and the one that the user came for."""
        model, store, now = self._model, self._store, Position.of(self._coordinator)
        if self._coordinator.lifecycle.asked:
            model.drop_lag()
        values = model.values(copy=False)
        model.weights.release()
        values.write_into(model.layout, model.extra_state)
        state = model_state(model.layout) | values.extra
        store.write_model(state, model.layout, now.rounds)
        try:
            self._write(self._state(map_tensors(model.state_dict(), Tensor.cpu)), now.rounds, self._is_milestone(now))
            store.drop_second_copy(model.layout)
        except (OSError, GradwireError) as error:
            raise GradwireError(f"{store.model_path} is saved, but no checkpoint to resume from it: {error}") from error
        try:
            store.write_adapter(state, model.layout)
        except OSError as error:
            raise GradwireError(f"{store.model_path} is saved, but not the adapter beside it: {error}") from error
        return values

    def _copy(self) -> Continuation:
        is_sound = self._model.is_finite()  # `async` may diverge before an update shows it
        copy = map_tensors(self._model.state_dict(), lambda tensor: tensor.to("cpu", copy=True)) if is_sound else None

        def write() -> None:
            (asking, self._asking), now = (self._asking, []), Position.of(self._coordinator)
            self._start(self._write, copy and self._state(copy), now.rounds, self._is_milestone(now), asking)
            self._last = now

        return Continuation(self._coordinator, write)

    def _lend(self) -> Continuation:
        """A large model is not copied. Its own thread writes it, and the rounds wait for that."""
        live = self._model.state_dict() if self._model.is_finite() else None

        def write() -> None:
            (asking, self._asking), now = (self._asking, []), Position.of(self._coordinator)
            arguments = (live and self._state(live), now.rounds, self._is_milestone(now), asking)

            def on_the_models_thread() -> Continuation:
                warn_on_failure(self._complaint, self._write, *arguments)
                return Continuation(self._coordinator, self._note_written)

            self._model_thread.resume(on_the_models_thread)
            self._last = now

        return Continuation(self._coordinator, write)

    def _note_written(self) -> None:
        """The time to the next counts from here, or a slow disk would leave none for training."""
        self._is_copying, self._last = False, self._last._replace(seconds=self._coordinator.progress.elapsed)

    def _is_milestone(self, now: Position) -> bool:
        return now.has_passed(self._last, self._settings.milestone_every)

    def _state(self, model_state: dict[str, Any]) -> dict[str, Any]:
        layout = self._model.layout
        return {
            "trained": {entry.name: list(entry.shape) for entry in layout.trained},
            "buffers": [entry.name for entry in layout.buffers],
            "coordinator": {**self._coordinator.state_dict(), "master": model_state},  # the key of format 1
            "stats": self._stats_state(),
            "rng": torch.get_rng_state(),
            "frozen_digest": self._model.frozen_digest,
        }

    def _write(
        self, state: dict[str, Any] | None, rounds: int, is_milestone: bool, asking: Sequence[Tell] = ()
    ) -> None:
        outcome: str | Exception
        try:
            if state is None:
                raise GradwireError(DIVERGED)
            path = self._store.write_checkpoint(state, self._model.layout, rounds, is_milestone)
            self._post(Checkpointed(rounds, path.name))
            outcome = str(path)
        except Exception as error:
            outcome = error
        for tell in asking:
            tell(outcome)
        if isinstance(outcome, Exception):
            raise outcome
