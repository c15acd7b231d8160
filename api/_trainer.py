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
from gradwire.core.errors import GradwireError, UsageError
from gradwire.worker.script.order import own_order
from gradwire.worker.script.watching.hooks import replaced

# Trainer has no hook for errors, so they are seen leaving these methods. Not every release has them all.
_WATCHED = (
    "_run_epoch",
    "_finalize_training",
    "_maybe_log_save_evaluate",
    "get_batch_samples",
    "training_step",
)


class TrainerCallback(FrameworkCallback):
    """`Trainer(..., callbacks=[gradwire.TrainerCallback()])` trains the run's shared model, or alone with no server.

    It takes the keywords of `join`.
    """

    _LIBRARIES: ClassVar = {"transformers": "TrainerCallback"}
    _EXTRA = "trainer"
    _is_due_to_join = False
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
        _check(trainer, args)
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
        self._enter(objects["model"], objects["optimizer"], state.max_steps - state.global_step)
        loader = objects["train_dataloader"]
        self._changes.enter_context(own_order(getattr(loader, "base_dataloader", loader), self._index))
        if self._index:
            self._changes.enter_context(replaced(args, "output_dir", own_folder(args.output_dir, self._index)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._loop:
            return
        samples, loss, self._samples, self._loss = self._samples, self._loss, 0, 0.0
        self._loop.end_batch(samples, lambda: {"loss": loss})
        control.should_training_stop |= self._loop.client.has_ended
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The last evaluation and checkpoint are of the final weights, unless those are to be the best checkpoint."""
        is_run_over = self._loop is not None and self._loop.client.has_ended
        if is_run_over or (control.should_training_stop and not args.load_best_model_at_end):
            self._finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        with self._changes:
            self.on_epoch_begin(args, state, control, **objects)  # one that resumed at its last step has had no epoch
            self._finish()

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


def _check(trainer: Any, args: Any) -> None:
    uses = {"DeepSpeed": trainer.is_deepspeed_enabled, "FSDP": trainer.is_fsdp_enabled, "DDP": args.world_size > 1}
    for name in filter(uses.get, uses):
        raise UsageError(f"TrainerCallback cannot share a model that {name} also syncs: run one plain script a GPU")
