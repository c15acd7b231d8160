"""`gradwire.TrainerCallback`: a Hugging Face `Trainer` as one worker of a run. docs/scripts.md describes it."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from gradwire._checkpoints import namesake_of, own_folder
from gradwire._framework import FrameworkCallback
from gradwire._trainer_steps import TrainerSteps
from gradwire.core.errors import GradwireError, UsageError
from gradwire.worker.script.watching.hooks import replaced

# Trainer has no hook for errors, so they are seen leaving these methods. Not every release has them all.
_WATCHED = (
    "_run_epoch",
    "_finalize_training",
    "_maybe_log_save_evaluate",
    "get_batch_samples",
    "training_step",
)
_NO_SCORES = ("runtime", "_per_second", "model_preparation_time")


class TrainerCallback(FrameworkCallback):
    """`Trainer(..., callbacks=[gradwire.TrainerCallback()])` trains the run's shared model, or alone with no server.

    It takes the keywords of `join`.
    """

    _LIBRARIES: ClassVar = {"transformers": "TrainerCallback"}
    _EXTRA = "trainer"
    _is_due_to_join, _prefix = False, ""
    _depth = _samples = 0
    _loss: float | Tensor = 0.0

    def __init__(self, *, batch_size: int | None = None, **settings: Any) -> None:
        super().__init__(batch_size=batch_size, **settings)
        if self._has_server:
            _resume_own_checkpoints()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._leave(GradwireError("training began again"))
        self._is_due_to_join = False
        if not self._has_server:
            return
        self._refuse_second_run("train")
        trainer = _calling_trainer(state)
        _check(trainer)
        self._is_due_to_join, self._samples, self._loss = True, 0, 0.0
        self._changes.enter_context(replaced(trainer, "training_step", self._measured(trainer.training_step)))
        for owner, name in [*((trainer, name) for name in _WATCHED), (trainer.callback_handler, "call_event")]:
            if hasattr(owner, name):
                self._changes.enter_context(replaced(owner, name, self._watched(getattr(owner, name))))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Not earlier, since an error in another callback's `on_train_begin` would pass unseen."""
        if not self._is_due_to_join:
            return
        self._is_due_to_join = False
        trainer = _calling_trainer(state)
        self._enter(objects["model"], objects["optimizer"], objects.get("lr_scheduler"), state.max_steps)
        assert self._loop
        self._loop.schedule.assume([1])
        if self._index:
            self._changes.enter_context(replaced(args, "output_dir", own_folder(args.output_dir, self._index)))
        if not hasattr(trainer, "_run_epoch"):
            return self._train_undivided("this release of transformers is too old to share out its epochs")
        # The last evaluation and checkpoint are of the final weights, unless those are to be the best checkpoint.
        at_end = (lambda: None) if args.load_best_model_at_end else self._await_final_weights
        self._changes.enter_context(TrainerSteps(trainer, self._loop, at_end).leading())
        self._changes.enter_context(replaced(trainer, "_run_epoch", self._watched(trainer._run_epoch)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._loop:
            return
        samples, loss, self._samples, self._loss = self._samples, self._loss, 0, 0.0
        self._loop.end_batch(samples, lambda: {"loss": loss})
        control.should_training_stop |= self._loop.has_ended

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        """Of several sets, only the first counts."""
        own = next((name.removesuffix("runtime") for name in metrics or () if name.endswith("_runtime")), "eval_")
        self._prefix = self._prefix or own
        figures = {name.removeprefix(own): metrics[name] for name in metrics or () if name.startswith(self._prefix)}
        self._report_validation({name: value for name, value in figures.items() if not name.endswith(_NO_SCORES)})

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        with self._changes:
            self.on_epoch_begin(args, state, control, **objects)  # one that resumed at its last step has had no epoch
            self._finish(is_early=state.global_step < state.max_steps)

    def _measured(self, training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Callbacks are shown neither the batch nor, between two logs, the loss."""

        @functools.wraps(training_step)
        def measured(model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Tensor:
            self._samples += self._samples_in(inputs)
            loss = training_step(model, inputs, *arguments, **keywords)
            self._loss = self._loss + loss.detach()  # it is this batch's share of the step's
            return loss

        return measured

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            self._depth += 1
            try:
                return method(*arguments, **keywords)
            except BaseException as error:
                if self._depth == 1:  # further in, a subclass may yet catch it
                    self._leave(error)
                raise
            finally:
                self._depth -= 1

        return watched


@functools.cache
def _resume_own_checkpoints() -> None:
    """Trainer has read its checkpoint before any callback hears of the training, so this wraps `train` itself."""
    trainers = importlib.import_module("transformers.trainer")
    train, find_last = trainers.Trainer.train, trainers.get_last_checkpoint

    @functools.wraps(train)
    def resuming(trainer: Any, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        ours = (each for each in trainer.callback_handler.callbacks if isinstance(each, TrainerCallback))
        if not resume_from_checkpoint or not (callback := next(ours, None)) or not callback._has_server:
            return train(trainer, resume_from_checkpoint, *arguments, **keywords)
        folder, find = Path(trainer.args.output_dir), find_last
        if resume_from_checkpoint is not True:
            folder = (named := Path(resume_from_checkpoint)).parent
            find = find_last if named.exists() and find_last(folder) == str(named) else namesake_of(named)
        with callback._resuming(folder, find) as own:
            return train(trainer, own or resume_from_checkpoint, *arguments, **keywords)

    trainers.Trainer.train = resuming


def _calling_trainer(state: Any) -> Any:
    """Trainer hands its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if hasattr(owner, "training_step") and getattr(owner, "state", None) is state:
            return owner
    raise UsageError("TrainerCallback works only inside transformers.Trainer; in a loop of your own, use gradwire.join")


def _check(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise UsageError("TrainerCallback cannot share a model that DeepSpeed also syncs: use DDP or FSDP2")
