"""Which audits set a worker aside, in a model so large that a random direction's cosine is about 0.001."""

import pytest

from gradwire.server.guard.evidence import Audit, evidence_against

UNEVEN = [0.13, 0.08, 0.04, 0.05, 0.006, -0.002]


@pytest.mark.parametrize(
    ("cosines", "other", "is_harmful"),
    [
        ([-0.0005, 0.0006, -0.0018, 0.0023, 0.0004], UNEVEN, True),
        ([-0.0005, 0.0006], UNEVEN, False),
        ([0.01, -0.02, 0.03, -0.03, 0.004], UNEVEN, False),
        ([0.004, 0.006, 0.003, 0.005, 0.004], UNEVEN, False),
        ([-0.0005, 0.0006, -0.0018, 0.0023, 0.0004], [0.002, -0.003, 0.001, 0.004, -0.001], False),
    ],
    ids=["noise", "too few audits", "honest and unlucky", "a thin codec", "nobody learns any more"],
)
def test_noise_is_told_from_weak_honest_pushes(cosines, other, is_harmful):
    own, theirs = ([Audit([], cosine, 0.001) for cosine in each] for each in (cosines, other))
    assert bool(evidence_against(own, theirs)) == is_harmful
