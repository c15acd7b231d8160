"""Any value of any setting is refused by name, or can be stored, passed on and trained with."""

import contextlib
import json
import math
import random
import sys
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

import toy_job
from gradwire.cli.main import main
from gradwire.core.errors import UsageError
from gradwire.core.settings import values
from gradwire.core.settings.address import Address
from gradwire.core.settings.config import gather_settings
from gradwire.core.settings.declared import DECLARED, as_flags, read_settings
from harness import ROOT, TOY_JOB, Cluster, wait_until
from typed import settings_in

RANGES = {name: declared.read for name, declared in DECLARED.items() if isinstance(declared.read, values.Range)}
NUMBERS = [0, 1, -1, 2, 0.5, 1025, 2**32, sys.maxsize, 10**400, 1e-320, 1e10, 1e308, math.inf, math.nan, True]
WORDS = ["", " ", "-x", "é", "²", "\0", "\udcff", "\n", "=", ":", ",", "/", "s", "h", "tb", "mbit", "e", "a", ":max"]
WORDS += ["9" * 5000, "auto", "07:30", "0001-01-01", "9999-12-31T23:59-23:00", "[::1]", "[fe80::1%1]", "lab:0"]


def any_value(pick, depth=0):
    kind = pick.randrange(8 if depth < 2 else 5)
    if kind == 0:
        return pick.choice([*NUMBERS, 10**5000, b"1", Path("a"), datetime.min, object(), 1j])
    if kind < 5:
        return "".join(str(pick.choice(pick.choice([NUMBERS, WORDS]))) for _ in range(pick.randint(1, 3)))
    items = [any_value(pick, depth + 1) for _ in range(pick.randrange(3))]
    return items if kind < 7 else {pick.choice(WORDS): item for item in items}


def test_any_value_is_refused_by_name_or_survives_a_resume_and_a_restart():
    pick, accepted = random.Random(0), 0
    for name, declared in DECLARED.items():
        command = min(declared.commands)
        typed = "launch" if name == "data" else command
        for value in [*NUMBERS, *WORDS, *(any_value(pick) for _ in range(150))]:
            try:
                chosen = read_settings(command, {name: value})
            except UsageError as error:
                assert str(error).startswith(declared.flag)
                continue
            accepted += 1
            if declared.remembered:
                msgspec.msgpack.encode(chosen)
                assert read_settings(command, json.loads(msgspec.json.encode(chosen))) == chosen
            if flags := as_flags(chosen):
                assert read_settings(command, settings_in([typed, "job", *flags])) == chosen
    assert accepted > 1000


@pytest.mark.parametrize("name", RANGES)
def test_a_range_holds_at_both_ends_and_is_in_the_docs(name):
    allowed, declared = RANGES[name], DECLARED[name]
    for outside in (allowed.least - 1, allowed.most * 2):
        with pytest.raises(UsageError, match="expected a"):
            read_settings(min(declared.commands), {name: outside})
    assert allowed(str(highest(allowed))) == highest(allowed)
    assert allowed(str(lowest(allowed))) == lowest(allowed)
    rows = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8").splitlines()
    assert any(f"`{declared.flag}`" in row and f"| {allowed}" in row for row in rows)


def lowest(allowed):
    return allowed.least if allowed.inclusive else 1e-300


def highest(allowed):
    return allowed.most if allowed.reaches_most else math.nextafter(allowed.most, 0)


OF_A_MODE = {"sync": ["round_batches"], "async": ["staleness"], "local": ["local_steps", "outer_momentum"]}
OF_ANY_MODE = ["seed", "val_every", "val_batches", "checkpoint_every", "skip_batches", "window"]


@pytest.mark.parametrize("end", [lowest, highest])
@pytest.mark.parametrize("mode", OF_A_MODE)
def test_a_run_works_at_the_ends_of_the_ranges(mode, end):
    names = [*OF_A_MODE[mode], *OF_ANY_MODE, "report_every"]
    if end is highest:  # at their lowest these rightly end the run
        names += ["max_time", "max_disk", "early_stop", "milestone_every", "timeout"]
    with Cluster(toy_job.job(samples=40), mode=mode, epochs=1, **{n: end(RANGES[n]) for n in names}) as cluster:
        cluster.add_worker(**{name: end(RANGES[name]) for name in ("micro_batch", "cache")})
        summary = cluster.finish()
    assert (summary["status"], summary["samples"]) == ("completed", 40)


def test_the_longest_run_starts_and_stops():
    with Cluster(toy_job.job(samples=40), **{name: highest(RANGES[name]) for name in ("epochs", "steps")}) as cluster:
        cluster.add_worker()
        wait_until(lambda: cluster.seen("round"))
    assert cluster.finish()["status"] == "stopped"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("serve --threads 1e10", "--threads '1e10': expected a whole number of at least 1 and at most 1,024"),
        ("serve --max-disk 1e308tb", "expected a size of at least 0 and at most 1e19 bytes"),
        ("serve --min-workers 5000", "of at least 1 and at most 1,024"),
        ("run --workers 1025", "of at least 1 and at most 1,024"),
        ("run --min-workers 3", "`run` starts only 2"),
        ("run --link 20mbit,50s", "at most 3s"),
        ("work --server lab:0", "port 0"),
        ("work --timeout 1ms", "of at least 0.2"),
    ],
)
def test_the_refusal_says_what_is_allowed(words, complaint, capsys):
    command, *flags = words.split()
    assert main([command, TOY_JOB, *flags]) == 2
    assert complaint in capsys.readouterr().err


def test_quoted_numbers_and_the_usual_ways_to_say_never_are_taken():
    given = {"epochs": "2", "seed": " 7 ", "restarts": sys.maxsize, "max_time": "9999d", "min_workers": 3}
    expected = {"epochs": 2.0, "seed": 7, "restarts": 2**63, "max_time": 9999 * 86400, "min_workers": 3}
    assert gather_settings("run", given | {"bind": "::1"}) == expected | {"bind": "[::1]:5555"}


def test_an_ipv6_address_keeps_its_scope():
    with contextlib.suppress(UsageError):  # a machine without IPv6
        assert Address.parse("[fe80::1%1]:7").resolve() == [Address("fe80::1%1", 7)]
