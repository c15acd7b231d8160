"""Leading a `Trainer` through this copy's steps of each epoch, with its step count at the whole run's."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gradwire._framework import last_multiples
from gradwire.worker.script.data.sources import Cut, without_accelerate
from gradwire.worker.script.group.starting import AnyLoop
from gradwire.worker.script.watching.hooks import replaced


class TrainerSteps:
    """Other copies' steps are passed over. Where one of them would log, evaluate or save, this copy does so too."""

    def __init__(self, trainer: Any, loop: AnyLoop, at_end: Callable[[], None]) -> None:
        """`at_end` is called once all of the run's steps are in, before the last evaluation."""
        self._trainer, self._loop, self._at_end = trainer, loop, at_end
        self._flow = importlib.import_module("transformers").DefaultFlowCallback()
        self._log_save_evaluate = trainer._maybe_log_save_evaluate
        self._settled = trainer.state.global_step  # up to here, all that was due has been done
        self._own_steps = self._unlogged = self._epoch = 0
        self._usual: dict[str, Any] = {}  # the arguments of `_maybe_log_save_evaluate`
        self._is_stale = False

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with (
            replaced(trainer, "_run_epoch", functools.partial(self._run_epoch, trainer._run_epoch)),
            replaced(trainer, "_finalize_training", functools.partial(self._finalize, trainer._finalize_training)),
            replaced(trainer, "_maybe_log_save_evaluate", self._do_what_is_due),
            replaced(handler, "on_step_end", functools.partial(self._on_step_end, handler.on_step_end)),
        ):
            yield

    @property
    def _end(self) -> int:
        """The step with which this epoch ends, as far as that is known."""
        steps, limit = self._loop.reader.steps, self._loop.reader.limit
        return min((self._epoch + 1) * steps, limit) if steps else limit

    def _run_epoch(self, native: Callable[..., None], **given: Any) -> None:
        trainer, reader, state = self._trainer, self._loop.reader, self._trainer.state
        loader, prepare = without_accelerate(given["train_dataloader"])
        self._epoch, reader.epoch, reader.limit = given["epoch"], given["epoch"], state.max_steps
        cut = Cut(trainer.args.gradient_accumulation_steps, given["steps_in_epoch"])
        reader.use(loader, cut, self._loop.offer, start=state.global_step)
        usual = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        self._usual = {"tr_loss": trainer._tr_loss, "grad_norm": None} | {name: given[name] for name in usual}
        gather, has_share = trainer.get_batch_samples, reader.has_share()
        self._is_stale = not has_share

        def next_step(_: Any, __: int, device: Any) -> Any:
            share = next(shares, None)
            self._pass_over(min(share.position, self._end - 1)) if share else self._end_epoch()
            batches = [*map(prepare, share.batches)] if share and not trainer.control.should_training_stop else []
            return gather(iter(batches), len(batches), device)

        with contextlib.closing(self._loop.shares()) as shares:
            if has_share:
                ours = {"train_dataloader": (), "num_update_steps_per_epoch": sys.maxsize}
                with replaced(trainer, "get_batch_samples", next_step):
                    native(**given | ours | {"steps_trained_in_current_epoch": 0})
                return
            next(shares, None)
        self._end_epoch()
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, state, trainer.control)
        self._do_what_is_due(**self._usual)

    def _end_epoch(self) -> None:
        reader, control = self._loop.reader, self._trainer.control
        end = min(reader.position, self._end)
        if self._loop.has_ended or end >= reader.limit:
            self._at_end()
            self._is_stale = False
        self._pass_over(end)
        control.should_epoch_stop = True
        control.should_training_stop |= self._loop.has_ended

    def _pass_over(self, position: int) -> None:
        trainer, state = self._trainer, self._trainer.state
        intervals = (state.logging_steps, state.eval_steps, state.save_steps, state.max_steps)
        for stop in last_multiples(self._settled, position, intervals):
            self._move_to(stop)
            trainer.control = self._flow.on_step_end(trainer.args, state, trainer.control)
            self._do_what_is_due(**self._usual)
            if trainer.control.should_training_stop:
                return
        self._move_to(max(position, self._settled))

    def _move_to(self, step: int) -> None:
        state, steps = self._trainer.state, self._loop.reader.steps
        state.global_step = self._settled = step
        state.epoch = step / steps if steps else state.epoch

    def _on_step_end(self, native: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """What is due at the epoch's end waits until every copy's steps are in, and this one may yet get more."""
        step, self._own_steps, self._unlogged = (
            min(state.global_step, self._end),
            self._own_steps + 1,
            self._unlogged + 1,
        )
        self._move_to(step)
        control = native(args, state, control)
        if step == self._end and not self._loop.has_ended:
            control.should_log = control.should_evaluate = control.should_save = False
            control.should_training_stop &= step < state.max_steps
            self._settled = step - 1
        return control

    def _do_what_is_due(self, *arguments: Any, **keywords: Any) -> None:
        """The logged loss is the mean of this copy's own steps."""
        trainer, control = self._trainer, self._trainer.control
        if self._is_stale:  # the weights are those of a later epoch
            control.should_evaluate = control.should_save = False
        trainer._globalstep_last_logged = trainer.state.global_step - self._unlogged
        self._unlogged *= not control.should_log
        self._log_save_evaluate(*arguments, **keywords)
        control.should_log = False

    def _finalize(self, native: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """It divides the sum of this copy's losses by the run's steps or, in later releases, those since it resumed."""
        trainer = self._trainer
        counted = trainer.state.global_step - getattr(trainer, "_initial_global_step", 0)
        trainer._total_loss_scalar *= counted / max(1, self._own_steps)
        trainer._tr_loss *= counted / max(1, self._own_steps)
        return native(*arguments, **keywords)
