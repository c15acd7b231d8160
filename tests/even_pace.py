"""For tests whose result would depend on which thread the system lets run."""

import pytest

from gradwire.server.control.state.timing import Timing

_STEP_SECONDS = 1.0


@pytest.fixture
def even_pace(monkeypatch):
    """The server takes every step to last a second, so it waits for a worker that a busy machine has held up.

    A toy's step lasts a millisecond. By that measure a pause is hundreds of steps, and rounds rightly go on without it.
    """
    time_step = Timing.time_step
    monkeypatch.setattr(Timing, "time_step", lambda timing, _, *rest: time_step(timing, _STEP_SECONDS, *rest))
