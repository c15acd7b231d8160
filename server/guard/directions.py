"""For the detector: whether a new worker's pushes point where the others' do. Later on, none have much in common."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradwire.compression.delta import Delta, Floats

_COMPARED = 4  # other workers; each pair of them costs a product
_WIDTH = 4093  # a prime, so that the rows of a matrix do not pile up in the same places
_FADING = 0.9  # with each push, so that about ten are averaged and their noise cancels
_NEW_PUSHES = 64  # a sketch costs a pass over the push, and by then the run has found its way
_LEAST_AGREEMENT = 0.15  # a cosine; ten times that of two unrelated sketches
_AGREEMENTS = 3  # after which a worker is no longer new; one or two may be chance


@dataclass(frozen=True)
class Apart:
    """The cosine of a worker's recent pushes with the closest other's, and that between two others."""

    own: float
    theirs: float
    sketch: Floats  # of its recent pushes

    @property
    def is_opposed(self) -> bool:
        return self.own <= -self.theirs / 2


@dataclass
class Direction:
    """One worker's."""

    _sketch: Floats | None = None
    _sketched: int = 0
    _pushes: int = 0
    _agreements: int = 0

    @property
    def comparisons(self) -> int:
        return (self._pushes - 1) // 2

    @property
    def _is_new(self) -> bool:
        return self._pushes <= _NEW_PUSHES and self._agreements < _AGREEMENTS

    def note(self, sketch: Callable[[], Floats], others: Sequence[Direction]) -> Apart | None:
        """Every other push is compared, from the third. Nothing is sketched while nobody is new."""
        self._pushes, others = self._pushes + 1, others[:_COMPARED]
        if not any(each._is_new for each in (self, *others)):
            self._sketch, self._sketched = None, 0
            return None
        latest = _unit(sketch())
        self._sketch = latest if self._sketch is None else np.float32(_FADING) * self._sketch + latest
        self._sketched += 1
        theirs = [_unit(other._sketch) for other in others if other._sketch is not None and other._sketched >= 2]
        if not self._is_new or self._sketched < 3 or not self._sketched % 2 or len(theirs) < 2:
            return None
        among_them = max(float(one @ other) for one, other in itertools.combinations(theirs, 2))
        own = float(np.dot(theirs, _unit(self._sketch)).max())
        self._agreements += own > max(_LEAST_AGREEMENT, among_them / 2)
        is_apart = among_them > _LEAST_AGREEMENT and own < among_them / 5
        return Apart(own, among_them, self._sketch) if is_apart else None


def sketch_of(delta: Delta) -> Floats:
    folded = delta.folded(_WIDTH)
    sketch: Floats = folded - folded.mean()  # folding amplifies the mean, which even flipped pushes share
    return sketch


def cosine(one: Floats, other: Floats) -> float:
    return float(_unit(one) @ _unit(other))


def _unit(vector: Floats) -> Floats:
    unit: Floats = vector / (np.linalg.norm(vector) or np.float32(1))
    return unit
