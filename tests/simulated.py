"""Runs in virtual time, for tests that judge quality or timing. A busy machine changes nothing in them."""

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire.core.job.source import open_job
from gradwire.simulation import run
from gradwire.simulation.scheduler import sleep

STEP = 0.08


def simulation(job, link=run.FAST_LINK, **settings):
    return run.Simulation(open_job(job), link, **settings)


def simulate(job, workers=4, link=run.FAST_LINK, step=STEP, **settings):
    """`workers` is their number, or the seconds of each one's step."""
    return run.simulate(open_job(job), [step] * workers if isinstance(workers, int) else workers, link, **settings)


def simulate_copies(loop, count=2, **settings):
    """What each copy of `loop(settings)` returns, and then the summary. The run's folder is `run`."""
    with (
        register_optimizer_step_pre_hook(lambda *_: sleep(STEP)),
        simulation(None, **{"min_workers": count, "out": "run", **settings}) as running,
    ):
        started = [running.spawn(f"w{number}", lambda: loop({"server": run.ADDRESS})) for number in range(count)]
        summary = running.finish()
        return [each.outcome.result(0) for each in started], summary


def train_until(running, is_enough):
    running.run_until(is_enough, seconds=120)
    assert is_enough()


def seen(running, kind, /, **fields):
    """Of a run that has ended; callbacks hear of events on a thread of their own."""
    return [e for e in running.events if e["event"] == kind and all(e.get(k) == v for k, v in fields.items())]


def loss(summary):
    return summary["validation"]["loss"]
