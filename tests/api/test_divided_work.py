"""Copies of a script share out each epoch, if their data is the same. In virtual time."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import gradwire
from gradwire.core.errors import GradwireError, UsageError
from gradwire.protocol.messages import Dataset as Declared
from gradwire.server.storage.manifest import Manifest
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from gradwire.worker.script.data import sources
from gradwire.worker.script.data.randomness import Seeds
from harness import read_model
from loops import EXACT
from simulated import STEP, seen, simulation

ROWS = 96


def table_script(make_loader, epochs=2, step=STEP, log=None, index=None):
    """Each sample adds 1 to its own weight. It returns the batches of each epoch."""
    model, read = nn.ParameterList([torch.zeros(3 * ROWS)]), [] if log is None else log
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=1.0), make_loader()
    with gradwire.join(model, optimizer, server=ADDRESS) as run:
        for _ in range(epochs):
            read.append([])
            for batch in run.batches(loader):
                torch.rand(run.index + 1), random.random()  # as dropout would
                sleep(step)
                read[-1].append(batch.tolist())
                optimizer.zero_grad(), (-model[0][batch].sum()).backward(), optimizer.step()
    return read


def run_copies(*scripts, **settings):
    with simulation(None, **{"min_workers": len(scripts), **EXACT, **settings}) as running:
        started = [running.spawn(f"w{number}", script) for number, script in enumerate(scripts)]
        summary = running.finish()
        return [each.outcome.result(0) for each in started], summary, running


def rows(epochs):
    return sorted(row for epoch in epochs for batch in epoch for row in batch)


class Stream(IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        left = list(range(self.first, self.first + ROWS - 1))
        while left:
            yield left.pop(random.randrange(len(left)))


class Buckets:
    """With a generator of its own, and another number of batches in each epoch."""

    def __init__(self):
        self.random = random.Random(1)

    def __len__(self):
        return ROWS // 4

    def __iter__(self):
        order = self.random.sample(range(ROWS), ROWS)
        while order:
            size = self.random.randint(2, 6)
            batch, order = order[:size], order[size:]
            yield batch


class Wrapping(DataLoader):
    def __iter__(self):
        return (batch + 1 for batch in super().__iter__())


LOADERS = {
    "in order": (lambda: DataLoader(range(ROWS), 5), range(ROWS)),
    "shuffled": (lambda: DataLoader(range(ROWS), 4, shuffle=True), range(ROWS)),
    "seeded by copy": (
        lambda: DataLoader(range(ROWS), 4, True, generator=torch.Generator().manual_seed(random.getrandbits(30))),
        range(ROWS),
    ),
    "weighted": (
        lambda: DataLoader(range(ROWS), 4, sampler=WeightedRandomSampler([1, 0] * (ROWS // 2), ROWS // 2, False)),
        range(0, ROWS, 2),
    ),
    "buckets": (lambda: DataLoader(range(ROWS), batch_sampler=Buckets()), range(ROWS)),
    "collated": (
        lambda: DataLoader(range(ROWS), 4, collate_fn=lambda each: 2 * torch.tensor(each)),
        range(0, 2 * ROWS, 2),
    ),
    "subclass": (lambda: Wrapping(range(ROWS), 4, shuffle=True), range(1, ROWS + 1)),
    "stream": (lambda: DataLoader(Stream(), 4), range(ROWS - 1)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_row_is_read_once_an_epoch_and_by_speed(kind):
    make, expected = LOADERS[kind]
    scripts = [lambda step=step: table_script(make, 3, step) for step in (STEP, STEP, 4 * STEP)]
    read, summary, running = run_copies(*scripts)
    for epoch in zip(*read, strict=True):
        assert rows(epoch) == list(expected)
    assert (summary["status"], summary["samples"], summary["epochs"]) == (
        "completed",
        3 * len(expected),
        pytest.approx(3),
    )
    assert 0 < 2 * len(rows(read[2])) < len(rows(read[0]))
    assert [event["is_shared"] for event in seen(running, "data")] == [True] * 3


def test_a_slow_partner_does_not_make_the_run_longer():
    def seconds(*steps):
        scripts = [lambda step=step: table_script(lambda: DataLoader(range(ROWS), 1), 3, step) for step in steps]
        return run_copies(*scripts)[1]["train_seconds"]

    assert seconds(STEP, 4 * STEP) < 0.87 * seconds(STEP)


def test_the_loaders_own_workers_load_the_batches():
    def read(source, places):
        return [source.read(place, places[number + 1 :]).batches[0] for number, place in enumerate(places)]

    loader = DataLoader(range(ROWS), 4, num_workers=2, collate_fn=with_worker, multiprocessing_context="fork")
    source = sources.open_source(loader, sources.Cut(), Seeds(0, 0, 0), 0)
    source.read((0, 0), [(0, 1), (0, 2), (0, 3)])  # which then go to another copy
    batches = read(source, [(0, 9), (0, 4), (0, 20), (0, 23)]) + read(source, [(0, 5)])
    source.rest()
    assert [batch[0] for _, batch in batches] == [36, 16, 80, 92, 20]
    assert {worker for worker, _ in batches} == {0, 1}


def with_worker(batch):
    return torch.utils.data.get_worker_info().id, batch


@pytest.mark.parametrize("kind", ["shuffled", "buckets", "stream"])
def test_a_killed_copys_rows_go_to_the_others_and_a_late_one_helps(kind, monkeypatch):
    monkeypatch.setattr(sources, "_KEPT_BYTES", 50_000)  # so that a stream must be read again
    make, expected = LOADERS[kind]
    with simulation(None, min_workers=2, scaling="none", **EXACT) as running:
        lost = []
        stays = running.spawn("stays", lambda: table_script(make, 4, 3 * STEP))
        killed = running.spawn("killed", lambda: table_script(make, 4, log=lost))
        running.run_until(lambda: len(lost) == 2 and len(lost[1]) == 3)
        killed.kill()
        running.run_until(seconds=1)
        late = running.spawn("late", lambda: table_script(make, 4))
        summary = running.finish()
        table = read_model(running.folder)["0"]
    assert (summary["status"], summary["samples"]) == ("completed", 4 * len(expected))
    assert late.outcome.result()[0] == [] and late.outcome.result()[3]
    for epoch in range(4):
        logs = (stays.outcome.result(), late.outcome.result(), [*lost, [], []])
        assert set(rows(log[epoch] for log in logs)) == set(expected)
    assert table[list(expected)].min() > 0


@pytest.mark.parametrize(
    "make", [lambda first: DataLoader(range(first, first + ROWS), 4, True), lambda first: DataLoader(Stream(first), 4)]
)
@pytest.mark.parametrize("firsts", [(0, ROWS), (0, ROWS, 0)])
def test_data_of_the_same_length_that_differs_is_kept_whole(make, firsts):
    read, summary, running = run_copies(*(lambda first=first: table_script(lambda: make(first)) for first in firsts))
    everything = [row for first in set(firsts) for batch in make(first) for row in batch.tolist()]
    assert rows([epoch for copy in read for epoch in copy]) == sorted(2 * everything)
    assert summary["status"] == "completed"
    assert sum(event["is_shared"] for event in seen(running, "data")) == 2 * (len(firsts) == 3)


def test_one_differing_row_is_enough():
    datasets = [list(range(ROWS)), [*range(ROWS - 1), ROWS]]
    read, _, _ = run_copies(*(lambda data=data: table_script(lambda: DataLoader(data, 4), 1) for data in datasets))
    assert [rows(each) for each in read] == datasets


def test_a_fingerprint_differs_from_run_to_run():
    source = sources.open_source(DataLoader(range(ROWS), 4), sources.Cut(), Seeds(0, 0, 0), 0)
    assert source.describe("a") == source.describe("a")
    assert not set(source.describe("a").digests) & set(source.describe("b").digests)


@pytest.mark.parametrize("is_told", [True, False])
def test_samples_with_unseeded_noise_are_compared_by_the_rest_only_if_the_script_asks_to_share(is_told):
    class Noisy(Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return {"noise": np.random.default_rng().random(2), "seeded": torch.rand(2), "row": index}

    cut = sources.Cut(is_told_to_share=is_told)
    one, other = (sources.open_source(DataLoader(Noisy(), 4), cut, Seeds(0, 0, 0), 0).describe("a") for _ in range(2))
    assert one == other and bool(one.digests) == is_told


def test_a_site_that_began_alone_keeps_all_its_rows_when_another_comes():
    with simulation(None, **EXACT) as running:
        log = []
        running.spawn("first", lambda: table_script(lambda: DataLoader(range(ROWS), 4, True), 3, log=log))
        running.run_until(lambda: len(log) == 2 and len(log[1]) == 3)
        second = running.spawn("second", lambda: table_script(lambda: DataLoader(range(ROWS, 2 * ROWS), 4), 3))
        summary = running.finish()
    assert [rows([epoch]) for epoch in log] == 3 * [list(range(ROWS))]
    assert rows(second.outcome.result()) == sorted(3 * list(range(ROWS, 2 * ROWS)))
    assert (summary["status"], summary["samples"]) == ("completed", 6 * ROWS)
    assert [event["is_shared"] for event in seen(running, "data", worker="first")] == [True, False]


def test_a_restarted_site_goes_on_where_the_model_has_its_data():
    def site(first, log):
        return lambda: table_script(lambda: DataLoader(range(first, first + ROWS), 4, True), 3, log=log)

    with simulation(None, min_workers=2, timeout="2s", **EXACT) as running:
        before, after = [], []
        running.spawn("stays", site(0, []))
        killed = running.spawn("killed", site(ROWS, before))
        running.run_until(lambda: len(before) == 2 and len(before[1]) == 11)
        killed.kill()
        running.run_until(lambda: running.server.snapshot.workers["killed"].state == "left")
        running.spawn("again", site(ROWS, after))
        summary = running.finish()
    counts = Counter(rows(before + after))
    assert after[0] == [] and min(counts.values()) == 3 and sum(counts.values()) <= 3 * ROWS + 4 * 4
    assert (summary["status"], summary["samples"]) == ("completed", 6 * ROWS)


def test_a_resumed_run_goes_on_in_mid_epoch():
    make, logs = LOADERS["shuffled"][0], [[], [], [], []]
    for attempt, own in enumerate((logs[:2], logs[2:])):
        with simulation(None, min_workers=2, out="run", resume=bool(attempt), **EXACT) as running:
            for number, log in enumerate(own):
                running.spawn(f"w{number}", lambda log=log: torch.seed() and table_script(make, 3, log=log))
            if not attempt:
                running.run_until(lambda: len(logs[0]) == 2 and len(logs[0][1]) == 3)
                running.spawn("owner", running.server.stop)
            summary = running.finish()
    counts = Counter(rows([epoch for log in logs for epoch in log]))
    assert (summary["status"], summary["samples"]) == ("completed", 3 * ROWS)
    assert min(counts.values()) == 3 and sum(counts.values()) <= 3 * ROWS + 2 * 4  # each was in a step at the stop


def test_the_shared_data_of_a_stored_run_is_known_by_its_length():
    stored = Manifest(id="a", settings={}, layout=[], train=None, val=None, recipe={"shared": [95, 4, True]})
    assert stored.shared == Declared(23, 92, [], "")


def test_the_same_data_in_other_batches_is_refused():
    with simulation(None, **EXACT) as running:
        running.spawn("first", lambda: table_script(lambda: DataLoader(range(ROWS), 4)))
        running.run_until(seconds=1)
        other = running.spawn("other", lambda: table_script(lambda: DataLoader(range(ROWS), 8)))
        assert running.finish()["status"] == "completed"
    with pytest.raises(GradwireError, match="96 samples in 12 batches here, and in 24"):
        other.outcome.result()


def test_accelerate_steps_with_every_row():
    accelerate = pytest.importorskip("accelerate")

    def script():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=5)
        model, stepped, pending = nn.Linear(1, 1), [], []
        loader, optimizer = DataLoader(range(ROWS), 4, shuffle=True), torch.optim.SGD(model.parameters(), lr=0.01)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for batch in run.batches(loader):
                sleep(STEP)
                with accelerator.accumulate(
                    model
                ):  # Accelerate's state is the process's, so no other copy runs in here
                    accelerator.backward(model(batch[:, None].float()).mean())
                    pending += batch.tolist()
                    stepped, pending = (stepped + pending, []) if accelerator.sync_gradients else (stepped, pending)
                    optimizer.step(), optimizer.zero_grad()
        return stepped

    def other():
        model = nn.Linear(1, 1)
        optimizer, read = torch.optim.SGD(model.parameters(), lr=0.01), []
        with gradwire.join(model, optimizer, server=ADDRESS) as run:
            for batch in run.batches(DataLoader(range(ROWS), 4, shuffle=True)):
                (
                    sleep(STEP),
                    read.extend(batch.tolist()),
                    model(batch[:, None].float()).mean().backward(),
                    optimizer.step(),
                )
        return read

    (stepped, read), _, _ = run_copies(script, other)
    assert len(stepped) % 20 and read and sorted(stepped + read) == list(range(ROWS))


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(1)])
def test_plain_loops_over_one_shuffled_loader_read_in_orders_of_their_own(generator):
    def script():
        model, read = nn.Linear(1, 1), []
        optimizer, loader = (
            torch.optim.SGD(model.parameters(), 0.01),
            DataLoader(range(ROWS), 4, True, generator=generator()),
        )
        with gradwire.join(model, optimizer, server=ADDRESS):
            torch.manual_seed(0)  # the copies are threads here
            for batch in loader:
                read += batch.tolist()
                sleep(STEP), model(batch[:, None].float()).mean().backward(), optimizer.step()
        return read

    orders, _, _ = run_copies(script, script, script)
    assert len({tuple(order[:8]) for order in orders}) == 3
    assert all(sorted(order) == list(range(ROWS)) for order in orders)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((DataLoader(range(4)), 2), "takes the loader alone"), ((range(4),), "or a batch size"), ((3,), "not a int")],
)
def test_what_cannot_give_batches_is_named(arguments, complaint):
    model = nn.Linear(1, 1)
    with gradwire.join(model, torch.optim.SGD(model.parameters())) as run, pytest.raises(UsageError, match=complaint):
        run.batches(*arguments)
