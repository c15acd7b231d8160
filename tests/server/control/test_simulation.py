"""The coordinator and real worker sessions under random schedules, with no socket and no clock.

The model has one weight for each sample, and a batch's gradient marks its samples.
So the server's weights themselves say how often each sample was applied.
"""

import copy
import dataclasses
import heapq
import itertools
import random
from collections import Counter

import msgspec
import pytest
import torch
from torch import nn

import gradwire
from gradwire.algorithms.measurements import ModelFacts
from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.core.events import Event
from gradwire.core.job.datasets import Data
from gradwire.core.model.layout import Layout
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.rates import Schedulers
from gradwire.core.settings.declared import Settings
from gradwire.protocol import messages
from gradwire.server.control.coordinator import Coordinator
from gradwire.server.control.members.membership import Identity
from gradwire.server.control.state.actions import Drop, Send
from gradwire.server.control.state.phase import Phase
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.server.data.progress import Progress
from gradwire.server.model.global_model import GlobalModel
from gradwire.server.model.requests import PushAdded
from gradwire.server.model.true_weights import TrueWeights
from gradwire.server.model.update_log import UpdateLog
from gradwire.server.run.arithmetic import Arithmetic
from gradwire.worker.job.built_job import BuiltJob
from gradwire.worker.job.engine import Result
from gradwire.worker.job.loop import Worker
from gradwire.worker.offers import OwnModel
from gradwire.worker.session import OwnSteps, Session
from gradwire.worker.sync.replica import Replica
from gradwire.worker.sync.shard import Shard

SCHEDULES_PER_CASE = 200
MISHAPS = ("join", "death", "cut", "freeze", "jam", "crash")
CPU = torch.device("cpu")


class Adder:
    """In place of an optimizer."""

    is_adaptive = is_plain = is_torchs = True
    rate, schedulers = 1.0, Schedulers([], [])

    def __init__(self, weights):
        self.weights = weights

    def step(self, gradients, *_):
        self.weights.pieces[0] += gradients[0]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class CountingModel(GlobalModel):
    """Sums what the real one averages."""

    def gather(self, pushes, contribution, plan):
        pushes = super().gather(pushes, dataclasses.replace(contribution, weight=0.0), plan)
        marks = contribution.delta.dense() * (contribution.weight if plan.payload == "gradient" else 1)
        pushes.marks = getattr(pushes, "marks", 0) + marks
        return pushes

    def step(self, pushes, *arguments):
        self.true[pushes.fragment.span] += pushes.marks.round()
        return super().step(pushes, *arguments)


class World:
    def __init__(self, seed, mode, tally):
        self.random, self.tally = random.Random(seed), tally
        pick = self.random
        self.samples, self.epochs = pick.randint(1, 40), pick.randint(1, 2)
        self.job = gradwire.Job(model=self.model, train=lambda: range(self.samples), batch_size=pick.randint(2, 4))
        options = {
            "sync": {"round_batches": pick.choice([None, 1, 3])},
            "async": {"staleness": pick.choice([None, 0, 2])},
            "local": {"local_steps": pick.randint(1, 4)},
            "auto": {},
        }[mode]
        self.settings = Settings(mode=mode, up="none", down="none", timeout=0.6, seed=seed, **options)
        self.now, self.queue, self.ids = 1.0, [], itertools.count(1)
        self.workers, self.peers = [], {}
        self.checkpoint, self.modes = None, set()
        self.start_server()

    def model(self):
        return nn.ParameterList([torch.zeros(self.samples)])

    def later(self, time, function, *arguments):
        heapq.heappush(self.queue, (time, next(self.ids), function, arguments))

    def start_server(self):
        layout = Layout(self.model())
        weights = TrueWeights(layout, CPU)
        self.global_model = model = CountingModel(weights, Adder(weights))
        self.arithmetic, self.answered_at, state = Arithmetic(model, Trusting()), 0, copy.deepcopy(self.checkpoint)
        if state:
            model.load_state_dict(state["model"])
        version = state["rounds"] if state else 0
        facts, log = ModelFacts(layout.shapes, True), UpdateLog(version, model.view_checksum, layout.pull_bytes(), 1)
        progress = Progress(self.epochs, None, lambda before, after: 1.0)
        digests = (layout.fingerprint, layout.frozen_digest(), model.buffers_digest())
        identity = Identity(f"server-{next(self.ids)}", *digests, version)
        self.core = Coordinator(self.settings, facts, log, progress, identity, state=state)
        start = self.core.ledger.restart_point
        self.feeder = Feeder(DataShape.of(self.job, Data(self.job, "train", 0)), self.settings.seed, self.epochs, start)
        for worker in list(self.peers.values()):
            worker.connect()

    def run(self):
        pick = self.random
        for _ in range(pick.randint(1, 3)):
            SimulatedWorker(self)
        for _ in range(pick.randint(0, 8)):
            self.later(1 + pick.expovariate(1.5), self.mishap)
        self.tick()
        while self.core.lifecycle.phase is not Phase.ENDED:
            assert self.now < 2000, "the run does not end"
            self.now, _, function, arguments = heapq.heappop(self.queue)
            function(*arguments)
        return self.global_model.true.tolist()

    def tick(self):
        if not any(worker.alive for worker in self.workers):
            SimulatedWorker(self)
        if self.random.random() < 0.3:
            self.checkpoint = copy.deepcopy({**self.core.state_dict(), "model": self.global_model.state_dict()})
        self.advance()
        self.later(self.now + 0.2, self.tick)

    def mishap(self):
        worker, kind = self.random.choice(self.workers), self.random.choice(MISHAPS)
        self.tally[kind] += 1
        if kind == "join":
            SimulatedWorker(self)
        elif kind == "crash":
            self.start_server()
        elif kind == "jam":
            worker.last_arrival["up", messages.Lane.MODEL] = self.now + self.random.uniform(0.2, 3)
        elif kind == "freeze":
            worker.busy_until = self.now + self.random.uniform(0.2, 3)
        else:
            worker.alive &= kind == "cut"
            self.later(self.now + self.random.uniform(0, 1), self.at_server, self.core, worker.peer, None, None)
            worker.connect()

    def at_server(self, core, peer, message, body):
        if core is not self.core:
            return
        if message is None:
            core.leave(peer, "lost")
        elif isinstance(message, messages.Join):
            core.join(peer, message, self.now) if peer in self.peers else None
        elif isinstance(message, messages.Probed):
            if worker := core.workers.by_peer.get(peer):
                core.note_probe(worker, message.seconds, message.seconds, self.now)
        else:
            core.hear(peer, message, body, self.now)
        self.advance()

    def calculate(self, core, request):
        if core is self.core and core.lifecycle.phase is not Phase.ENDED:
            if answer := self.arithmetic.answer(request):
                core.answered(answer, self.now)
            self.advance()

    def advance(self):
        core = self.core
        while core.wants_batches:
            core.supply(*self.feeder.take())
        core.advance(self.now)
        for action in core.outbox.take():
            if isinstance(action, Event):
                event = action.as_dict(0)
                self.tally[event.get("state") or event["event"], event.get("accepted")] += 1
            elif isinstance(action, Send) and action.peer in self.peers:
                self.peers[action.peer].carry("down", action.message, action.body)
            elif not isinstance(action, Send | Drop):
                self.answered_at = max(self.answered_at, self.now + self.random.expovariate(200))
                self.later(self.answered_at, self.calculate, core, action)
        rounds = (*core.rounds.open.values(), *core.rounds.closing)
        pushed = sum(len(held.batches) for opened in rounds for held in opened.pushes)
        assert core.ledger.out == pushed + sum(len(worker.leases.numbers) for worker in core.workers.all)
        self.modes.add(core.plan.mode if core.rounds.applied else None)


class SimulatedJob(BuiltJob):
    def __init__(self, worker):
        self.seed, self.job, self.device = 0, worker.world.job, CPU
        self.replica, self.stepper = worker.replica, Adder(worker.replica.weights)
        self.engine = self.samples = worker
        self.scaler, self.own = Scaler(), OwnModel(worker.replica.layout.model)

    def follow(self, offer):
        return True


class SimulatedLoop(Worker):
    """The built-in loop, with the test in place of its client."""

    def __init__(self, worker):
        self.client, self.replica, self._built, self._on_batch = worker, worker.replica, SimulatedJob(worker), None
        self.prepare(None)


class Trusting:
    """In place of the guard, since marks are no gradients."""

    audit_seconds = 0.0

    def admit(self, request, push):
        return PushAdded(), push

    def release(self, _):
        return []

    discard = forget = release


class SimulatedWorker:
    """Stands in for a session's link, engine and samples."""

    def __init__(self, world):
        self.world, self.id = world, f"worker-{next(world.ids)}"
        self.pace, self.delay = world.random.choice([0.03, 0.05, 0.4]), world.random.choice([0.001, 0.02, 0.3])
        self.alive, self.busy_until, self.peer = True, 0.0, None
        model = world.model()
        self.replica = Replica(Shard(Weights(Layout(model), CPU)))
        world.workers.append(self)
        self.connect()

    def connect(self):
        world, held = self.world, self.replica
        world.peers.pop(self.peer, None)
        self.peer, self.session, self.inbox, self.last_arrival = next(world.ids), None, [], {}
        if self.alive:
            world.peers[self.peer] = self
            model = (held.layout.fingerprint, held.frozen_digest, held.version, held.shard.checksum())
            self.carry(
                "up",
                messages.Join(self.id, "worker", *model, True, world.random.choice(["", held.buffers_digest()])),
                (),
            )

    def carry(self, direction, message, body):
        """Late by a random time, and in order only within a lane."""
        world, lane = self.world, (direction, message.lane)
        arrival = max(world.now + world.random.expovariate(1 / self.delay), self.last_arrival.get(lane, 0))
        self.last_arrival[lane], body = arrival, memoryview(b"".join(body))
        if direction == "down":
            world.later(arrival, self.arrive, self.peer, message, body)
            return
        world.later(arrival, world.at_server, world.core, self.peer, message, body)
        if isinstance(message, messages.Push) and world.random.random() < 0.2:
            world.tally["duplicate"] += 1
            world.later(arrival + world.random.uniform(0, 0.5), world.at_server, world.core, self.peer, message, body)

    def arrive(self, peer, message, body):
        if peer != self.peer:
            return
        if isinstance(message, messages.Probe):
            self.carry("up", messages.Probed(1e-4 if self.delay < 0.1 else 1.0), ())
            return
        if isinstance(message, messages.Update | messages.Pull):
            self.carry("up", messages.Arrived(message.version, isinstance(message, messages.Pull)), ())
        self.inbox.append((message, body))
        self.turn()

    def turn(self):
        world = self.world
        if world.now < self.busy_until:
            world.later(self.busy_until, self.turn)
            return
        while self.inbox:
            message, body = self.inbox.pop(0)
            if isinstance(message, messages.Welcome):
                self.loop = SimulatedLoop(self)
                self.session = Session(self.loop, self, self.peer, message, None, OwnSteps())
            else:
                self.session.hear(message, body)
        has_pushed = self.session and self.session.work()
        if has_work := self.session and not has_pushed and self.loop.has_work(self.session):
            self.loop.train(self.session)
        if has_pushed or has_work:
            world.later(max(world.now, self.busy_until), self.turn)

    def traffic(self, peer):
        return None

    def send(self, peer, message, body=(), lazily=False):
        assert not isinstance(message, messages.Diverged | messages.Failed), message
        if isinstance(message, messages.Computed):
            message = msgspec.structs.replace(message, seconds=self.pace)
        if not isinstance(message, messages.Report):
            self.carry("up", message, body)

    def batch(self, lease, body):
        return lease.indices, False

    def compute(self, indices, samples, seed):
        self.busy_until = self.world.now + self.pace
        marks = torch.zeros(self.world.samples)
        marks[indices] = 1
        return Result(0.0, 1.0, {}, [marks], 1.0)


@pytest.mark.parametrize("first_seed", [0, SCHEDULES_PER_CASE])
@pytest.mark.parametrize("mode", ["sync", "async", "local", "auto"])
def test_each_sample_counts_once_and_the_run_ends(mode, first_seed):
    tally = Counter()
    for seed in range(first_seed, first_seed + SCHEDULES_PER_CASE):
        world = World(seed, mode, tally)
        try:
            assert world.run() == [world.epochs] * world.samples
            assert world.core.ledger.samples == world.epochs * world.samples
            tally["both modes"] += {"sync", "local"} <= world.modes
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    for fault in (*MISHAPS, "duplicate", ("stalled", None), ("push", False)):
        assert tally[fault] >= 5, f"{fault} hardly ever happened"
    assert mode != "auto" or tally["both modes"] >= 5
