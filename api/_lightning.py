"""`gradwire.LightningCallback`: a Lightning `Trainer` as one worker of a run. docs/scripts.md describes it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from gradwire._checkpoints import namesake_of, own_folder
from gradwire._framework import FrameworkCallback
from gradwire.core.errors import UsageError
from gradwire.worker.script.order import own_order
from gradwire.worker.script.watching.hooks import replaced


class LightningCallback(FrameworkCallback):
    """`Trainer(callbacks=[gradwire.LightningCallback()])` trains the run's shared model, or alone with no server.

    It takes the keywords of `join`.
    """

    _LIBRARIES: ClassVar = {"lightning.pytorch": "Callback", "pytorch_lightning": "Callback"}
    _EXTRA = "lightning"

    def __init__(self, *, batch_size: int | None = None, **settings: Any) -> None:
        super().__init__(batch_size=batch_size, **settings)
        self._orders = contextlib.ExitStack()
        self._reordered: Any = None
        self._backward: list[Tensor] = []  # in this batch
        self._losses: list[Tensor] = []  # of each batch in this step

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or not self._has_server:
            return
        self._refuse_second_run("fit")
        kind = type(trainer.strategy)
        if not any(base.__name__ == "SingleDeviceStrategy" for base in kind.__mro__):
            raise UsageError(
                f"LightningCallback cannot share a model that {kind.__name__} also syncs: "
                "run one script a GPU, each with Trainer(devices=1) and the default strategy"
            )
        connector, name = trainer._checkpoint_connector, "_restore_modules_and_callbacks"
        restore = getattr(connector, name)

        def restore_own(path: Any = None, *arguments: Any, **keywords: Any) -> Any:
            own = path and self._changes.enter_context(self._resuming(Path(path).parent, namesake_of(Path(path))))
            return restore(own or path, *arguments, **keywords)

        self._changes.enter_context(replaced(connector, name, restore_own))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._has_server:
            return
        steps_left = trainer.estimated_stepping_batches - trainer.fit_loop.epoch_loop._batches_that_stepped
        self._enter(pl_module, trainer.optimizers, steps_left)
        self._backward, self._losses = [], []
        if not self._index:
            return
        for saver in trainer.checkpoint_callbacks:
            if getattr(saver, "dirpath", None):
                self._changes.enter_context(replaced(saver, "dirpath", own_folder(saver.dirpath, self._index)))
        self._changes.callback(self._reorder, None)
        self._reorder(trainer.fit_loop._combined_loader)
        iter(trainer.fit_loop._data_fetcher)  # it has begun the first epoch in the old order

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop and self._index:
            self._reorder(trainer.fit_loop._combined_loader)  # it may have been loaded anew

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._loop and not pl_module.automatic_optimization:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._backward.append(loss.detach().mean() / (scaler.get_scale() if scaler else 1))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._loop:
            return
        loss, backward = outputs.get("loss") if isinstance(outputs, Mapping) else outputs, self._backward
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach().mean() * trainer.accumulate_grad_batches)  # Lightning has divided it
        elif backward:
            self._losses.append(sum(backward[1:], backward[0]))
        self._backward = []
        self._loop.end_batch(self._samples_in(batch), self._take_loss)
        if self._loop.client.has_ended or _is_last_batch(trainer, batch_idx):
            self._finish()  # now, so that the last validation and checkpoint are of the final weights
            if not _is_last_batch(trainer, batch_idx):
                self._stop(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._changes.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def _take_loss(self) -> dict[str, Tensor]:
        losses, self._losses = self._losses, []
        return {"loss": sum(losses[1:], losses[0]) / len(losses)} if losses else {}

    def _reorder(self, combined: Any) -> None:
        if combined is not self._reordered:
            self._orders.close()
            self._reordered = combined
            for loader in {id(each): each for each in combined.flattened}.values() if combined is not None else ():
                self._orders.enter_context(own_order(loader, self._index))

    def _stop(self, trainer: Any) -> None:
        trainer.should_stop = True
        self._changes.callback(setattr, trainer, "should_stop", False)
        # Either of these would overrule that.
        self._changes.enter_context(replaced(trainer.fit_loop, "min_epochs", 0))
        self._changes.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))


def _is_last_batch(trainer: Any, number: int) -> bool:
    ends_epoch = trainer.is_last_batch or number + 1 >= trainer.num_training_batches
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(0 <= trainer.max_steps <= trainer.global_step or (ends_epoch and is_last_epoch))
