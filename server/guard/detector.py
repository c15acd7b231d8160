"""Signs that a worker is faulty, from how it compares with the others. None of them runs the user's code.

Private data may be harder, easier, of another scale or at odds with the others', so most signs count for less there.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from gradwire.compression.delta import Floats
from gradwire.server.guard import losses as by_loss
from gradwire.server.guard.clipper import PEERS, Extreme
from gradwire.server.guard.directions import Apart, Direction, cosine
from gradwire.server.guard.losses import Losses, most_of
from gradwire.server.model.requests import MAJORITY, StepLoss

_EXTREME_PUSHES = 6  # in a row; an honest spike lasts one or two
_CLEAR_AGREEMENT = 0.3  # the cosine among the others, below which standing apart from them is no more than a hint
_COMPARISONS = 5  # in which it stood apart; near an optimum, two workers agree and a third does not by mere chance
_BLIND_COMPARISONS = 12  # the same where no losses show that the others are still learning
_LIKE_PACE = 2.0  # times the others' steps; a far slower, faster or later worker is at another point of its training
_OVERRULED = -0.3  # the cosine of its pushes with the model's move; an honest minority holds its ground better
_OPPOSED_SHARE = 0.75  # of its comparisons; an honest minority is opposed only while the others dominate
_STAYS = "It stays in the run, since"


class Strength(IntEnum):
    HINT = auto()  # worth an audit
    DOUBT = auto()  # with no audit, the worker is named and stays
    PROOF = auto()  # with no audit, it is set aside
    CERTAIN = auto()  # it is set aside in any case


@dataclass(frozen=True)
class Sign:
    strength: Strength
    text: str = ""
    kind: str = "suspect"  # of a doubt's finding


@dataclass(frozen=True)
class Observation:
    """Of one push."""

    sender: str
    extreme: Extreme | None
    is_cut: bool
    is_slow: bool
    has_remainder: bool
    steps: int
    sketch: Callable[[], Floats] | None  # only the first fragment is compared
    sketch_weights: Callable[[], Floats]


@dataclass
class _Record:
    losses: Losses = field(default_factory=Losses)
    direction: Direction = field(default_factory=Direction)
    is_shared: bool = True  # its data
    pushes: int = 0
    steps: int = 0
    extreme: int = 0  # pushes in a row
    apart: int = 0  # comparisons
    opposed: int = 0
    first_opposed: tuple[Floats, Floats] | None = None  # sketches of its pushes and of the weights
    doubts: set[str] = field(default_factory=set)  # kinds that it has been named for


class Detector:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}  # the latest sender last
        self._payload = ""
        self._first_losses: dict[str, float] = {}

    @property
    def first_loss(self) -> float:
        """Of the run, by the word of the workers that came first."""
        return statistics.median(self._first_losses.values() or [0.0])

    def others_loss(self, sender: str) -> float | None:
        latest = [other.losses.recent[-1] for other in self._others(sender) if other.losses.recent]
        return statistics.median(latest) if latest else None

    def note_losses(self, sender: str, losses: Sequence[StepLoss], is_shared: bool, payload: str) -> None:
        """Before `check`, and also while there are too few workers for that."""
        if payload != self._payload:  # a gradient and a change point opposite ways
            self._payload = payload
            for each in self._records.values():
                each.direction = Direction()
        record = self._records[sender] = self._records.pop(sender) if sender in self._records else _Record()
        record.is_shared = is_shared
        record.losses.extend(losses)
        if losses and len(self._first_losses) < MAJORITY:
            self._first_losses.setdefault(sender, losses[0].loss)

    def check(self, seen: Observation) -> Sign | None:
        """The strongest sign. Each kind of doubt comes once, and as a hint after that."""
        own, others = self._records[seen.sender], self._others(seen.sender)
        own.pushes, own.steps = own.pushes + 1, own.steps + seen.steps
        signs = [*_by_size(own, seen), *_by_loss(own, others, seen), *_by_direction(own, others, seen)]
        news = [sign for sign in signs if sign.strength is not Strength.DOUBT or sign.kind not in own.doubts]
        strongest = max(news, key=lambda sign: sign.strength, default=Sign(Strength.HINT) if signs else None)
        if strongest and strongest.strength is Strength.DOUBT:
            own.doubts.add(strongest.kind)
        return strongest

    def excuse_size(self, sender: str) -> None:
        """The server got as much from the same batches."""
        if record := self._records.get(sender):
            record.extreme = 0

    def forget(self, sender: str) -> None:
        self._records.pop(sender, None)

    def _others(self, sender: str) -> list[_Record]:
        latest = reversed(self._records.items())
        return list(itertools.islice((record for name, record in latest if name != sender), PEERS))


def _by_size(own: _Record, seen: Observation) -> Iterator[Sign]:
    own.extreme = own.extreme + 1 if seen.extreme else 0
    if seen.extreme and own.extreme >= _EXTREME_PUSHES * seen.extreme.patience:
        yield Sign(Strength.CERTAIN, f"{own.extreme} pushes in a row were {seen.extreme.text}")
    if seen.is_cut and own.pushes > 1:  # while the rate warms up, a first change grows with the square of its steps
        yield Sign(Strength.HINT)


def _by_loss(own: _Record, others: list[_Record], seen: Observation) -> Iterator[Sign]:
    losses, theirs = own.losses, [other.losses for other in others if other.losses.has_begun]
    alike = [other.losses for other in others if other.losses.has_begun and other.is_shared >= own.is_shared]
    if len(theirs) < 2:
        return
    if own.is_shared and by_loss.stands_out(losses, alike):
        yield Sign(Strength.HINT)
    if text := by_loss.runs_away(losses, theirs, seen.is_slow) or by_loss.is_void(losses, theirs):
        yield Sign(Strength.PROOF, text)
    if seen.is_slow and not own.is_shared:  # the model may rightly forget the classes that only a slow loop has
        return
    if text := by_loss.is_stuck(losses, alike, most_of(len(theirs)), own.is_shared):
        advice = f"learns nothing: {text}. Check its labels. {_STAYS} its private data may only be harder."
        yield Sign(Strength.PROOF, text) if own.is_shared else Sign(Strength.DOUBT, advice, "stuck")
    if own.is_shared and not seen.is_slow and (text := by_loss.is_out_of_scale(losses, alike)):
        yield _suspicion(text, "it may only scale its loss in another way")


def _by_direction(own: _Record, others: list[_Record], seen: Observation) -> Iterator[Sign]:
    alike = [other for other in others if other.is_shared == own.is_shared]
    apart = own.direction.note(seen.sketch, [other.direction for other in alike]) if seen.sketch else None
    if apart is None:
        return
    if own.is_shared:
        yield Sign(Strength.HINT)
    if apart.theirs < _CLEAR_AGREEMENT:
        return
    cosines = f"their cosine is {apart.own:.2f}, against {apart.theirs:.2f} between two others"
    if apart.is_opposed and (text := _reversal(own, [other.losses for other in others], seen, apart)):
        yield Sign(Strength.PROOF, f"{text}: {cosines}")
    usual = statistics.median_high(other.steps for other in alike)
    if not own.is_shared or not usual / _LIKE_PACE <= own.steps <= usual * _LIKE_PACE:
        return
    own.apart, text = own.apart + 1, f"its pushes do not go the others' way on the same dataset: {cosines}"
    if own.apart >= _COMPARISONS and sum(other.losses.learnt_after > 0 for other in alike) >= 2:
        yield Sign(Strength.PROOF, text)
    if own.apart >= _BLIND_COMPARISONS and sum(other.losses.steps > 0 for other in others) < 2:
        yield _suspicion(text, "without run.report(loss) in every loop, a fault cannot be told from chance")


def _reversal(own: _Record, others: list[Losses], seen: Observation, apart: Apart) -> str | None:
    """Private data may rightly pull against the others'. But then its own steps lower its loss, and a model that moves
    against its pushes raises it. A worker that trains in reverse has both the other way round.
    """
    course = by_loss.course(own.losses, others, seen.has_remainder)
    if course == "climbs":
        return "its steps raise the loss that the others lower, and its pushes point against theirs"
    own.opposed, own.first_opposed = own.opposed + 1, own.first_opposed or (apart.sketch, seen.sketch_weights())
    if course != "falls" or own.opposed < max(_COMPARISONS - 1, _OPPOSED_SHARE * own.direction.comparisons):
        return None
    # A convex loss can only fall along a move that its first gradient favours.
    first_pushes, first_weights = own.first_opposed
    move = seen.sketch_weights() - first_weights
    is_overruled = max(cosine(move, first_pushes), cosine(move, apart.sketch)) <= _OVERRULED
    return "its loss falls as the model moves against its pushes, which oppose the others'" if is_overruled else None


def _suspicion(text: str, excuse: str) -> Sign:
    return Sign(Strength.DOUBT, f"may be faulty: {text}. {_STAYS} {excuse}. Check the trained model.")
