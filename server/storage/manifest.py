"""run.json: what a resumed run must know, and must find unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from gradwire.core.errors import UsageError
from gradwire.core.job.datasets import Fingerprint, data_difference
from gradwire.core.model.base import Origin
from gradwire.core.model.fingerprints import differing
from gradwire.core.model.layout import Entry, first_difference
from gradwire.core.records import Validation
from gradwire.protocol.messages import Dataset

RUN_FORMAT = 2  # 1 has no origin and no base, and reads as it is
_THERE = "in the run to resume"


class Manifest(msgspec.Struct, kw_only=True):
    format: int = RUN_FORMAT
    id: str
    settings: dict[str, Any]
    layout: list[Entry]
    train: Fingerprint
    val: Fingerprint | None
    recipe: dict[str, Any]  # batch size and the like
    origin: Origin = Origin()
    source_digest: str | None = None
    attempts: int = 0
    best: Validation | None = None  # of best.pt, which may be newer than the last checkpoint

    @property
    def has_job(self) -> bool:
        return not self.recipe.get("is_for_scripts")

    def check_model(self, entries: Sequence[Entry], origin: Origin) -> None:
        if difference := first_difference(entries, self.layout, _THERE):
            raise UsageError(f"cannot resume, because the model has changed: {difference}")
        if names := differing(entries, origin.fingerprints, self.origin.fingerprints):
            raise UsageError(f"cannot resume, because the frozen base has changed: {names[0]} has other values")

    def resumed_as(self, now: Manifest) -> Manifest:
        """Raises UsageError if that is another run."""
        for name, value in now.recipe.items():
            if self.recipe.get(name) != value:
                raise UsageError(f"cannot resume, because {name} has changed from {self.recipe.get(name)} to {value}")
        for role, ours, theirs in (("training", now.train, self.train), ("validation", now.val, self.val)):
            if ours and theirs and (difference := data_difference(ours, theirs, _THERE)):
                raise UsageError(f"cannot resume, because the {role} dataset has changed: {difference}")
        digest = now.source_digest or self.source_digest
        origin = msgspec.structs.replace(now.origin, fingerprints=self.origin.fingerprints)
        return msgspec.structs.replace(
            self, format=RUN_FORMAT, origin=origin, settings=now.settings, val=now.val or self.val, source_digest=digest
        )

    @property
    def shared(self) -> Dataset | None:
        """The data whose epochs the scripts share out."""
        match self.recipe.get("shared"):
            case [int(samples), int(size), bool(drop_last)]:  # as runs were stored before data had a fingerprint
                steps = samples // size if drop_last else -(-samples // size)
                return Dataset(steps, steps * size if drop_last else samples, [], "")
            case stored:
                return msgspec.convert(stored, Dataset) if stored else None

    def share(self, data: Dataset | None) -> None:
        self.recipe["shared"] = msgspec.to_builtins(data)

    def count_attempt(self) -> None:
        self.attempts += 1

    def note_best(self, scored: Validation) -> None:
        self.best = scored
