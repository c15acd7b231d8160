"""How large a push may be, going by what the other workers send.

One batch's gradient can be many times the next one's, so a worker is known by the peak of its recent pushes.
The usual size is the median of the other workers' peaks, which one worker cannot raise.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.server.model.decoding import Contribution

Norms = NDArray[np.float64]

PEERS = 9  # the latest senders stand for all, so that a push costs the same in a large run

# Each of these is a multiple of the usual.
_NORM_FACTOR = 4.0  # honest pushes seldom pass it, and one below it cannot outweigh the others for long
_FINAL_FACTOR = 100.0  # a final push holds what a whole run left out
_LOOSE_FACTOR = 16.0  # for weights, buffers and edits, which follow the data more closely than a gradient does
_ABSURD_FACTOR = 1000.0  # of the run's largest recent norm; it needs no third worker, so it must be beyond any spike
# These two are of the most that the others ever sent, since private data may converge at different times.
_VAST_NORM = 30.0  # a site that is still learning has a few times the norm of those that have converged
_VAST_WEIGHT = 1e4  # batch sizes may rightly differ by hundreds of times

_LEAST_SHARE = 1 / 16  # of the whole push's norm; a sparse codec visits a small tensor only now and then
_FADING = 0.97  # of a peak, with each push; one spike then widens the bounds for some dozens of them
_RECENT_NORMS = 64  # of the run's pushes, which span several rounds of all workers


@dataclass(frozen=True)
class Extreme:
    """A push that no data explains, if it goes on."""

    text: str
    patience: int = 1  # times the usual


@dataclass(frozen=True)
class Sizes:
    norms: Norms  # by tensor
    buffers: Norms  # how far each would move
    edits: Norms
    weight: float  # these two for each step
    samples: float
    steps: float

    def at_least(self, other: Sizes, share: float = 1.0) -> Sizes:
        return Sizes(
            np.maximum(self.norms, share * other.norms),
            np.maximum(self.buffers, share * other.buffers) if len(self.buffers) else self.buffers,
            np.maximum(self.edits, share * other.edits) if len(self.edits) and len(other.edits) else self._edits(other),
            max(self.weight, share * other.weight),
            max(self.samples, share * other.samples),
            max(self.steps, share * other.steps),
        )

    def _edits(self, other: Sizes) -> Norms:
        return self.edits if len(self.edits) else other.edits


@dataclass(frozen=True)
class Cuts:
    """Factors that bring a push within its bounds. None leaves that part as it is."""

    norms: Norms | None
    buffers: Norms | None
    edits: Norms | None
    weight: float
    samples: float

    def __bool__(self) -> bool:
        return (
            any(part is not None for part in (self.norms, self.buffers, self.edits)) or self.weight * self.samples < 1
        )

    def apply(self, push: Contribution, buffers: Sequence[Tensor]) -> Contribution:
        delta = push.delta if self.norms is None else push.delta.scaled(push.fragment.shapes, self.norms)
        values, edits = dict(push.buffers), dict(push.edits)
        for index, value in push.buffers.items():
            if self.buffers is not None and self.buffers[index] < 1:
                values[index] = buffers[index].double().lerp(value.double(), self.buffers[index]).to(value.dtype)
        if self.edits is not None:
            edits = {index: edit * self.edits[index] for index, edit in edits.items()}
        weight, samples = push.weight * self.weight, max(1, round(push.samples * self.samples))
        payload = push.payload if self.norms is None else None
        return dataclasses.replace(
            push, delta=delta, payload=payload, buffers=values, edits=edits, weight=weight, samples=samples
        )


@dataclass
class _Record:
    peaks: Sizes
    largest_norm: float = 0.0  # these two never fade
    largest_weight: float = 0.0


@dataclass
class Clipper:
    # By fragment, then by sender, the latest last.
    _records: dict[int | None, dict[str, _Record]] = field(default_factory=lambda: defaultdict(dict))
    _norms: dict[int | None, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_RECENT_NORMS))
    )

    def absurdity(self, push: Contribution, is_final: bool, is_believed: bool) -> str | None:
        """Why it is to be refused, and its batches tried by another worker."""
        recent, factor = self._norms[push.fragment.index], _ABSURD_FACTOR * (_FINAL_FACTOR if is_final else 1)
        if not is_believed and len(recent) >= 2 and 0 < factor * max(recent) < push.norm:
            return f"its norm of {push.norm:.3g} is absurd for this run"
        if not is_final:
            recent.append(push.norm)
        return None

    def note(self, push: Contribution, sizes: Sizes) -> Extreme | None:
        records, others = self._records[push.fragment.index], self._others(push)
        own = records[push.sender] = records.pop(push.sender, _Record(sizes))
        own.peaks, own.largest_norm = sizes.at_least(own.peaks, _FADING), max(own.largest_norm, push.norm)
        own.largest_weight = max(own.largest_weight, sizes.weight)
        if len(others) < 2:
            return None
        largest, heaviest = _median([o.largest_norm for o in others]), _median([o.largest_weight for o in others])
        vast = "vast: the last has a {} of {:.3g}, and the others' never passed {:.3g}"
        if sizes.weight > _VAST_WEIGHT * heaviest:
            return Extreme(vast.format("weight", sizes.weight, heaviest))
        if 0 < _VAST_NORM * largest * _lead(push, sizes, _median([o.peaks.steps for o in others])) < push.norm:
            return Extreme(vast.format("norm", push.norm, largest))
        if not own.largest_norm and sum(other.largest_norm > 0 for other in others) >= 2:
            return Extreme("zeros, and the others' were not", patience=2)  # a warm-up starts at a rate of zero
        return None

    def forget(self, sender: str) -> None:
        for records in self._records.values():
            records.pop(sender, None)

    def usual(self, push: Contribution) -> Sizes | None:
        """None without two other senders: of two workers, either may be the faulty one."""
        peaks = [record.peaks for record in self._others(push)]
        if len(peaks) < 2:
            return None
        edits = [each.edits for each in peaks if len(each.edits)]
        return Sizes(
            _medians([each.norms for each in peaks]),
            _medians([each.buffers for each in peaks]),
            _medians(edits) if 2 * len(edits) >= len(peaks) else np.zeros(0),
            _median([each.weight for each in peaks]),
            _median([each.samples for each in peaks]),
            _median([each.steps for each in peaks]),
        )

    def dwarfs_the_other(self, push: Contribution) -> bool:
        """While only two have pushed, as at the start of `async`, it takes the server to tell which is right."""
        own, others = self._records[push.fragment.index].get(push.sender), self._others(push)
        return any(own and 0 < _VAST_NORM * other.largest_norm < own.largest_norm for other in others)

    def _others(self, push: Contribution) -> list[_Record]:
        latest = reversed(self._records[push.fragment.index].items())
        return list(itertools.islice((record for sender, record in latest if sender != push.sender), PEERS))


def cuts_for(push: Contribution, sizes: Sizes, usual: Sizes, is_final: bool) -> Cuts:
    lead = _lead(push, sizes, usual.steps)
    if not np.count_nonzero(usual.norms):  # as in the first steps of a warm-up
        norms = None
    elif is_final:
        excess = _total(sizes.norms) / (_FINAL_FACTOR * lead * _total(usual.norms))
        norms = np.full(len(sizes.norms), 1 / excess) if excess > 1 else None
    else:
        norms = _factors(sizes.norms, lead * usual.norms, _NORM_FACTOR)
    buffers = edits = None
    if push.buffers and usual.buffers.any():
        buffers = _factors(sizes.buffers, lead * usual.buffers, _LOOSE_FACTOR)
    if push.edits:
        edits = _factors(sizes.edits, usual.edits if len(usual.edits) else 0 * sizes.edits, _LOOSE_FACTOR)
    return Cuts(norms, buffers, edits, _share(sizes.weight, usual.weight), _share(sizes.samples, usual.samples))


def distances(values: dict[int, Tensor], origins: Sequence[Tensor]) -> Norms:
    found = np.zeros(len(origins))
    for index, value in values.items():
        if value.is_floating_point():
            distance = float(torch.dist(value.cpu().double(), origins[index].double()))
            found[index] = distance if math.isfinite(distance) else 0.0  # a mask may start with infinities
    return found


def edit_norms(edits: dict[int, Tensor], tensors: int) -> Norms:
    found = np.zeros(tensors if edits else 0)
    for index, edit in edits.items():
        found[index] = float(edit.double().norm())
    return found


def _factors(norms: Norms, usual: Norms, factor: float) -> Norms | None:
    """What passes its bound is cut to the usual size, not to the bound: the whole first, then each tensor."""
    if not np.count_nonzero(norms > factor * usual):
        return None
    total, usual_total = _total(norms), _total(usual)
    overall = usual_total / total if total > factor * usual_total else 1.0
    usual = np.where(usual > 0, np.maximum(usual, _LEAST_SHARE * usual_total), usual_total)
    is_over = overall * norms > factor * usual
    if overall == 1 and not is_over.any():
        return None
    return np.where(is_over, usual / np.where(is_over, norms, 1.0), overall)


def _share(claimed: float, usual: float) -> float:
    if claimed <= _LOOSE_FACTOR * usual or not usual:
        return 1.0
    return (1.0 if claimed > _VAST_WEIGHT * usual else _LOOSE_FACTOR) * usual / claimed


def _lead(push: Contribution, sizes: Sizes, usual_steps: float) -> float:
    """A fast worker's change is of more steps. A gradient is a mean."""
    return 1.0 if push.fragment.index is None else max(1.0, sizes.steps / usual_steps)


def _total(norms: Norms) -> float:
    return float(norms @ norms) ** 0.5 if len(norms) else 0.0


def _median(values: list[float]) -> float:
    """Of two the higher, so that a worker that sends too little does not get the others cut."""
    return sorted(values)[len(values) // 2]


def _medians(rows: list[Norms]) -> Norms:
    medians: Norms = np.maximum(*rows) if len(rows) == 2 else np.sort(rows, axis=0)[len(rows) // 2]
    return medians
