"""Whether a new worker's pushes point where the others' do. Later on, honest pushes have little in common."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from gradwire.compression.delta import Delta, Floats
from gradwire.server.model.checking import Contribution

_PEERS = 4
_WIDTH = 4093  # a prime, so that the rows of a matrix do not pile up in the same places
_FADING = 0.9
_LEAST_PUSHES, _MOST_PUSHES = 3, 64
_LEAST_AGREEMENT = 0.15  # a cosine
_AGREEMENTS = 3  # after which a worker is no longer new


@dataclass(frozen=True)
class Apart:
    """The cosine of a worker's recent pushes with the closest other's, and that between two others."""

    own: float
    theirs: float
    sketch: Floats  # of its recent pushes


@dataclass
class _Record:
    sketch: Floats | None = None  # of its recent pushes
    sketched: int = 0
    pushes: int = 0
    agreements: int = 0

    @property
    def is_new(self) -> bool:
        return self.pushes <= _MOST_PUSHES and self.agreements < _AGREEMENTS


class Directions:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}  # the latest sender last

    def note(self, push: Contribution) -> Apart | None:
        """Every other push of a new worker is compared. Nothing is sketched while nobody is new."""
        if push.fragment.index:
            return None
        record = self._records.pop(push.sender, None) or _Record()
        others = list(itertools.islice(reversed(self._records.values()), _PEERS))
        self._records[push.sender] = record
        record.pushes += 1
        if not any(each.is_new for each in (record, *others)):
            record.sketch, record.sketched = None, 0
            return None
        sketch = _unit(sketch_of(push.delta))
        record.sketch = sketch if record.sketch is None else np.float32(_FADING) * record.sketch + sketch
        record.sketched += 1
        theirs = [_unit(o.sketch) for o in others if o.sketch is not None and o.sketched >= _LEAST_PUSHES - 1]
        if not record.is_new or record.sketched < _LEAST_PUSHES or not record.sketched % 2 or len(theirs) < 2:
            return None
        among_them = max(float(one @ other) for one, other in itertools.combinations(theirs, 2))
        own = float(np.dot(theirs, _unit(record.sketch)).max())
        record.agreements += own > max(_LEAST_AGREEMENT, among_them / 2)
        is_apart = among_them > _LEAST_AGREEMENT and own < among_them / 5
        return Apart(own, among_them, record.sketch) if is_apart else None

    def forget(self, sender: str) -> None:
        self._records.pop(sender, None)


def sketch_of(delta: Delta) -> Floats:
    folded = delta.folded(_WIDTH)
    sketch: Floats = folded - folded.mean()  # folding amplifies the mean, which even flipped pushes share
    return sketch


def cosine(one: Floats, other: Floats) -> float:
    return float(_unit(one) @ _unit(other))


def _unit(vector: Floats) -> Floats:
    unit: Floats = vector / (np.linalg.norm(vector) or np.float32(1))
    return unit
