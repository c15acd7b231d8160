"""The run's findings. They are made on the server, since they can stop the run and belong in its checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from gradwire.core.records import Finding, Points, Snapshot
from gradwire.server.stats.gradients import GradientWatch

MAX_FINDINGS = 64


class Health(msgspec.Struct):
    watch: GradientWatch = msgspec.field(default_factory=GradientWatch)
    findings: list[Finding] = []  # the latest first
    news: list[Finding] = []
    stale_validations: int = 0
    since_best: dict[str, int] = {}  # validations, by who made them
    is_level: bool = False
    same_bottleneck: int = 0

    def stop_reason(self, patience: int | None, has_validation: bool) -> str | None:
        if patience and has_validation and self.stale_validations >= patience:
            return f"the last {patience} validations did not beat the best"
        return "the training loss has levelled off" if patience and not has_validation and self.is_level else None

    def note_validation(self, is_best: bool, by: str) -> None:
        """Each copy of a script validates, and the others' first after the best is of the same stretch of training."""
        self.since_best = {by: 0} if is_best else self.since_best | {by: self.since_best.get(by, -1 if by else 0) + 1}
        self.stale_validations = max(self.since_best.values())

    def resume(self) -> None:
        self.watch.recent.clear()
        self.stale_validations, self.since_best = 0, {}  # whoever resumes after an early stop wants to go on

    def take_news(self) -> list[Finding]:
        news, self.news = self.news, []
        return news

    def note(self, finding: Finding, seconds: float) -> None:
        earlier = next((f for f in self.findings if (f.kind, f.worker) == (finding.kind, finding.worker)), None)
        count = earlier.count + 1 if earlier else 1
        if earlier and earlier.parameter and not finding.parameter:  # only sampled batches can name one
            finding = earlier
        finding = msgspec.structs.replace(finding, count=count, seconds=seconds)
        self.findings = [finding, *(other for other in self.findings if other is not earlier)][:MAX_FINDINGS]
        if count & (count - 1) == 0:  # the 1st, 2nd, 4th, 8th time: a lasting fault must not flood the log
            self.news = [*self.news[-MAX_FINDINGS:], finding]


@dataclass
class Evidence:
    """What a check may look at, besides its event."""

    run: Snapshot
    health: Health
    window: int
    matrices: dict[str, int]
    patience: int | None
    losses: Points = field(default_factory=list)  # as of the last assessment
