"""Time in which nobody trains counts towards --max-time, and not towards the schedule."""

import pytest

import toy_job
from gradwire.server.data.progress import Progress
from simulated import STEP, simulation

NOTHING = (0.0, 0)


def test_the_rest_of_the_schedule_is_spread_over_the_time_that_is_left():
    progress = Progress(None, 60.0, lambda before, after: 1 - before)
    for seconds, is_training, expected in ((15, True, 0.25), (15, False, 0.25), (15, True, 0.625), (5, False, 0.625)):
        progress.pass_time(seconds, is_training)
        assert progress.at(NOTHING) == pytest.approx(expected)
    resumed, longer = Progress(None, 60.0, progress.schedule), Progress(None, 120.0, progress.schedule)
    resumed.load_state_dict(progress.state_dict(60.0), 60.0)
    longer.load_state_dict(progress.state_dict(60.0), 120.0)
    assert (resumed.at(NOTHING), longer.at(NOTHING)) == pytest.approx((0.625, 0.3))
    progress.pass_time(10, True)
    assert progress.is_out_of_time and progress.at(NOTHING) == 1 and progress.idle == 20


def test_a_run_with_no_worker_stands_still_ends_in_time_and_says_so():
    with simulation(toy_job.job(schedule="linear"), max_time="6s") as running:
        running.add_worker(STEP)
        running.run_until(lambda: running.server.snapshot.rounds > 0)
        running.workers[0].stop()
        running.run_until(seconds=2)
        stood_at = running.server.snapshot.progress
        running.run_until(seconds=2)
        assert 0 < running.server.snapshot.progress == pytest.approx(stood_at) and stood_at < 0.5
        running.run_until(seconds=4)
        summary = running.serving.outcome.result(0)
    assert any(found["kind"] == "idle" and "with no worker" in found["text"] for found in summary["findings"])
