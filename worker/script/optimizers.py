"""The optimizers that step a script's model, and the copies of the weights that some of them keep."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.core.optimizers.rates import innermost, wrapped_by

# In `state`: the iterate of schedule-free optimizers, and the slow weights of the usual Lookaheads and Rangers.
_COPIES = ("z", "cached_params", "slow_buffer", "slow_param", "slow_params", "lookahead_slow_buff")


def weights_of(optimizer: Any) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


class Optimizers:
    def __init__(self, given: Sequence[Any]) -> None:
        self.given = given
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # a loop may replace its own
        self._hidden: set[int] = set()
        for optimizer in given:
            self.add(optimizer)

    @property
    def known(self) -> list[Any]:
        return list(self._known.values())

    def add(self, optimizer: Any) -> bool:
        """Whether it is new."""
        is_new = id(optimizer) not in self._known
        self._known.update({id(each): each for each in wrapped_by(optimizer)} if is_new else {})
        return is_new

    def copies_of(self, weight: Tensor) -> list[Tensor]:
        """They must move with an update, or the optimizer would pull the weight back."""
        states = (getattr(each, "state", {}).get(weight, {}) for each in self._known.values())
        found = (state.get(key) for state in states if isinstance(state, dict) for key in _COPIES)
        return list(
            {id(each): each for each in found if isinstance(each, Tensor) and each.shape == weight.shape}.values()
        )

    def hides(self, weight: Tensor) -> bool:
        """Whether it is away from its evaluation value, and so must be neither read nor written."""
        return id(weight) in self._hidden

    @contextlib.contextmanager
    def evaluating(self, stepping: Any = None) -> Iterator[None]:
        """Schedule-free optimizers train on other weights than those that count. Inside, the model has the latter.

        While one optimizer is `stepping`, another's weights may be in an open graph, and are hidden instead.
        """
        training = [each for each in self._known.values() if _is_in_train_mode(each)]
        switched = [each for each in training if stepping is None or innermost(each) is innermost(stepping)]
        weights = [weight for each in switched for weight in weights_of(each)]
        self._hidden = {id(weight) for each in training for weight in weights_of(each)} - set(map(id, weights))
        trained = [weight.data.clone() for weight in weights]
        for each in switched:
            each.eval()
        shown = [weight.data.clone() for weight in weights]
        try:
            yield
        finally:
            kept = [weight.data == value for weight, value in zip(weights, shown, strict=True)]
            for each in switched:
                each.train()
            for weight, is_kept, value in zip(weights, kept, trained, strict=True):
                weight.data.copy_(torch.where(is_kept, value, weight.data))  # the way back rounds
            self._hidden = set()

    def settle_on(self, weights: Iterable[Tensor]) -> None:
        """The run's final weights are then the same in either mode."""
        for weight in weights:
            for copy in self.copies_of(weight):
                copy.data.copy_(weight.data)


def _is_in_train_mode(optimizer: Any) -> bool:
    if not callable(getattr(optimizer, "eval", None)):
        return False
    inner = wrapped_by(optimizer)[1:]
    own = vars(optimizer).get("train_mode", not inner and optimizer.param_groups[0].get("train_mode"))
    return bool(own)
