"""What audits say of a worker.

The server's result may differ from an honest worker's, by dropout, a codec or a view that lags. So a worker is
judged against another, audited in the same way at the same time: it must be far off where that one is close.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_LEAST = 5  # batches or pushes that must agree, since dropout or a stale view can spoil any one
_MOSTLY = 0.8  # of a worker's batches, which leaves room for one such among those
_CLEAR = 4.0  # standard deviations, or times the other worker's gap; chance passes that once in 30,000 times
_NOISE_FACTOR = 12.0  # times the suspect's; a thin codec leaves an honest worker a few times below another
_CLOSE_COSINE = 0.8  # one audit that is so close clears a worker, and saves the others


@dataclass(frozen=True)
class Compared:
    """One batch, by the worker's word and by the server's own run of it."""

    told_loss: float
    loss: float
    first_loss: float  # of the run
    drift: float  # of the others' losses since the worker's last push, which a slow worker has not seen

    @property
    def gap(self) -> float:
        return self.told_loss - self.loss

    @property
    def is_high(self) -> bool:
        """By a good part of what the run has learnt."""
        return self.gap > max((self.first_loss - self.loss) / 3, abs(self.first_loss) / 20) + self.drift

    @property
    def is_void(self) -> bool:
        """Next to nothing, or of the wrong sign."""
        return abs(self.loss) > 1e-3 * abs(self.first_loss) and self.told_loss / self.loss < 0.02


@dataclass(frozen=True)
class Audit:
    """Of one push."""

    batches: list[Compared]
    cosine: float | None  # with the way down on the push's own batches; None where that tells nothing
    chance: float  # the standard deviation of a random direction's cosine


def is_cleared(audits: Sequence[Audit]) -> bool:
    batches, cosines = _batches(audits), _cosines(audits)
    if 2 * sum(each.is_high or each.is_void for each in batches) > len(batches):
        return False
    if len(audits) < 3 and not (cosines and min(cosines) > _CLOSE_COSINE):
        return False
    return not cosines or _beats_chance(audits)


def evidence_against(own: Sequence[Audit], other: Sequence[Audit]) -> str | None:
    if min(len(own), len(other)) < 2:
        return None
    return _by_loss(_batches(own), _batches(other)) or _by_direction(own, other)


def _by_loss(own: list[Compared], other: list[Compared]) -> str | None:
    if len(own) < _LEAST or len(other) < _LEAST - 1:
        return None

    usual_gap = statistics.median(each.gap for each in other)  # below zero where the view lags behind the workers
    allowed = _CLEAR * (max(0.0, usual_gap) + statistics.median(abs(each.gap - usual_gap) for each in other))
    is_steady = statistics.median(each.told_loss / each.loss if each.loss else 0.0 for each in other) > 1 - _MOSTLY

    def is_off(each: Compared) -> bool:
        return (each.is_high and each.gap > allowed) or (is_steady and each.is_void)

    off = list(filter(is_off, latest := own[-2 * _LEAST :]))
    if sum(map(is_off, other)) > (1 - _MOSTLY) * len(other) or len(off) < max(_LEAST, _MOSTLY * len(latest)):
        return None
    told, found = statistics.median(each.told_loss for each in off), statistics.median(each.loss for each in off)
    return (
        f"on {len(off)} batches it reported a loss of about {told:.3g}, where the server gets {found:.3g}; "
        "the other workers agree with the server"
    )


def _by_direction(own: Sequence[Audit], other: Sequence[Audit]) -> str | None:
    cosines, theirs = _cosines(own), _cosines(other)
    if min(len(cosines), len(theirs) + 1) < _LEAST or _beats_chance(own) or not _beats_chance(other):
        return None
    mean, their_mean = statistics.fmean(cosines), statistics.fmean(theirs)
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in (cosines, theirs)))
    is_worse = mean <= their_mean / 5 and their_mean - mean >= _CLEAR * error
    if not is_worse and not _is_noise(own, other):
        return None
    return (
        f"its pushes do not lower the loss on their own batches: over {len(cosines)} of them, the cosine with the "
        f"server's descent is {mean:.2f}, against {their_mean:.2f} for another worker"
    )


def _is_noise(own: Sequence[Audit], other: Sequence[Audit]) -> bool:
    """In a large model, honest cosines vary too much for their mean to tell, but nearly all are far beyond chance."""
    size = max(1.0, math.sqrt(statistics.fmean(score * score for score in _scores(own))))
    return size < _CLEAR and statistics.median(_scores(other)) > _NOISE_FACTOR * size


def _scores(audits: Sequence[Audit]) -> list[float]:
    return [audit.cosine / audit.chance for audit in audits if audit.cosine is not None]


def _beats_chance(audits: Sequence[Audit]) -> bool:
    scores = _scores(audits)
    return sum(scores) > _CLEAR * math.sqrt(len(scores)) or min(_cosines(audits)) > _CLOSE_COSINE


def _batches(audits: Sequence[Audit]) -> list[Compared]:
    return [batch for audit in audits for batch in audit.batches]


def _cosines(audits: Sequence[Audit]) -> list[float]:
    return [audit.cosine for audit in audits if audit.cosine is not None]
