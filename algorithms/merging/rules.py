"""The merge rules. A round gets the first that suits its plan."""

from gradwire.algorithms.merging.mean import Mean
from gradwire.algorithms.merging.merge import Merge, Zeros
from gradwire.algorithms.merging.sender_mean import SenderMean
from gradwire.core.plan import Plan

RULES: tuple[type[Merge], ...] = (SenderMean, Mean)


def start_merge(plan: Plan, size: int, zeros: Zeros) -> Merge:
    return next(rule for rule in RULES if rule.suits(plan))(plan, size, zeros)
