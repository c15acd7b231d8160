"""Under FSDP2, each rank keeps and compresses its own shard."""

import contextlib
import itertools

import pytest
import sharded_script
import torch
from group_script import DATA, DEVICE, EPOCHS, ROWS
from torch.nn.functional import cross_entropy

from gradwire.core.tensors.checksum import BLOCK
from harness import TESTS, Cluster, on_loopback, read_model, torchrun_words
from loops import EXACT
from reference import assert_same_weights

WEIGHTS = sum(each.numel() for each in sharded_script.Network(0).parameters())


@pytest.fixture(autouse=True)
def large():
    with sharded_script.as_large():
        yield


def train(shell, groups, settings):
    """`groups` has the ranks of each, and its way with each of the `settings`. It gives each run's outcome."""
    with contextlib.ExitStack() as stack:
        clusters = [
            stack.enter_context(Cluster(None, out=f"run{number}", min_workers=len(groups), **each))
            for number, each in enumerate(settings)
        ]
        commands = [
            shell.run(
                [
                    *torchrun_words(ranks),
                    *(TESTS / "sharded_script.py", name),
                    *(f"{way}={cluster.server.address}" for way, cluster in zip(ways, clusters, strict=True)),
                ],
                env=on_loopback() | {"OMP_NUM_THREADS": "1"},
            )
            for name, (ranks, ways) in groups.items()
        ]
        for command in commands:
            command.finish()
        for cluster in clusters:
            cluster.server.stop()
        summaries = [cluster.finish() for cluster in clusters]
    for number, (cluster, summary) in enumerate(zip(clusters, summaries, strict=True)):
        assert not cluster.seen("resync")
        names = [f"{name}-{ways[number]}-{rank}.pt" for name, (ranks, ways) in groups.items() for rank in range(ranks)]
        yield summary, read_model(cluster.folder), [torch.load(name) for name in names]


def test_shards_of_any_form_give_the_unsharded_model(shell):
    ways = ["offloaded", "crowded+edits"] * (DEVICE == "cuda")
    ways += ["plain", "hybrid", "double", "edits", "edits+private", "private+fails"]
    settings = [EXACT] * (len(ways) - 1) + [EXACT | {"local_steps": 50}]
    for way, (summary, saved, ranks) in zip(ways, train(shell, {"two": (2, ways)}, settings), strict=True):
        alone = sharded_script.train(way, None, size=10)["state"]
        assert_same_weights(saved, alone, tolerance=1e-12 if way == "double" else 1e-5)
        if "fails" in way:
            continue
        assert summary["status"] == "completed"
        for rank in ranks:
            assert_same_weights(rank["state"], saved, tolerance=0)
            assert max(rank["gathered"], default=0) <= (sharded_script.WIDTH**2 if "edits" in way else 0)
        pushes = itertools.zip_longest(*(rank["encoded"] for rank in ranks), fillvalue=0)
        assert set(map(sum, pushes)) == {BLOCK, WEIGHTS - 3 * BLOCK}  # the last of four fragments is larger
        first, second = (sum(rank["encoded"]) for rank in ranks)
        assert second == (0 if way == "hybrid" else pytest.approx(first, rel=0.02))


def loss_of(state):
    (model := sharded_script.Network(0)).load_state_dict(state)
    return cross_entropy(model(DATA.tensors[0]), DATA.tensors[1]).item()


def test_groups_that_compress_their_shards_train_together(shell):
    """One group starts from other weights, and so pulls the model."""
    codecs, ways = [("topk:0.05", "topk:0.1"), ("sign", "int8"), ("lowrank:2", "fp16")], ["adam+edits", "adam", "sgd"]
    settings = [{"mode": "local", "local_steps": 2, "up": up, "down": down} for up, down in codecs]
    groups = {"two": (2, ways), "three": (3, [f"{way}+other" for way in ways])}
    for way, (summary, saved, ranks) in zip(ways, train(shell, groups, settings), strict=True):
        assert (summary["status"], summary["samples"]) == ("completed", EPOCHS * ROWS)
        assert summary["pull_bytes"] > 3 * WEIGHTS and all(sum(rank["encoded"]) for rank in ranks)
        for rank in ranks:
            assert_same_weights(rank["state"], saved, tolerance=0)
        first, alone = summary["losses"]["first"], loss_of(sharded_script.train(way, None, size=15)["state"])
        assert first - loss_of(saved) > (first - alone) / 2 > 0
