"""The parts of a large model that take turns to be exchanged."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from gradwire.core.errors import PeerError
from gradwire.core.tensors.checksum import BLOCK
from gradwire.core.tensors.spool import is_large

Shapes = tuple[tuple[int, ...], ...]

LEAST_WEIGHTS = 1 << 22  # in a fragment; below this, the fixed cost of a message outweighs the smoother traffic
MAX_FRAGMENTS = 8
FRAGMENTS_OF_A_LARGE_MODEL = 32  # what the rounds take besides the weights is a few fragments' worth


@dataclass(frozen=True)
class Fragment:
    index: int | None  # None for the whole model
    start: int
    stop: int
    shapes: Shapes

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def size(self) -> int:
        return self.stop - self.start


class Fragments:
    """They follow from the shapes alone, so the server and every worker cut alike."""

    def __init__(self, shapes: Shapes) -> None:
        size = sum(map(math.prod, shapes))
        count = fragment_count(size)
        edges = [size * index // count // BLOCK * BLOCK for index in range(count)] + [size]
        self.whole = Fragment(None, 0, size, shapes)
        self.parts = [
            Fragment(index, start, stop, shapes_within(shapes, start, stop))
            for index, (start, stop) in enumerate(itertools.pairwise(edges))
        ]

    def named(self, index: int | None) -> Fragment:
        if index is not None and index >= len(self.parts):
            raise PeerError("it names a fragment that the model does not have")
        return self.whole if index is None else self.parts[index]


def fragment_count(weights: int) -> int:
    """A power of two, so that the fragments spread evenly over the usual numbers of steps."""
    if is_large(weights) and weights >= MAX_FRAGMENTS * 2 * LEAST_WEIGHTS:
        return FRAGMENTS_OF_A_LARGE_MODEL
    return min(MAX_FRAGMENTS, 1 << max(0, (weights // LEAST_WEIGHTS).bit_length() - 1))


def shapes_within(shapes: Shapes, start: int, stop: int) -> Shapes:
    """A tensor that is cut keeps its whole rows as a matrix, which `lowrank` can still factor."""
    found: list[tuple[int, ...]] = []
    offset = 0
    for shape in shapes:
        size = math.prod(shape)
        low, high = max(start - offset, 0), min(stop - offset, size)
        offset += size
        if high - low == size:
            found.append(shape)
        elif high > low:
            columns = size // shape[0]
            head = min(-low % columns, high - low)
            rows, tail = divmod(high - low - head, columns)
            found += [(head,), (rows, columns), (tail,)]
    return tuple(found)
