"""How large a push may be, going by what the other workers send.

One batch's gradient can be many times the next one's, so a worker is known by the peak of its recent pushes.
The usual size is the median of the other workers' peaks, which one worker cannot raise.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.server.model.checking import Contribution

Norms = NDArray[np.float64]

_NORM_FACTOR = 4.0
_FINAL_FACTOR = 100.0  # a final push holds what a whole run left out
_STATE_FACTOR = 16.0  # for buffers and edits, which follow the data more closely than a gradient does
_WEIGHT_FACTOR = 16.0
_LEAST_SHARE = 1 / 16  # of the whole push's norm; a sparse codec visits a small tensor only now and then
_FADING = 0.97  # of a peak, with each push
_PEERS = 9  # the latest senders stand for all, so that a push costs the same in a large run

# Against the most that the others ever sent, since loops with data of their own may converge at different times.
_VAST_NORM, _VAST_WEIGHT = 30.0, 1e4
_VAST_PUSHES, _EMPTY_PUSHES = 6, 12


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
    vast: int = 0  # pushes in a row
    empty: int = 0


@dataclass
class Bounds:
    # By fragment, then by sender, the latest last.
    _records: dict[int | None, dict[str, _Record]] = field(default_factory=lambda: defaultdict(dict))

    def note(self, push: Contribution, sizes: Sizes) -> str | None:
        """Returns evidence against the sender that needs no audit, if there is any."""
        records, others = self._records[push.fragment.index], self._others(push)
        record = records[push.sender] = records.pop(push.sender, _Record(sizes))
        record.peaks, norm = sizes.at_least(record.peaks, _FADING), _total(sizes.norms)
        record.largest_norm, record.largest_weight = (
            max(record.largest_norm, norm),
            max(record.largest_weight, sizes.weight),
        )
        if len(others) < 2:
            return None
        largest, heaviest = _median([o.largest_norm for o in others]), _median([o.largest_weight for o in others])
        allowed = largest * _lead(push, sizes, _median([other.peaks.steps for other in others]))
        is_heavy, is_large = sizes.weight > _VAST_WEIGHT * heaviest, 0 < _VAST_NORM * allowed < norm
        record.vast = record.vast + 1 if is_heavy or is_large else 0
        record.empty += not record.largest_norm and sum(other.largest_norm > 0 for other in others) >= 2
        if record.vast >= _VAST_PUSHES:
            what, own, theirs = ("weight", sizes.weight, heaviest) if is_heavy else ("norm", norm, largest)
            return (
                f"{record.vast} pushes in a row were vast: the last has a {what} of {own:.3g}, "
                f"and the others' never passed {theirs:.3g}"
            )
        is_idle = record.empty >= _EMPTY_PUSHES and not record.largest_norm
        return f"all of its {record.empty} pushes were zeros, and the others' were not" if is_idle else None

    def excuse(self, push: Contribution) -> None:
        """The server got as much from the same batches."""
        if record := self._records[push.fragment.index].get(push.sender):
            record.vast = 0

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
        return list(itertools.islice((record for sender, record in latest if sender != push.sender), _PEERS))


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
        buffers = _factors(sizes.buffers, lead * usual.buffers, _STATE_FACTOR)
    if push.edits:
        edits = _factors(sizes.edits, usual.edits if len(usual.edits) else 0 * sizes.edits, _STATE_FACTOR)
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
    if claimed <= _WEIGHT_FACTOR * usual or not usual:
        return 1.0
    return (1.0 if claimed > _VAST_WEIGHT * usual else _WEIGHT_FACTOR) * usual / claimed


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
