"""Validating and saving, on threads of their own so that serving goes on."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire.core import clock
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.events import Checkpointed, Event, Validated
from gradwire.core.job.user_code import user_code
from gradwire.core.model.layout import move_model
from gradwire.core.model.transfer import on_gpu
from gradwire.core.model.tree import map_tensors
from gradwire.core.records import Criterion
from gradwire.core.text import suggestion
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.model.arithmetic import ModelThread
from gradwire.server.model.global_model import DIVERGED, ModelValues
from gradwire.server.preparation import Preparation
from gradwire.server.storage.stored_weights import model_state

log = logging.getLogger(__name__)

_VALIDATION_SHARE = 0.02
_MIN_VALIDATION_GAP_SECONDS = 5.0
_ASSUMED_DISK_RATE = 100e6
_LONG_FLUSH_SECONDS = 3.0


@dataclass(frozen=True)
class Continuation:
    """What another thread leaves for the serving thread to do, unless the run has a new coordinator by then."""

    coordinator: Coordinator
    run: Callable[[], None]


class BackgroundWork:
    def __init__(
        self,
        prepared: Preparation,
        coordinator: Coordinator,
        model_thread: ModelThread,
        stats_state: Callable[[], Any],
        post: Callable[[Event], None],
    ) -> None:
        self._prepared, self._coordinator, self._stats_state, self._post = prepared, coordinator, stats_state, post
        self._settings, self._layout = prepared.settings, prepared.layout
        self._model, self._model_thread = prepared.global_model, model_thread
        self._is_copying = self._has_saved_in_flush = False
        self._threads = clock.executor(2, "background")
        self._cancelled = threading.Event()
        self._validating: Future[None] | None = None
        self._writing: Future[None] | None = None
        self._validation_seconds = 0.0
        self._criterion = Criterion.parse(self._settings.best)
        self._asking: list[Callable[[str | Exception], None]] = []
        self._validated = self._saved = self._position

    @property
    def closing_seconds(self) -> float:
        """About how long the last validation and the last files take."""
        return 1.5 * self._validation_seconds + 6 * self._layout.pull_bytes(with_frozen=True) / _ASSUMED_DISK_RATE

    def validate_now(self) -> None:
        """Only while the model's thread is idle."""
        if self._prepared.validator:
            self._validate(self._model.values(copy=False), *self._place)

    def ask_for_checkpoint(self, tell: Callable[[str | Exception], None]) -> None:
        """`tell` gets its path once it is written, or the error."""
        self._asking.append(tell)

    def start_due(self) -> None:
        """The model's thread copies between two rounds. The copy comes in order with them, so the ledger matches it."""
        if self._is_copying:
            return
        coordinator, settings = self._coordinator, self._settings
        position = self._position
        gap = settings.val_every or max(_MIN_VALIDATION_GAP_SECONDS, self._validation_seconds / _VALIDATION_SHARE)
        is_due = _is_due(self._saved, position, settings.checkpoint_every, settings.milestone_every)
        # A machine that is being shut down may not last until the end of the flush.
        is_at_risk = coordinator.seconds_ending > _LONG_FLUSH_SECONDS and not self._has_saved_in_flush
        if (is_due or is_at_risk or self._asking) and _is_idle(self._writing):
            self._is_copying, self._has_saved_in_flush = True, self._has_saved_in_flush or is_at_risk
            self._model_thread.call(self._copy_for_checkpoint)
        elif self._prepared.validator and _is_idle(self._validating) and _is_due(self._validated, position, gap, 1.0):
            self._is_copying, self._validated = True, position
            self._model_thread.call(self._copy_for_validation)

    def _copy_for_validation(self) -> Continuation:
        values = self._model.values()

        def validate() -> None:
            self._is_copying = False
            self._validating = self._in_background("validation failed", self._validate, values, *self._place)

        return Continuation(self._coordinator, validate)

    def _copy_for_checkpoint(self) -> Continuation:
        is_sound = self._model.is_finite()  # `async` may diverge before an update shows it
        copy = map_tensors(self._model.state_dict(), lambda tensor: tensor.to("cpu", copy=True)) if is_sound else None

        def write() -> None:
            coordinator, self._is_copying = self._coordinator, False
            asking, self._asking = self._asking, []
            state = copy and self._state(copy)
            arguments = (state, coordinator.rounds.applied, self._is_milestone(), asking)
            self._writing = self._in_background("no checkpoint was written", self._write, *arguments)
            self._saved = self._position

        return Continuation(self._coordinator, write)

    def finish(self, failed: bool) -> None:
        """The model comes first, since it is the smaller file and the one that the user came for."""
        self.close()
        prepared, model, rounds = self._prepared, self._model, self._coordinator.rounds.applied
        if not model.is_finite():  # the last rounds are not published, so no codec has looked
            model.true.copy_(model.view)  # a CentralServer's model is the user's own
            model.weights.copy_to_model()
            if not failed:
                raise GradwireError(DIVERGED)
        elif rounds or not failed:
            values = self._save(rounds)
            if not failed:
                self._cancelled.clear()
                _warn_on_failure("validation failed", self._validate, values, *self._place)
                self._export() if prepared.job.export else None

    def _save(self, rounds: int) -> ModelValues:
        model, safekeeping = self._model, self._prepared.safekeeping
        if self._coordinator.lifecycle.asked:
            model.drop_lag()
        values = model.values(copy=False)
        model.weights.release()
        values.write_into(self._layout, model.extra_state)
        safekeeping.write_model(model_state(self._prepared.model) | values.extra, self._layout, rounds)
        try:
            self._write(self._state(map_tensors(model.state_dict(), Tensor.cpu)), rounds, self._is_milestone())
            safekeeping.drop_second_base(self._layout)
        except (OSError, GradwireError) as error:
            raise GradwireError(
                f"{safekeeping.model_path} is saved, but no checkpoint to resume from it: {error}"
            ) from error
        return values

    def _export(self) -> None:
        prepared = self._prepared
        assert prepared.job.export
        with user_code("the job's export()", GradwireError), on_gpu(prepared.device):
            if self._settings.export_best and (best := prepared.safekeeping.read_best()):
                entries = [entry for entry in (*self._layout.trained, *self._layout.buffers) if entry.name in best]
                self._layout.assign(entries, [best[entry.name] for entry in entries])
                self._model.extra_state.write(best)
            move_model(prepared.model, prepared.device)
            prepared.model.train(not prepared.validator)
            prepared.job.export(prepared.model, prepared.folder.path)

    def close(self) -> None:
        self._cancelled.set()
        self._threads.shutdown()

    @property
    def _epochs(self) -> float:
        return self._coordinator.ledger.epochs_done

    @property
    def _position(self) -> tuple[float, int, float]:
        return self._coordinator.progress.elapsed, self._coordinator.rounds.applied, self._epochs

    @property
    def _place(self) -> tuple[int, int, float]:
        return self._coordinator.rounds.applied, self._coordinator.ledger.samples, self._epochs

    def _is_milestone(self) -> bool:
        return _has_passed(self._saved[2], self._epochs, self._settings.milestone_every)

    def _in_background(self, complaint: str, task: Callable[..., None], *arguments: Any) -> Future[None]:
        return self._threads.submit(_warn_on_failure, complaint, task, *arguments)

    def _state(self, model_state: dict[str, Any]) -> dict[str, Any]:
        return {
            "trained": {entry.name: list(entry.shape) for entry in self._layout.trained},
            "buffers": [entry.name for entry in self._layout.buffers],
            "coordinator": {**self._coordinator.state_dict(), "master": model_state},  # the key of format 1
            "stats": self._stats_state(),
            "rng": torch.get_rng_state(),
            "frozen_digest": self._prepared.frozen_digest,
        }

    def _write(
        self,
        state: dict[str, Any] | None,
        rounds: int,
        is_milestone: bool,
        asking: Sequence[Callable[[str | Exception], None]] = (),
    ) -> None:
        outcome: str | Exception
        try:
            if state is None:
                raise GradwireError(DIVERGED)
            path = self._prepared.safekeeping.write_checkpoint(state, self._layout, rounds, is_milestone)
            self._post(Checkpointed(rounds, path.name))
            outcome = str(path)
        except Exception as error:
            outcome = error
        for tell in asking:
            tell(outcome)
        if isinstance(outcome, Exception):
            raise outcome

    def _validate(self, values: ModelValues, rounds: int, samples: int, epochs: float) -> None:
        prepared, validator, began = self._prepared, self._prepared.validator, clock.now()
        if validator is None or (result := validator.run(values, rounds, samples, self._cancelled)) is None:
            return
        self._validation_seconds = clock.now() - began
        self._post(Validated(rounds, samples, result.loss, result.metrics, epochs, validator.parts))
        if (metric := self._criterion.metric) not in (known := ["loss", *validator.names]):
            raise UsageError(
                f"--best: validation has no {metric!r}{suggestion(metric, known)}; it has {', '.join(known)}"
            )
        if self._criterion.prefers(result, prepared.manifest.best) and values.trained.isfinite().all():
            validator.copy.load(values)  # out of eval mode again, as model.pt is
            _warn_on_failure(
                "best.pt was not written",
                prepared.safekeeping.write_best,
                model_state(validator.copy.model),
                self._layout,
                result,
            )


def _warn_on_failure(complaint: str, task: Callable[..., None], *arguments: Any) -> None:
    try:
        task(*arguments)
    except Exception as error:  # training is worth more than one validation or one checkpoint
        log.warning("%s: %s", complaint, error)


def _is_idle(future: Future[None] | None) -> bool:
    return future is None or future.done()


def _has_passed(before: float, after: float, every: float | None) -> bool:
    return every is not None and math.floor(after / every + 1e-9) > math.floor(before / every + 1e-9)


def _is_due(
    last: tuple[float, int, float], now: tuple[float, int, float], seconds: float, epochs: float | None
) -> bool:
    """Each position is (seconds, rounds, epochs)."""
    return now[1] > last[1] and (now[0] - last[0] >= seconds or _has_passed(last[2], now[2], epochs))
