"""`gradwire.join`: a training loop of the user's own as one worker of a run. docs/scripts.md describes it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradwire._batches import Batches
from gradwire.core.errors import UsageError
from gradwire.core.optimizers.building import unnested
from gradwire.core.optimizers.rates import is_optimizer
from gradwire.core.settings.config import gather_settings
from gradwire.core.settings.declared import Settings
from gradwire.launch.scripts import INDEX_VARIABLE, KEYWORDS, script_settings, supervised_script
from gradwire.worker.script.figures import validation_report
from gradwire.worker.script.group.ranks import without_wrapper
from gradwire.worker.script.group.starting import AnyLoop, start_loop
from gradwire.worker.script.loop import LoopShape
from gradwire.worker.script.schedule import checked_schedulers


class Run:
    """What `join` gives its block."""

    def __init__(self, loop: AnyLoop | None) -> None:
        self._loop = loop

    @property
    def index(self) -> int:
        """0, 1, ...: tells the loops of one run apart. It is 0 for a script that trains alone."""
        return self._loop.index if self._loop else 0

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
    ) -> Batches:
        """Each pass gives this copy's share of an epoch: of a DataLoader, or of a dataset in shuffled batches."""
        return Batches.of(
            self._loop, dataset, None if batch_size is None else checked_size(batch_size), collate_fn, drop_last
        )

    def report(self, loss: float | Tensor | None = None, **metrics: float | Tensor) -> None:
        """Show figures of the present step on the run's dashboard and plots."""
        if self._loop:
            self._loop.report(metrics if loss is None else {"loss": loss, **metrics})

    def report_validation(self, loss: float | Tensor, **metrics: float | Tensor) -> None:
        """Held-out figures of the weights that the model has now. They feed the plots, --best and --early-stop."""
        self._loop.report_validation(loss, metrics) if self._loop else validation_report(loss, metrics)


def join(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
    optimizer: Any,
    *,
    batch_size: int = 1,
    steps: int | None = None,
    scheduler: Any = None,
    **settings: Any,
) -> contextlib.AbstractContextManager[Run]:
    """Inside the block, the steps of `optimizer`, or of a list of them, train the run's shared model.

    Leaving it waits for the other loops, and leaves the final weights in `model`. With no server, given as `server=`
    or in the environment, the block trains alone. `batch_size` weighs this loop's steps against those of others.
    On private data, `steps` is the loop's length, by which loops of different lengths are paced to end together.
    A `scheduler`, or a list of them, is sized as for one machine and follows the whole run.
    """
    return joined(model, optimizer, scheduler, batch_size, steps, settings, is_driven=False)


@contextlib.contextmanager
def joined(
    model: Any,
    optimizer: Any,
    scheduler: Any,
    batch_size: int,
    steps: int | None,
    given: Mapping[str, Any],
    is_driven: bool,
    index: int | None = None,
) -> Iterator[Run]:
    chosen = chosen_settings("join", given)
    whole, optimizers = _as_one_module(model), list(unnested(optimizer))
    for each in optimizers:
        if not is_optimizer(each):
            raise UsageError(f"join() takes an optimizer or a list of them, not a {type(each).__name__}")
    schedulers = checked_schedulers(scheduler)
    checked_size(batch_size)
    length = 0 if steps is None else checked_size(steps, "steps")
    if "server" not in chosen:
        yield Run(None)
        return
    settings, shape = (
        Settings(**chosen),
        LoopShape(given_index() if index is None else index, batch_size, length, is_driven),
    )
    loop = start_loop(whole, optimizers, schedulers, settings, shape)
    with supervised_script(settings), loop.running():
        yield Run(loop)


def given_index() -> int | None:
    index = os.environ.get(INDEX_VARIABLE, "")
    return int(index) if index.isdecimal() else None


def chosen_settings(caller: str, given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() - KEYWORDS:
        raise UsageError(f"{caller}() has no keyword {name!r}; it takes batch_size, {', '.join(KEYWORDS)}")
    told = {key: value for key, value in given.items() if value is not None}
    return gather_settings("work", script_settings() | told)


def _as_one_module(model: Any) -> nn.Module:
    parts = (
        list(model.values()) if isinstance(model, Mapping) else model if isinstance(model, list | tuple) else [model]
    )
    for part in parts:
        if not isinstance(part, nn.Module):
            raise UsageError(f"join() takes a torch.nn.Module, or a list or dict of them, not a {type(part).__name__}")
    plain = list(map(without_wrapper, parts))
    if isinstance(model, Mapping):
        return nn.ModuleDict(dict(zip(model, plain, strict=True)))
    return plain[0] if isinstance(model, nn.Module) else nn.ModuleList(plain)


def checked_size(size: Any, name: str = "batch_size") -> int:
    if not isinstance(size, int) or not 1 <= size <= 2**32:
        raise UsageError(f"{name} must be a whole number from 1 to 2**32, not {size!r}")
    return size
