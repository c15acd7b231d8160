"""The open round, and when it closes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gradwire.core.plan import Plan
from gradwire.server.ledger import Ledger, Ticket
from gradwire.server.member import Member

_GRACE_PERIODS = 1.0  # for the others, once the first expected push is in
_LONE_PERIODS = 3.0  # for anyone expected, when only slow workers have pushed
_MIN_GRACE_SECONDS = 0.05


@dataclass
class Round:
    until: int | None = None  # in lockstep, it holds the batches below this number
    expected: set[Member] = field(default_factory=set)
    tickets: list[tuple[Member, Ticket]] = field(default_factory=list)
    included: dict[Member, int] = field(default_factory=dict)  # the id of each contributor's last push
    pushed_at: dict[Member, float] = field(default_factory=dict)
    deadline: float = math.inf

    def accept(self, member: Member, push_id: int, tickets: list[Ticket], now: float, period: float) -> None:
        self.tickets += [(member, ticket) for ticket in tickets]
        self.included[member], self.pushed_at[member] = push_id, now
        periods = _GRACE_PERIODS if member in self.expected else _LONE_PERIODS
        self.deadline = min(self.deadline, now + max(periods * period, _MIN_GRACE_SECONDS))
        self.expected.discard(member)

    def is_due(self, plan: Plan, ledger: Ledger, now: float) -> bool:
        if plan.closing == "batches":
            assert self.until is not None
            has_all = ledger.count_open_below(self.until) == len(self.tickets)
            return has_all and (bool(self.tickets) or not ledger.is_complete)
        return bool(self.tickets) and (plan.closing == "push" or not self.expected or now >= self.deadline)

    def holdouts(self, present: list[Member]) -> list[str]:
        """Who the round is waiting for."""
        if self.until is not None:
            return [m.name for m in present if min((*m.leased, *m.computed), default=self.until) < self.until]
        return sorted(member.name for member in self.expected) if self.tickets else []
