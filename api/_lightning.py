"""`gradwire.LightningCallback`: a Lightning `Trainer` as one worker of a run. docs/scripts.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from gradwire._checkpoints import namesake_of, own_folder
from gradwire._framework import FrameworkCallback
from gradwire._lightning_steps import LightningSteps, obstacle_to_dividing
from gradwire.core.errors import UsageError
from gradwire.worker.script.watching.hooks import replaced

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}


class LightningCallback(FrameworkCallback):
    """`Trainer(callbacks=[gradwire.LightningCallback()])` trains the run's shared model, or alone with no server.

    It takes the keywords of `join`.
    """

    _LIBRARIES: ClassVar = {"lightning.pytorch": "Callback", "pytorch_lightning": "Callback"}
    _EXTRA = "lightning"

    def __init__(self, *, batch_size: int | None = None, **settings: Any) -> None:
        super().__init__(batch_size=batch_size, **settings)
        self._backward: list[Tensor] = []  # in this batch
        self._losses: list[Tensor] = []  # of each batch in this step

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or not self._has_server:
            return
        self._refuse_second_run("fit")
        kind = type(trainer.strategy)
        bases = {base.__name__ for base in kind.__mro__}
        if not bases & _STRATEGIES or "DeepSpeedStrategy" in bases:
            raise UsageError(
                f"LightningCallback cannot share a model that {kind.__name__} also syncs: "
                "use one device, DDP or ModelParallelStrategy"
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
        configs, is_automatic = trainer.lr_scheduler_configs, pl_module.automatic_optimization
        by_step = [each for each in configs if each.interval == "step" or not is_automatic]
        self._enter(
            pl_module, trainer.optimizers, [each.scheduler for each in by_step], trainer.estimated_stepping_batches
        )
        assert self._loop
        self._loop.schedule.assume([each.frequency * is_automatic for each in by_step])
        self._backward, self._losses = [], []
        for saver in trainer.checkpoint_callbacks if self._index else ():
            if getattr(saver, "dirpath", None):
                self._changes.enter_context(replaced(saver, "dirpath", own_folder(saver.dirpath, self._index)))
        if obstacle := obstacle_to_dividing(trainer):
            self._train_undivided(obstacle)
        else:
            self._changes.enter_context(LightningSteps(trainer, self._loop, self._await_final_weights).leading())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop_if_ended(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop and not trainer.sanity_checking:
            self._report_validation(trainer._logger_connector.metrics["callback"])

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
        self._stop_if_ended(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(is_early=bool(trainer.should_stop))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._changes.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def _take_loss(self) -> dict[str, Tensor]:
        losses, self._losses = self._losses, []
        return {"loss": sum(losses[1:], losses[0]) / len(losses)} if losses else {}

    def _stop_if_ended(self, trainer: Any) -> None:
        is_at_limit = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
        if not self._loop or not self._loop.has_ended or is_at_limit:
            return
        trainer.should_stop = True
        self._changes.callback(setattr, trainer, "should_stop", False)
        # Either of these would overrule that.
        self._changes.enter_context(replaced(trainer.fit_loop, "min_epochs", 0))
        self._changes.enter_context(replaced(trainer.fit_loop.epoch_loop, "min_steps", None))
