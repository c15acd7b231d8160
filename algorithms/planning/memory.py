"""The memory that a run takes, in fp32 copies of the trained weights. bench/memory.py measures it."""

from __future__ import annotations

from gradwire.core.errors import UsageError
from gradwire.core.tensors.spool import is_large
from gradwire.core.text import format_bytes

_SERVER = 2.5  # the true weights, the view, and the rounds under way
_VALIDATION = 2.0  # a model to run, and the weights that it scores
_GRADIENTS, _ADAPTIVE_STATE, _MOMENTUM = 1.0, 2.0, 1.0  # where the server steps the optimizer
_UNDER_WAY = 0.25  # a worker's pushes and updates
_VIEW = 1.5  # with its larger fragments; a large model's is on disk
_MIRROR = 1.25


def server_bytes(weights: int, validates: bool, steps: bool, is_adaptive: bool) -> int:
    """Without frozen weights, and what a validation's batches need."""
    stepping = _GRADIENTS + (_ADAPTIVE_STATE if is_adaptive else _MOMENTUM)
    return round(4 * weights * (_SERVER + _VALIDATION * validates + stepping * steps))


def worker_bytes(weights: int, is_script: bool) -> int:
    """Beyond what the same training takes alone."""
    return round(4 * weights * (_UNDER_WAY + _VIEW * (not is_large(weights)) + _MIRROR * is_script))


def check_fit(who: str, weights: int, needed: int, there: int) -> None:
    if needed > there:
        raise UsageError(
            f"the run does not fit {who}: its {weights:,} trained weights need {format_bytes(needed)} of memory there, "
            f"and it has {format_bytes(there)}. Use a machine with more, or train fewer weights, as LoRA does"
        )
