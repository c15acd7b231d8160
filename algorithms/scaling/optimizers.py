"""What a scale means for each optimizer that gradwire knows.

A step with gain k follows the gradient as far as k of the user's own steps do. An optimizer divides the gradient by
something, and that divisor changes with the momentum and with the batch. So its rate is k times that change.
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradwire.algorithms.scaling.brake import Brake
from gradwire.core.optimizers.rates import Adaptation, Group, Override, innermost, scaled_rates, wrapped_by
from gradwire.core.plan import Scale

_LEAST_GAIN = 0.25  # under the brake; workers that stray are unstable at about that much of one machine's limit

# The change of the divisor, and the group's new momentum.
Rule = Callable[[Group, Scale], tuple[float, dict[str, Any]]]


def _sgd(group: Group, scale: Scale) -> tuple[float, dict[str, Any]]:
    """Its momentum is a sum, which makes a step 1 / (1 - momentum) times as long."""
    own = group["momentum"]
    if not 0 < own < 1:
        return 1.0, {}
    shortened = own**scale.span
    return (1 - shortened) / (1 - own), {"momentum": shortened}


def _adam(group: Group, scale: Scale) -> tuple[float, dict[str, Any]]:
    """It divides by the gradient's size. The second beta stays, since the bias correction takes it for constant."""
    first, *others = group["betas"]
    return scale.averaged**-0.5, {"betas": (first**scale.span, *others)}


def _lion(group: Group, scale: Scale) -> tuple[float, dict[str, Any]]:
    own = tuple(map(float, group["betas"]))
    shortened = tuple(beta**scale.span for beta in own)
    return _change_of_noise(own, shortened, scale), {"betas": shortened}


def _muon(group: Group, scale: Scale) -> tuple[float, dict[str, Any]]:
    if "momentum" not in group or not group.get("use_muon", True):  # some step the other weights with Adam
        return _adam(group, scale)
    own, power = group["momentum"], 2 if group.get("nesterov", True) else 1
    shortened = own**scale.span
    return _change_of_noise((own**power, own), (shortened**power, shortened), scale), {"momentum": shortened}


def _change_of_noise(own: tuple[float, ...], shortened: tuple[float, ...], scale: Scale) -> float:
    """Lion and Muon normalise a blend of the gradient and its running mean, and so divide by the noise of that.

    Where a slope outweighs the noise, the divisor does not grow. So it counts as 1 at most, and no step overshoots.
    """

    def variance(blend: float, fading: float) -> float:
        return (1 - blend) ** 2 + blend**2 * (1 - fading) / (1 + fading)

    return min(1.0, math.sqrt(variance(*shortened) / variance(*own) / scale.averaged))


# By the name of a class or of its base, since Lion, and Adam in few bits, come from other packages.
# Each group must have one of the keys.
_RULES: dict[str, tuple[Rule, set[str]]] = {
    "SGD": (_sgd, {"momentum"}),
    "AdamW?": (_adam, {"betas"}),
    "Lion": (_lion, {"betas"}),
    "Muon(WithAuxAdam)?": (_muon, {"momentum", "betas"}),
}
_VARIANT = r"_?(Paged|Fused|SingleDevice|DeepSpeedCPU)?({})(4bit|8bit|32bit|Fp8)?"


class Scaler:
    """For whoever steps optimizers."""

    def __init__(self) -> None:
        self._brakes: weakref.WeakKeyDictionary[Any, Brake] = weakref.WeakKeyDictionary()

    def adaptation(self, scale: Scale | None, rate_factor: float = 1.0) -> Adaptation:
        """`rate_factor` is the schedule's. It alone holds with no scale, and for an optimizer that no rule knows."""

        def overrides(optimizer: Any) -> Iterator[Override]:
            yield from scaled_rates(optimizer, rate_factor)
            if scale and (rule := _rule_for(optimizer)):
                yield from _scaled(innermost(optimizer), rule, scale)
                yield from self._braked(innermost(optimizer), scale) if rule is _sgd else ()

        return overrides

    def _braked(self, optimizer: Any, scale: Scale) -> Iterator[Override]:
        groups = optimizer.param_groups
        gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
        together = [each for each in gradients if _place_of(each) == _place_of(gradients[0])]
        weight = max(_LEAST_GAIN / scale.gain, self._brakes.setdefault(optimizer, Brake()).weight_of(together))
        for group in groups if weight < 1 else ():
            if group["momentum"] and "dampening" in group:  # a lower rate would hold back earlier gradients too
                yield group, "dampening", 1 - weight * (1 - group["dampening"])
            else:
                yield group, "lr", weight * group["lr"]


def _place_of(gradient: Any) -> tuple[Any, Any]:
    return gradient.device, getattr(gradient, "device_mesh", None)


def _scaled(optimizer: Any, rule: Rule, scale: Scale) -> Iterator[Override]:
    for group in optimizer.param_groups if scale != Scale() else ():
        divisor, momentum = rule(group, scale)
        yield group, "lr", group["lr"] * scale.gain * divisor
        yield from ((group, key, value) for key, value in momentum.items())
        if group.get("weight_decay") and _decays_by_rate(optimizer, rule, group):
            yield group, "weight_decay", group["weight_decay"] / divisor


def unknown_among(optimizers: Iterable[Any]) -> str:
    """The names of those that are left alone."""
    return ", ".join(dict.fromkeys(type(innermost(each)).__name__ for each in optimizers if not _rule_for(each)))


def _rule_for(optimizer: Any) -> Rule | None:
    if any("ScheduleFree" in type(each).__name__ for each in wrapped_by(optimizer)):  # it has a momentum of its own
        return None
    inner: Any = innermost(optimizer)
    rule, keys = _by_name(tuple(kind.__name__ for kind in type(inner).__mro__))
    return rule if all(group.get("lr") is not None and keys & group.keys() for group in inner.param_groups) else None


@functools.cache
def _by_name(names: tuple[str, ...]) -> tuple[Rule | None, set[str]]:
    found = (rule for name in names for pattern, rule in _RULES.items() if re.fullmatch(_VARIANT.format(pattern), name))
    return next(found, (None, set()))


def _decays_by_rate(optimizer: Any, rule: Rule, group: Group) -> bool:
    """Otherwise the decay is a part of the gradient, and is scaled with that."""
    if rule is not _adam:
        return rule is not _sgd
    return bool(group.get("decoupled_weight_decay") or "AdamW" in type(optimizer).__name__)
