"""Leading Lightning through this copy's steps of each epoch, with its counters at the whole run's."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from gradwire._framework import last_multiples
from gradwire.worker.script.data.reader import Share
from gradwire.worker.script.data.sources import Cut
from gradwire.worker.script.group.starting import AnyLoop
from gradwire.worker.script.watching.hooks import replaced

_COUNTS = ("ready", "started", "processed", "completed")


def obstacle_to_dividing(trainer: Any) -> str:
    loop = trainer.fit_loop
    if "DataLoaderIter" in type(loop._data_fetcher).__name__:
        return "training_step takes its batches from the loader by itself"
    if any(type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks):
        return "the batches of a step change from epoch to epoch"
    return (
        "its data can be read only once"
        if any(isinstance(e, Iterator) for e in loop._combined_loader.flattened)
        else ""
    )


class _Combined:
    """Several loaders, as the one stream that Lightning makes of them."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)


class _OneBatch:
    """In the place of Lightning's fetcher."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch, self.done = batch, is_last

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class LightningSteps:
    """Other copies' steps are passed over. Where one of them would validate or save, this copy does so too."""

    def __init__(self, trainer: Any, loop: AnyLoop, at_end: Callable[[], None]) -> None:
        """`at_end` is called once all of the run's steps are in, before the last validation."""
        self._trainer, self._loop, self._at_end = trainer, loop, at_end
        self._epochs, self._size = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        self._step = self._settled = self._logged = self._epochs._batches_that_stepped
        progress = self._epochs.batch_progress
        self._first_step = self._step - progress.current.completed // self._size  # these two are of the present epoch
        self._first_batch = progress.total.completed - progress.current.completed
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._counts_per_step = 1 if self._is_automatic else len(trainer.optimizers)  # of `global_step`
        self._combined: Any = None
        self._has_trained = self._has_had_last = False

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        fitting = self._trainer.fit_loop
        with (
            replaced(fitting, "on_advance_start", functools.partial(self._begin_epoch, fitting.on_advance_start)),
            replaced(self._epochs, "run", self._run_epoch),
        ):
            yield

    @property
    def _end(self) -> float:
        """The step with which this epoch ends, as far as that is known."""
        batches = self._trainer.num_training_batches
        steps = math.ceil(batches / self._size) if batches < math.inf else math.inf
        return min(self._first_step + steps, self._loop.reader.limit or math.inf)

    @property
    def _is_run_over(self) -> bool:
        trainer, reader = self._trainer, self._loop.reader
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        return self._loop.has_ended or is_last_epoch or 0 < reader.limit <= reader.position

    @property
    def _is_cut_short(self) -> bool:
        """Whether the pass that has ended did so before its epoch."""
        reader = self._loop.reader
        is_at_limit = 0 < reader.limit <= reader.position
        return is_at_limit and self._batches_at(reader.limit) < self._trainer.num_training_batches

    def _begin_epoch(self, native: Callable[[], None]) -> None:
        """The script's hooks see no epoch in which this copy has no batch, since they may count on one."""
        fitting = self._trainer.fit_loop
        while True:
            fitting.setup_data()
            self._use_data()
            if self._loop.reader.has_share():
                return native()
            next(self._loop.shares(), None)
            if self._is_run_over and self._has_trained:
                self._loop.reader.epoch -= 1
                return native()
            if self._is_run_over:
                raise StopIteration
            self._step_epoch_schedulers()
            self._move_to(self._position_at_end())
            self._settled = self._step
            for count in _COUNTS:
                getattr(fitting.epoch_progress, f"increment_{count}")()
            self._close_epoch()

    def _use_data(self) -> None:
        trainer, reader, combined = self._trainer, self._loop.reader, self._trainer.fit_loop._combined_loader
        if combined is not self._combined:  # it may have been loaded anew
            self._combined, (first, *_) = combined, combined.flattened
            self._loader = first if combined.iterables is first else _Combined(combined)
            combined._iterator.reset()  # Lightning has begun to read it
        reader.epoch = trainer.current_epoch
        reader.limit = max(0, trainer.max_steps) * self._is_automatic  # else it counts each optimizer's steps
        cut = Cut(self._size, trainer.num_training_batches, needs_last=not self._is_automatic)
        reader.use(self._loader, cut, self._loop.offer, start=self._step)
        self._first_step = reader.epoch * reader.steps if reader.steps else self._first_step

    def _run_epoch(self, _: Any) -> None:
        self._has_had_last = False  # a lost copy's batches may come after it
        self._epochs.reset()
        self._epochs.on_iteration_done()  # the run decides where a resumed loop goes on
        with contextlib.closing(self._loop.shares()) as shares:
            for share in shares:
                self._pass_over(int(min(share.position, self._end - 1)))
                if self._must_stop():
                    return
                self._train(share)
                if self._must_stop():
                    return
        if self._is_run_over:
            self._at_end()
        self._step_epoch_schedulers()
        self._pass_over(self._position_at_end(), ends_epoch=True)
        self._close_epoch()

    def _position_at_end(self) -> int:
        return int(min(self._loop.reader.position, self._end))

    def _close_epoch(self) -> None:
        self._first_step, self._first_batch = self._step, self._epochs.batch_progress.total.completed

    def _must_stop(self) -> bool:
        trainer = self._trainer
        is_at_limit = not self._is_automatic and 0 <= trainer.max_steps <= trainer.global_step
        return is_at_limit or bool(trainer.should_stop and trainer.fit_loop._can_stop_early)

    def _train(self, share: Share) -> None:
        """What is due at the epoch's end waits until every copy's steps are in, and this one may yet get more."""
        trainer, epochs, counted = self._trainer, self._epochs, self._trainer.global_step
        is_at_end, every = self._step + 1 >= self._end, trainer.log_every_n_steps
        update = epochs.update_lr_schedulers

        def update_by_step(interval: str, update_plateau_schedulers: bool) -> None:
            update(interval, update_plateau_schedulers) if interval == "step" else None

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(epochs, "update_lr_schedulers", update_by_step))
            if last_multiples(self._logged, self._step + 1, [every]):  # only a step of its own has figures to log
                self._logged = self._step + 1
                stack.enter_context(replaced(trainer, "log_every_n_steps", 1))
            for saver in trainer.checkpoint_callbacks if is_at_end else ():
                stack.enter_context(replaced(saver, "on_train_batch_end", lambda *_: None))
            for number, batch in enumerate(share.batches, 1):
                is_last = (
                    len(share.batches) < self._size if self._is_automatic else share.is_last and not self._has_had_last
                )
                fetcher = _OneBatch(batch, is_last and number == len(share.batches))
                with contextlib.suppress(StopIteration):  # a hook has skipped the batch
                    epochs.advance(fetcher)
                epochs.batch_progress.is_last_batch = False
                if not (is_at_end and number == len(share.batches)):
                    epochs.on_advance_end(fetcher)
        self._counts_per_step = trainer.global_step - counted or self._counts_per_step
        self._has_trained, self._step = True, self._step + 1
        self._has_had_last |= share.is_last
        self._settled = self._step - is_at_end

    def _pass_over(self, position: int, ends_epoch: bool = False) -> None:
        trainer, epochs = self._trainer, self._epochs
        savers = [each for each in trainer.checkpoint_callbacks if getattr(each, "_every_n_train_steps", 0)]
        intervals = [
            math.lcm(each._every_n_train_steps, self._counts_per_step) // self._counts_per_step for each in savers
        ]
        stops = {*last_multiples(self._settled, position, intervals), *self._validation_stop(position)}
        for stop in sorted(stops | ({position} if ends_epoch and position > self._first_step else set())):
            self._move_to(stop)
            is_whole = ends_epoch and stop == position and not self._is_cut_short
            epochs.batch_progress.is_last_batch = is_whole
            for saver in trainer.checkpoint_callbacks:
                saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, epochs.batch_idx)
            is_due = stop in self._validation_stop(position) or (is_whole and trainer.val_check_batch == math.inf)
            is_due &= bool(epochs._should_check_val_epoch())
            with replaced(epochs, "_should_check_val_fx", lambda _, is_due=is_due: is_due):
                epochs.on_advance_end(None)
            self._settled = stop
            if self._must_stop():
                return
        self._move_to(max(position, self._settled))
        self._settled = self._step

    def _validation_stop(self, position: int) -> list[int]:
        """The last of the steps up to there that holds a batch after which Lightning validates."""
        every = self._trainer.val_check_batch
        before = self._first_batch if self._trainer.check_val_every_n_epoch is None else 0
        span = (before + self._batches_at(self._settled), before + self._batches_at(position))
        found = last_multiples(*span, [every]) if every and every < math.inf else []
        return [self._first_step + math.ceil((batch - before) / self._size) for batch in found]

    def _batches_at(self, step: int) -> int:
        """Of this epoch."""
        return int(max(0, min((step - self._first_step) * self._size, self._trainer.num_training_batches)))

    def _move_to(self, step: int) -> None:
        epochs, batches = self._epochs, self._batches_at(step)
        automatic, manual = epochs.automatic_optimization, epochs.manual_optimization
        counter = automatic.optim_progress.optimizer.step if self._is_automatic else manual.optim_step_progress
        counted = step if self._is_automatic else counter.total.completed + (step - self._step) * self._counts_per_step
        counter.total.ready = counter.total.completed = counted
        for count in _COUNTS:
            setattr(epochs.batch_progress.current, count, batches)
            setattr(epochs.batch_progress.total, count, self._first_batch + batches)
        self._step = epochs._batches_that_stepped = step

    def _step_epoch_schedulers(self) -> None:
        """Unless a checkpoint from the end of this epoch has done so, or the run ends before that."""
        trainer = self._trainer
        by_epoch = [
            each for each in trainer.lr_scheduler_configs if each.interval == "epoch" and not each.reduce_on_plateau
        ]
        due = [
            (trainer.current_epoch + 1) // each.frequency > getattr(each.scheduler, "last_epoch", -1)
            for each in by_epoch
        ]
        if any(due) and not self._is_cut_short:
            self._epochs.update_lr_schedulers("epoch", update_plateau_schedulers=False)
