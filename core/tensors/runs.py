"""Some of a vector's places, as runs of neighbours. A rank under FSDP2 holds such a part of the weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Places = NDArray[np.int64]


class Runs:
    """The values at these places, end to end, are the *part*."""

    def __init__(self, starts: Places, stops: Places) -> None:
        """They must rise, and not overlap."""
        starts, stops = starts[starts < stops], stops[starts < stops]
        is_gap = starts[1:] != stops[:-1]
        self.starts, self.stops = np.append(starts[:1], starts[1:][is_gap]), np.append(stops[:-1][is_gap], stops[-1:])
        self._before = np.append(0, np.cumsum(self.stops - self.starts))  # in the part, for each run
        self.size = int(self._before[-1])

    def within(self, span: slice) -> Runs:
        """Counted from the span's start."""
        among = slice(self.stops.searchsorted(span.start, "right"), self.starts.searchsorted(span.stop))
        starts, stops = (edges[among].clip(span.start, span.stop) - span.start for edges in (self.starts, self.stops))
        return Runs(starts, stops)

    def span_in_part(self, span: slice) -> slice:
        return slice(self._count_before(span.start), self._count_before(span.stop))

    def take(self, whole: Tensor) -> Tensor:
        """The part. It may share the whole's memory."""
        taken = [whole[span] for span in self._spans()]
        return taken[0] if len(taken) == 1 else torch.cat(taken or [whole[:0]])

    def put(self, part: Tensor, whole: Tensor) -> Tensor:
        for span, start in zip(self._spans(), self._before.tolist(), strict=False):
            whole[span] = part[start : start + span.stop - span.start]
        return whole

    def find(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the whole's places are among these, and where those lie in the part."""
        starts, stops, before = (places.new_tensor(each) for each in (self.starts, self.stops, self._before))
        runs = torch.searchsorted(stops, places, right=True)
        offsets = places - torch.cat([starts, places.new_tensor([2**62])])[runs]
        return offsets >= 0, (offsets + before[runs])[offsets >= 0]

    def in_whole(self, places: Tensor) -> Tensor:
        """Given places in the part."""
        before = places.new_tensor(self._before[:-1])
        return places + (places.new_tensor(self.starts) - before)[torch.searchsorted(before, places, right=True) - 1]

    def _count_before(self, place: int) -> int:
        run = int(self.stops.searchsorted(place, "right"))
        return int(self._before[run]) + (max(0, place - int(self.starts[run])) if run < len(self.starts) else 0)

    def _spans(self) -> Iterator[slice]:
        return map(slice, self.starts.tolist(), self.stops.tolist())
