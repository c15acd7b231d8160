"""The ranks of a torchrun script are one worker. Starting them is slow, so each process trains in several ways."""

import contextlib
import sys
from collections import Counter

import group_script
import pytest
import torch
from group_script import EPOCHS, ROWS

from harness import TESTS, Cluster, on_loopback, read_model, torchrun_words
from loops import EXACT
from reference import assert_same_weights


def start(shell, name, ranks, ways, clusters):
    words = [f"{way}={cluster.server.address}" for way, cluster in zip(ways, clusters, strict=True)]
    starter = torchrun_words(ranks) if ranks else [sys.executable]
    return shell.run([*starter, TESTS / "group_script.py", name, *words], env=on_loopback() | {"OMP_NUM_THREADS": "1"})


@contextlib.contextmanager
def servers(count, **settings):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Cluster(None, out=f"run{number}", **EXACT, **settings)) for number in range(count)]


def ended(name, way, ranks):
    return [torch.load(f"{name}-{way}-{rank}.pt") for rank in range(max(1, ranks))]


def check_that_all_end_alike(outcomes, cluster):
    saved = read_model(cluster.folder)
    for outcome in outcomes:
        assert_same_weights({name: outcome["state"][name] for name in saved}, saved, tolerance=0)
        assert outcome["rate"] == pytest.approx(0, abs=1e-9)


def test_a_group_alone_trains_the_model_that_one_process_does_unsharded(shell):
    ways = ["ddp", "ddp+inner", "ddp+private", "ddp+halves", "fsdp", "fsdp+base", "fsdp+private", "fsdp+base+thaws"]
    with servers(len(ways)) as clusters:
        start(shell, "group", 2, ways, clusters).finish()
        summaries = [cluster.finish() for cluster in clusters]
    for way, cluster, summary in zip(ways, clusters, summaries, strict=True):
        outcomes = ended("group", way, 2)
        alone = group_script.plain_loop("thaws" if "thaws" in way else "", None, size=10)
        check_that_all_end_alike(outcomes, cluster)
        assert (summary["status"], list(summary["workers"])) == ("completed", ["group"]), way
        assert ("0.weight" in read_model(cluster.folder)) == (way != "fsdp+base") and summary["loss"] > 0
        assert Counter(outcomes[0]["rows"] + outcomes[1]["rows"]) == dict.fromkeys(range(ROWS), EPOCHS), way
        assert "private" in way or summary["samples"] == EPOCHS * ROWS
        assert_same_weights(outcomes[1]["state"], alone["state"], tolerance=1e-4)
        assert outcomes[1]["loss"] == pytest.approx(alone["loss"], abs=1e-4)
        assert summary["best_validation"]["loss"] == pytest.approx(alone["loss"], abs=1e-4)


def train_together(shell, groups):
    """`groups` has the ranks and the ways of each."""
    with servers(len(next(iter(groups.values()))[1]), min_workers=len(groups)) as clusters:
        for command in [start(shell, name, *group, clusters) for name, group in groups.items()]:
            command.finish()
        summaries = [cluster.finish() for cluster in clusters]
    for number, (cluster, summary) in enumerate(zip(clusters, summaries, strict=True)):
        outcomes = [each for name, (ranks, ways) in groups.items() for each in ended(name, ways[number], ranks)]
        check_that_all_end_alike(outcomes, cluster)
        assert (summary["status"], summary["samples"]) == ("completed", EPOCHS * ROWS)
        assert [each["is_shared"] for each in cluster.seen("data")] == [True] * len(groups)
        counts = Counter(row for each in outcomes for row in each["rows"])
        assert len(counts) == ROWS and min(counts.values()) == EPOCHS and counts.total() < 1.25 * EPOCHS * ROWS
        assert summary["loss"] < summary["losses"]["first"]


def test_groups_of_different_sizes_share_out_the_epochs(shell):
    train_together(
        shell,
        {
            "three": (3, ["ddp+shuffled", "fsdp+base"]),
            "two": (2, ["fsdp+shuffled", "fsdp+base"]),
            "one": (0, ["shuffled", "base"]),
        },
    )


def test_the_frameworks_groups_train_with_a_single_process(shell):
    list(map(pytest.importorskip, ("transformers", "accelerate", "lightning")))
    ways = ["accelerate", "trainer", "lightning"]
    train_together(shell, {"two": (2, [*ways, "lightning+fsdp"]), "one": (0, [*ways, "lightning+"])})


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_the_loss_of_a_group_harms_no_other(shell):
    with servers(1, min_workers=2) as (cluster,):
        lost, stays = start(shell, "lost", 2, ["fsdp+dies"], [cluster]), start(shell, "stays", 2, ["ddp"], [cluster])
        lost.finish(code=1), stays.finish()
        summary = cluster.finish()
    assert (summary["status"], summary["samples"]) == ("completed", EPOCHS * ROWS)
    check_that_all_end_alike(ended("stays", "ddp", 2), cluster)
