"""Scripts and their server under kills and restarts. Each step adds 1 to a weight of its own."""

import contextlib
import signal
import sys
import threading
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import gradwire
from gradwire.algorithms.merging import rules
from gradwire.algorithms.merging.merge import Merge
from gradwire.core.errors import GradwireError
from gradwire.core.model import fragments
from gradwire.core.tensors.checksum import BLOCK
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from gradwire.worker.script import joining
from gradwire.worker.sync.replica import Replica
from harness import PATIENCE, Cluster, Command, free_port, in_thread, read_model, read_summary, wait_until
from loops import EXACT, accuracy, batches, copies, findings, mlp, step, where
from reference import assert_same_weights
from simulated import STEP, seen, simulate_copies, simulation

STEPS = 60
KNOB = torch.linspace(1, 2, 8)


class Sum(Merge):
    """In place of the mean, so that a step which counts once shows as 1."""

    def add(self, delta, weight, sender):
        self.total = delta.dense() + getattr(self, "total", 0)
        self.weights.append(weight)

    def as_vector(self):
        return self.total


class Killed(BaseException):
    pass


class World:
    def __init__(self, monkeypatch, folder, loops=2, **flags):
        monkeypatch.setattr(rules, "RULES", (Sum,))
        self.flags = {"bind": f"127.0.0.1:{free_port()}", "out": folder, "resume": True, "min_workers": loops}
        self.flags |= {"scaling": "none"} | flags
        self.cluster, self.loops, self.taken = Cluster(None, **self.flags), loops, set()

    def crash(self):
        """As SIGKILL does: the server tells nobody, and saves nothing."""
        server = self.cluster.server
        server._announce_end = server._runtime.finish = lambda *_: None
        server.fail(GradwireError("killed"))
        with self.cluster, pytest.raises(GradwireError, match="killed"):
            self.cluster.finish()
        self.cluster = Cluster(None, **self.flags | {"min_workers": 1})

    def loop(self, before_step=lambda index, number, model: None, is_shared=False, first=0):
        """If `before_step` raises Killed, it dies without a word."""
        model = nn.ParameterDict({"table": torch.zeros(self.loops * STEPS), "knob": KNOB.clone()})
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with contextlib.suppress(Killed), gradwire.join(model, optimizer, server=self.flags["bind"]) as run:
            own = range(run.index * STEPS + first, (run.index + 1) * STEPS)
            for number, place in enumerate(run.batches(range(self.loops * STEPS), 1) if is_shared else own, first):
                try:
                    before_step(run.index, number, model)
                except Killed:
                    run._loop.client._say_goodbye = lambda **_: None
                    raise
                self.taken.add(int(place))
                optimizer.zero_grad(), (-model["table"][place].sum()).backward(), optimizer.step()
            return model

    def finish(self, *started):
        try:
            models = [each.result(PATIENCE) for each in started]
            summary = self.cluster.finish()
        finally:
            self.cluster.__exit__()
        final = read_model(self.cluster.folder)
        for model in filter(None, models):
            assert_same_weights(model.state_dict(), final, tolerance=0)
        counts = final["table"].round()
        torch.testing.assert_close(final["table"], counts, atol=0.02, rtol=0)
        assert set(counts.tolist()) <= {0, 1}
        return summary, final, len(self.taken) - int(counts.sum())


PLANS = [EXACT, {"up": "int8", "down": "int8", "local_steps": 1}, {"up": "topk:0.2", "local_steps": 5}]
EDITS = [
    lambda model: model["knob"].data.mul_(2),
    lambda model: model["knob"].data.copy_(KNOB.flip(0)),
    lambda model: model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}),
]


@settings(max_examples=20, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    plan=st.sampled_from(PLANS),
    is_shared=st.booleans(),
    edit=st.sampled_from(EDITS),
    edit_at=st.integers(0, 20),
    mishap=st.sampled_from(["none", "crash", "kill", "kill and restart", "cut"]),
    mishap_at=st.integers(22, 45),
)
def test_each_step_counts_once_or_is_reported_lost(
    monkeypatch, tmp_path_factory, plan, is_shared, edit, edit_at, mishap, mishap_at
):
    world = World(monkeypatch, tmp_path_factory.mktemp("run"), timeout="2s", **plan)
    have_edited, lock, started = threading.Barrier(2), threading.Lock(), []

    def before_step(index, number, model):
        edit(model) if number == edit_at else None
        have_edited.wait(PATIENCE) if number == 21 else None  # a killed server forgets which edits it has counted
        if number != mishap_at or mishap == "none" or not lock.acquire(blocking=False):
            return
        if mishap == "crash":
            world.crash()
        elif mishap == "cut":
            for peer in list(world.cluster.server._peers.admitted):
                world.cluster.server._link.drop(peer, "cut")
        else:
            if mishap == "kill and restart" and not is_shared:
                started.append(in_thread(restart, number))
            raise Killed

    def restart(number):
        wait_until(lambda: world.cluster.seen("worker", state="left"))
        return world.loop(first=number)

    loops = [in_thread(world.loop, before_step, is_shared) for _ in range(2)]
    for each in loops:
        each.result(PATIENCE)
    summary, final, missing = world.finish(*loops, *started)
    assert missing <= summary["lost_steps"] <= (0 if is_shared or mishap == "none" else 6 * plan["local_steps"])
    assert summary["status"] == ("stopped" if mishap == "kill" and not is_shared else "completed")
    edit(expected := nn.ParameterDict({"knob": KNOB.clone()}))
    torch.testing.assert_close(final["knob"], expected["knob"].data, atol=0.02, rtol=0)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_killed_server_loses_only_the_push_under_way(monkeypatch, has_checkpoint):
    def before_step(index, number, model):
        if number == 10 and has_checkpoint:
            world.cluster.server._runtime.saver.ask()
        if number == 50:
            wait_until(lambda: not has_checkpoint or world.cluster.seen("checkpoint"))
            world.crash()

    def noted(replica, header, *rest):
        """A lone loop trains on until its push is answered, so the next one's size depends on the timing."""
        pushed.append(header.own_batches) if len(world.taken) <= 50 else None
        push(replica, header, *rest)

    pushed, push = [], Replica.push
    monkeypatch.setattr(Replica, "push", noted)
    world = World(monkeypatch, "run", loops=1, **EXACT)
    summary, _, missing = world.finish(in_thread(world.loop, before_step))
    assert missing == summary["lost_steps"] in (0, pushed[-1])
    assert (summary["status"], summary["batches"]) == ("completed", STEPS - missing)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("way", "size"), [("down", 400), ("down", 2 * BLOCK), ("up", 2 * BLOCK)])
def test_a_loop_whose_link_lags_after_a_long_pause_loses_no_step(way, size, plan, monkeypatch):
    """The other has gone on, so its next push is old, and a pull may cost less than the updates that it lacks."""

    def loop(index):
        model = nn.ParameterList([torch.zeros(size)])
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with gradwire.join(model, optimizer, server=ADDRESS):
            for number in range(200):
                sleep(12 if (index, number) == (1, 10) else STEP)
                optimizer.zero_grad(), (-model[0][200 * index + number :: 400].sum()).backward(), optimizer.step()

    monkeypatch.setattr(rules, "RULES", (Sum,))
    monkeypatch.setattr(fragments, "LEAST_WEIGHTS", BLOCK)
    with simulation(None, min_workers=2, timeout="6s", scaling="none", out="run", **plan) as running:
        wire = running.new_wire("100mbit,20ms")
        running.spawn("steady", lambda: loop(0)), running.spawn("lagging", lambda: loop(1), wire)
        running.run_until(seconds=8)
        getattr(wire, way).delay += 5
        running.run_until(seconds=5)
        getattr(wire, way).delay -= 5
        summary = running.finish()
    assert (summary["status"], summary["batches"], summary["lost_steps"]) == ("completed", 400, 0)
    assert len(seen(running, "worker", state="joining")) == 2  # no connection broke
    torch.testing.assert_close(read_model("run")["0"], torch.ones(size), atol=0.02, rtol=0)


def test_a_resumed_run_with_no_checkpoint_starts_from_the_scripts_weights():
    def open_block(model, body):
        with gradwire.join(model, torch.optim.SGD(model[3].parameters()), **where(cluster)):
            return body()

    with Cluster(None, out="run") as cluster, pytest.raises(GradwireError):
        with pytest.raises(ZeroDivisionError):
            open_block(mlp(), lambda: 1 / 0)
        cluster.server.fail(GradwireError("no script is left"))
        cluster.finish()
    with Cluster(None, out="run", resume=True) as cluster:
        open_block(model := mlp(seed=3), lambda: None)
    assert_same_weights(model.state_dict(), mlp(seed=3).state_dict(), tolerance=0)


@pytest.mark.parametrize(
    ("lengths", "is_told", "has_loader"), [((90, 90), False, False), ((40, 160), True, False), ((40, 160), False, True)]
)
def test_loops_on_private_data_end_together(lengths, is_told, has_loader):
    def loop(index):
        model, length = mlp(), lengths[index]
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        data = list(batches(index, length // 2))
        with gradwire.join(model, optimizer, steps=length if is_told else None, **where(cluster)):
            for _ in range(2):
                for batch in DataLoader(data, None) if has_loader else data:
                    for _ in range(0 if index else 20):  # a slower machine
                        model(batch[0])
                    step(model, optimizer, batch)
                    done[index] += 1 / length
                    leads.append(abs(done[0] - done[1]))

    done, leads = [0.0, 0.0], []
    with Cluster(None, min_workers=2, **EXACT | {"local_steps": 1}) as cluster:
        for each in [in_thread(loop, index) for index in range(2)]:
            each.result(PATIENCE)
        assert not findings(cluster.finish(), "tail")
    assert max(leads) < 0.15
    assert [len(each["by"]) for each in cluster.seen("round")][-10:] == [2] * 10


def test_level_loops_push_every_fragment(monkeypatch):
    def loop(settings):
        model = nn.ParameterList([torch.zeros(2 * BLOCK)])
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with gradwire.join(model, optimizer, **settings) as run:
            for number in range(21):
                optimizer.zero_grad(), (-model[0][21 * run.index + number :: BLOCK].sum()).backward(), optimizer.step()
            have_stepped.wait(PATIENCE)  # a step after the other loop's end has no partner, and counts whole

    have_stepped = threading.Barrier(2)
    monkeypatch.setattr(fragments, "LEAST_WEIGHTS", BLOCK)
    with Cluster(None, min_workers=2, scaling="none", **EXACT) as cluster:
        copies(loop, cluster)
    assert read_model(cluster.folder)["0"].view(2, -1)[:, :42].unique().tolist() == [0.5]


def test_a_long_tail_of_one_loop_is_named():
    def loop(settings):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradwire.join(model, optimizer, **settings) as run:
            for batch in batches(run.index, (10, 100)[run.index]):
                step(model, optimizer, batch)

    _, summary = simulate_copies(loop, **EXACT)
    assert "join(steps=...)" in findings(summary, "tail")[0]["text"]


FOLDS = """
import torch, gradwire
from loops import batches, mlp, step

for fold in range(3):
    model = mlp(fold)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwire.join(model, optimizer) as run:
        assert torch.equal(model[0].weight, mlp(fold)[0].weight)
        for batch in batches(run.index + 5, 60 + fold):
            step(model, optimizer, batch)
    torch.save(model.state_dict(), f"{run.index}-{fold}.pt")
"""


@pytest.mark.parametrize("command", ["launch", "serve"])
def test_each_block_of_a_script_is_a_run(shell, tmp_path, monkeypatch, command):
    (tmp_path / "folds.py").write_text(FOLDS)
    if command == "launch":
        shell.start("launch", "folds.py", "--workers", 2, "--out", "run").finish()
    else:
        server = shell.start("serve", "--bind", address := f"127.0.0.1:{free_port()}", "--out", "run", "--stay")
        monkeypatch.setenv("GRADWIRE_SERVER", address)
        exec(FOLDS, {})
        server.process.terminate(), server.finish()
    for fold, folder in enumerate(["run", "run/block-2", "run/block-3"]):
        summary, model = read_summary(folder), mlp()
        assert (summary["status"], summary["batches"]) == ("completed", (60 + fold) * (1 + (command == "launch")))
        assert_same_weights(read_model(".", f"0-{fold}.pt"), read_model(folder), tolerance=0)
        model.load_state_dict(read_model(folder))
        assert accuracy(model) > 0.6
    assert not (tmp_path / "run" / "block-4").exists()


def test_a_copy_that_comes_just_after_the_end_starts_no_other_run(shell, tmp_path, monkeypatch):
    def train():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with gradwire.join(model, optimizer, server=address):
            step(model, optimizer, next(batches(1, 1)))

    server = shell.start("serve", "--bind", address := f"127.0.0.1:{free_port()}", "--out", "run")
    train()
    monkeypatch.setattr(joining, "_blocks", Counter())  # as in another process
    with pytest.raises(GradwireError, match="has ended without this copy; its weights are in the run folder"):
        train()
    server.finish()
    assert read_summary("run")["status"] == "completed"
    assert not (tmp_path / "run" / "block-2").exists()


SLEEPER = """
import sys, torch, gradwire
from gradwire.worker.script import joining
from loops import batches, mlp, step

joining._REFUSED_SECONDS = 0.5
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with gradwire.join(model, optimizer, server=sys.argv[1]):
    while True:
        step(model, optimizer, next(batches(1, 1)))
"""


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_script_that_wakes_after_its_run_has_ended_exits(tmp_path):
    with contextlib.ExitStack() as stack:
        with Cluster(None, timeout="3s") as cluster:
            script = Command([sys.executable, "-c", SLEEPER, where(cluster)["server"]], tmp_path / "log")
            stack.callback(script.process.kill)
            wait_until(lambda: cluster.seen("round"))
            script.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: cluster.seen("worker", state="left"))
        script.process.send_signal(signal.SIGCONT)
        assert "while this script was asleep" in script.finish(code=1)
