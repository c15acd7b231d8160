import os
import random
import threading
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import IterableDataset, TensorDataset

import gradwire
import toy_job
from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.datasets import Data
from gradwire.protocol.batches import decode_batch, encode_batch
from harness import EXACT, MODES, PATIENCE, Cluster, read_events, read_model, train, wait_until
from reference import assert_equals_one_process, assert_same_weights, fixed_order, train_alone
from simulated import simulation

every_mode = pytest.mark.parametrize("mode", MODES)
SAMPLES = 43
X, Y = toy_job.points(SAMPLES, 1).tensors
Point = namedtuple("Point", "x y")


def linear():
    model = nn.Linear(16, 4)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def make_job(**fields):
    return toy_job.job(
        SAMPLES, **{"model": linear, "sampler": fixed_order(SAMPLES), "val": None, "optimizer": "sgd"} | fields
    )


def as_pairs(read):
    def loss(model, batch):
        inputs, labels = read(batch)
        return functional.cross_entropy(model(inputs), labels), len(labels)

    return loss


class Items:
    """Not a torch Dataset, as many are not."""

    def __init__(self, make, length=SAMPLES):
        self._make, self._length = make, length

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return self._make(index)


class Stream(IterableDataset):
    def __init__(self, repeats=1):
        self._repeats = repeats

    def __iter__(self):
        return (item for _ in range(self._repeats) for item in zip(X, Y, strict=True))


FORMS = {
    "dict": (lambda i: {"x": X[i], "more": {"y": Y[i], "name": f"é{i}"}}, lambda b: (b["x"], b["more"]["y"])),
    "named tuple": (lambda i: Point(X[i], int(Y[i])), lambda b: (b.x, b.y)),
    "numpy": (lambda i: (X[i].numpy(), Y[i].numpy()[()]), lambda b: b),
    "number": (lambda i: i, lambda b: (X[b], Y[b])),
    "string": (str, lambda b: (X[[int(s) for s in b]], Y[[int(s) for s in b]])),
}


@every_mode
@pytest.mark.parametrize("form", FORMS)
def test_items_of_every_form(mode, form):
    make, read = FORMS[form]
    job = make_job(train=lambda: Items(make), loss=as_pairs(read), static=True)
    assert_equals_one_process(job, mode, {"micro_batch": 4}, alone=make_job(), epochs=2)


@every_mode
@pytest.mark.parametrize("collate", [lambda rows: pad_sequence(rows, batch_first=True), list])
def test_items_of_varying_length_with_collate(mode, collate):
    job = make_job(
        train=lambda: Items(lambda i: (X[i].repeat(i % 5 + 1, 1), Y[i])),
        collate=lambda items: (collate([x for x, _ in items]), torch.stack([y for _, y in items])),
        loss=as_pairs(lambda batch: (torch.stack([rows[0] for rows in batch[0]]), batch[1])),
    )
    assert_equals_one_process(job, mode, {"micro_batch": 4}, alone=make_job())


def test_what_collate_returns_arrives_unchanged():
    packed = pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    batch = decode_batch(encode_batch({1: np.arange(3, dtype=">i4")[::-1], "p": packed, "o": [None, b"\xff", 2.5]}))
    assert (type(batch[1]), batch[1].tolist(), batch["o"]) == (np.ndarray, [2, 1, 0], [None, b"\xff", 2.5])
    rnn = nn.GRU(2, 2)
    torch.testing.assert_close(rnn(batch["p"])[1], rnn(packed)[1])


@every_mode
def test_an_iterable_dataset_equals_one_process(mode):
    job = make_job(train=Stream, val=Stream, sampler=None)
    summary = assert_equals_one_process(job, mode, alone=make_job(sampler=None), epochs=2)
    assert summary["samples"] == 2 * SAMPLES
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"]


def test_a_repeatable_stream_resumes_where_it_stopped():
    gate, calls = threading.Event(), []

    def pause(batch, training):
        calls.append(None)
        assert len(calls) < 4 or gate.wait(PATIENCE)
        return batch

    job = make_job(train=Stream, sampler=None, transform=pause)
    with Cluster(job, out="run", epochs=2, **EXACT) as cluster:
        cluster.add_worker()
        wait_until(lambda: len(calls) == 4)
        cluster.server.stop()
        gate.set()
        assert 0 < cluster.finish()["samples"] < 2 * SAMPLES
    assert train(job, 1, out="run", resume=True)["samples"] == 2 * SAMPLES
    assert_same_weights(read_model("run"), train_alone(make_job(sampler=None), 1, epochs=2).state_dict())


@every_mode
@pytest.mark.parametrize("kind", ["torch", "plain", "iterable"])
def test_hugging_face_datasets(mode, kind):
    datasets = pytest.importorskip("datasets")
    ids = torch.randint(9, (SAMPLES, 5), generator=torch.Generator().manual_seed(0))
    table = datasets.Dataset.from_dict({"input_ids": ids.tolist(), "labels": ids.tolist(), "text": ["a"] * SAMPLES})
    dataset = {"torch": table.with_format("torch"), "plain": table, "iterable": table.to_iterable_dataset()}[kind]

    def job(source):
        order = None if kind == "iterable" else fixed_order(SAMPLES)
        return make_job(model=lambda: nn.Embedding.from_pretrained(torch.eye(9), False), train=source, sampler=order)

    def loss(model, batch):
        return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten()), batch[0].numel()

    alone = job(lambda: TensorDataset(ids))
    assert_equals_one_process(job(lambda: dataset), mode, {"micro_batch": 5}, alone=alone, loss=loss)


@every_mode
@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.skipif(os.name == "nt", reason="it needs a sparse file")
def test_a_memory_map_larger_than_memory(mode, tmp_path):
    rows, path = 2**22, tmp_path / "rows.bin"  # of 64 KiB: 256 GiB, nearly all of it holes
    chosen = np.linspace(0, rows - 1, SAMPLES).astype(int)
    np.memmap(path, np.float32, "w+", shape=(rows, 2**14))[chosen, :16] = X.numpy()
    labels, mapped = dict(zip(chosen, Y, strict=True)), np.memmap(path, np.float32, "r", shape=(rows, 2**14))
    job = make_job(
        train=lambda: Items(lambda i: (mapped[i, :16], labels.get(i, Y[0])), rows),
        sampler=lambda epoch: chosen[fixed_order(SAMPLES)(epoch)],
    )
    assert_equals_one_process(job, mode, alone=make_job())
    path.unlink()


@every_mode
def test_a_curriculum_sets_each_epochs_samples_and_order(mode):
    job = make_job(sampler=lambda epoch: [5, 5, *range(13 * (epoch + 1))], static=mode == "sync")
    assert assert_equals_one_process(job, mode, epochs=3)["samples"] == 15 + 28 + 41


def test_loader_threads_read_at_the_same_time():
    together, is_serving = threading.Barrier(2), threading.Event()

    def item(index):
        if is_serving.is_set():
            together.wait(PATIENCE)
        return X[index], Y[index]

    job = make_job(train=lambda: Items(item, 4), sampler=None, batch_size=2)
    with Cluster(job, loaders=2, round_batches=2) as cluster:
        is_serving.set()
        cluster.add_worker()
        assert cluster.finish()["samples"] == 4


SLOW_JOB = """
import multiprocessing, os, random, time
import torch, gradwire

cache = []

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        print("noise")
        cache.append(b"x" * 2**21)
        is_second_batch = len(cache) == 5 and multiprocessing.current_process().name != "MainProcess"
        time.sleep(1.1 if is_second_batch else 0.02)  # loky looks for leaks once a second
        return torch.tensor([index, os.getpid(), random.random()], dtype=torch.float64)

def loss(model, batch):
    with open("seen.txt", "a") as file:
        file.writelines(f"{int(index)} {int(pid)} {draw}\\n" for index, pid, draw in batch.tolist())
    return model.weight.sum()

job = gradwire.Job(model=lambda: torch.nn.Linear(1, 1), train=Slow, loss=loss, batch_size=4)
"""


def test_loader_processes_read_with_fresh_randomness_and_are_kept_as_they_grow(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e6")  # in place of its 300 MB
    (tmp_path / "slow.py").write_text(SLOW_JOB)
    train("slow.py", 1, loaders=2, epochs=2, round_batches=4)
    indices, processes, draws = zip(*map(str.split, (tmp_path / "seen.txt").read_text().splitlines()), strict=True)
    assert Counter(indices) == {str(index): 2 for index in range(16)}
    assert len(set(processes) - {str(os.getpid())}) == 2
    assert len(set(draws)) == 32


@every_mode
def test_augmentation_differs_from_epoch_to_epoch(mode):
    seen = []

    def loss(model, batch):
        seen.extend(batch.tolist())
        return model.weight.sum()

    noise = Items(lambda i: torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()]), 10)
    train(make_job(train=lambda: noise, sampler=None, loss=loss), 1, mode=mode, epochs=3)
    assert [len(set(draws)) for draws in zip(*seen, strict=True)] == [30, 30, 30]


def test_the_same_seed_gives_the_same_augmentation():
    data = Data(
        make_job(train=lambda: Items(lambda i: random.random() + np.random.rand() + torch.rand(()))), "train", 0
    )
    assert torch.equal(data.batch([1, 2], seed=5), data.batch([1, 2], seed=5))
    assert not torch.equal(data.batch([1, 2], seed=5), data.batch([1, 2], seed=6))


@every_mode
def test_workers_never_call_the_data_functions(mode):
    def forbidden(*_):
        raise AssertionError("a worker touched the data")

    with Cluster(make_job(static=True), mode=mode, epochs=2) as cluster:
        worker = cluster.add_worker(make_job(train=forbidden, val=forbidden, collate=forbidden, sampler=forbidden))
        worker.outcome.result(PATIENCE)
        assert cluster.finish()["samples"] == 2 * SAMPLES


def wide_job(**fields):
    noise = torch.randn(400, 500, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(noise, noise[:, :4].argmax(1))
    return make_job(
        train=lambda: dataset, sampler=fixed_order(400), transform=lambda b, _: (b[0][:, :16], b[1]), **fields
    )


def data_copies(summary):
    return sum(worker["data_bytes"] for worker in summary["workers"].values()) / (400 * 500 * 4)


@every_mode
@pytest.mark.parametrize(("cache", "fewest", "most"), [("1GB", 0.8, 1.8), ("100kB", 2.3, 3.2)])
def test_static_samples_are_cached_as_far_as_there_is_room(mode, cache, fewest, most):
    seen = Counter()

    def read(batch):
        seen.update((*inputs, label) for inputs, label in zip(batch[0].tolist(), batch[1].tolist(), strict=True))
        return batch

    job = wide_job(static=True, batch_size=4, loss=as_pairs(read))
    with simulation(job, mode=mode, epochs=3) as running:
        running.add_worker(0.002, cache=cache)
        summary = running.finish()
    assert seen == {(*inputs[:16].tolist(), int(label)): 3 for inputs, label in job.train()}
    assert fewest < data_copies(summary) < most  # batches leased ahead into the second epoch travel twice


@every_mode
def test_local_data_receives_only_indices(mode):
    assert data_copies(assert_equals_one_process(wide_job(batch_size=20), mode, {"local_data": True})) < 0.02


def test_local_data_that_differs_is_refused():
    with Cluster(make_job()) as cluster:
        worker = cluster.add_worker(make_job(train=lambda: TensorDataset(X + 1, Y)), local_data=True)
        with pytest.raises(UsageError, match="its samples differ from those on the server"):
            worker.outcome.result(PATIENCE)


@pytest.mark.parametrize(
    "damaged",
    [7, SAMPLES - 1],
)
def test_one_damaged_sample_can_be_skipped(damaged):
    job = make_job(train=lambda: Items(lambda i: (X[i], Y[i + 0 // (i - damaged)])))
    with pytest.raises(GradwireError, match="ZeroDivisionError"):
        train(job, 1)
    summary = train(job, 1, skip_batches=1)
    assert summary["skipped_batches"] == len(read_events(summary["folder"], "skip")) == 1


@pytest.mark.parametrize(
    ("dataset", "complaint"),
    [
        (iter([1, 2]), "read more than once"),
        ([], "is empty"),
        (None, "returned a NoneType"),
        ("data.txt", "returned text"),
        ((X, Y), "wrap them in torch's TensorDataset"),
        ({"train": [1], "test": [2]}, r"a dict \(train, test\)"),
        (Items(lambda i: torch.zeros(i)), "need a collate="),
        (Items(lambda i: object()), "need a collate="),
        (Items(lambda i: {}[i]), r"KeyError.*test_data.py, line"),
    ],
)
def test_a_dataset_that_cannot_work_is_refused_before_the_run(dataset, complaint):
    with pytest.raises(UsageError, match=complaint):
        train(make_job(train=lambda: dataset))


def test_a_batch_that_only_pickle_could_carry_is_refused():
    with pytest.raises(gradwire.GradwireError, match="a set is not a tensor"):
        train(make_job(train=lambda: range(SAMPLES), collate=set))
