"""For the detector: what a worker's own steps and the others' updates each do to its loss.

A stretch is the steps between two updates.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

_LAG = 2  # steps; a loss may be reported after its step, and one on a GPU is read a step late
_SHORTEST = 4  # steps, for each half of a stretch to have a mean
_MOST = 512  # steps of a stretch, and stretches, that are kept; only a new worker is judged by them
_SKIPPED = 2  # stretches, before a worker's pushes are first compared
_COMPARED = 8  # stretches at each end, or a third of them, whose mean evens out the batches
_CLEAR = 3.0  # standard errors, which chance passes once in 700 times
_FALL_SHARE = 0.15  # of the loss; an overruled minority still gains a little from the features that the others learn


@dataclass
class Stretches:
    _version: int | None = None
    _losses: list[float] = field(default_factory=list)  # of the open stretch
    _levels: list[float] = field(default_factory=list)  # each one's loss on the shared weights
    _descent: float = 0.0  # the sum of each one's first loss minus its last
    rise: float = 0.0  # the same the other way, over the steps that no lag can have misplaced
    # Over the long ones, each weighed by its length.
    _long: int = 0
    _rises: float = 0.0  # from its first half to its second
    _drops: float = 0.0  # from its second half to the first of the next
    _variance: float = 0.0
    _last_half: float = 0.0
    _began_downhill: bool = False

    @property
    def are_uphill(self) -> bool:
        """The updates must take the rise back, unlike that of data which gets harder."""
        return min(self._rises, self._drops) > _CLEAR * math.sqrt(self._variance) and not self._began_downhill

    @property
    def are_downhill(self) -> bool:
        return self._rises < -_CLEAR * math.sqrt(self._variance)

    @property
    def do_updates_help(self) -> bool:
        """Whether its loss on the shared weights has fallen, and by far more than its own steps take off."""
        if not _COMPARED < len(levels := self._levels[_SKIPPED:]) < _MOST - _SKIPPED:
            return False
        count = min(_COMPARED, len(levels) // 3)
        early = statistics.fmean(levels[:count])
        fall, error = early - statistics.fmean(levels[-count:]), math.sqrt(_mean_square_step(levels) / count)
        return fall > max(_FALL_SHARE * abs(early), _CLEAR * error, 4 * self._descent / len(self._levels))

    def note(self, loss: float, version: int) -> None:
        """`version` is that of the view on which the loop took the step."""
        if version != self._version:
            if self._losses and len(self._levels) < _MOST:
                self._levels.append(max(self._losses[: _LAG + 1]))
                self._descent += self._losses[0] - self._losses[-1]
                self.rise += self._losses[-1] - self._losses[: _LAG + 1][-1]
                self._note_slope(self._losses[_LAG:])
            self._version, self._losses = version, []
        if len(self._losses) < _MOST:
            self._losses.append(loss)

    def _note_slope(self, losses: Sequence[float]) -> None:
        if len(losses) < _SHORTEST:
            return
        half = len(losses) // 2
        first, last = statistics.fmean(losses[:half]), statistics.fmean(losses[-half:])
        variance = half * _mean_square_step(losses)
        if self._long:
            self._drops += half * (self._last_half - first)
        else:  # a running mean lags, and can turn the later stretches upside down
            self._began_downhill = half * (last - first) < -math.sqrt(variance)
        self._rises, self._variance = self._rises + half * (last - first), self._variance + variance
        self._long, self._last_half = self._long + 1, last


def _mean_square_step(values: Sequence[float]) -> float:
    """Twice their variance about a slow trend."""
    return statistics.fmean([(b - a) * (b - a) for a, b in itertools.pairwise(values)])
