"""With no faulty worker: whether anybody is accused, and what the guard costs in quality and in pace.

Quality is from whole runs with the guard and without it, among two fast workers, a slow one and a late one.
Pace is from one long run of three equal workers, in which the guard is switched on and off every few pushes.
"""

import statistics
from collections.abc import Sequence

from matplotlib.figure import Figure

from guard_server import is_on
from output import markdown, parser_for, save
from teams import SETTINGS, Member, Row, named, run_team

EQUAL = [Member("first"), Member("second"), Member("third")]
UNEQUAL = [Member("first"), Member("second"), Member("slow", slowdown=4), Member("late", is_late=True)]
_WARM_UP_TURNS = 4


def with_error(values: Sequence[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5


def quality(setting: str, steps: int, seeds: int) -> Row:
    runs: dict[str, list[Row]] = {"on": [], "off": []}
    for seed in range(seeds):
        for guard in ("on", "off") if seed % 2 else ("off", "on"):
            runs[guard].append(run_team(setting, UNEQUAL, steps, seed, guard) | {"turns": None})
    ratio, error = with_error([on["accuracy"] / off["accuracy"] for on, off in zip(*runs.values(), strict=True)])
    return {"ratio": ratio, "error": error, "runs": runs}


def pace(setting: str, steps: int) -> Row:
    run = run_team(setting, EQUAL, steps, 0, "switched")
    turns = run["turns"]

    def rate(first: int, wanted: bool) -> float:
        chosen = [turns[turn] for turn in range(first, first + 4) if is_on(turn) == wanted]
        return sum(batches for _, batches in chosen) / sum(seconds for seconds, _ in chosen)

    pairs = [(rate(first, True), rate(first, False)) for first in range(_WARM_UP_TURNS, len(turns) - 4, 4)]
    usual = statistics.fmean(off for _, off in pairs)
    ratio, error = with_error([1 + (on - off) / usual for on, off in pairs])
    return {"ratio": ratio, "error": error, "runs": {"switched": [run]}}


def table(results: dict[str, Row]) -> str:
    lines = []
    for name, row in results.items():
        guarded = row["runs"].get("on") or row["runs"]["switched"]
        share = sum(run["guard_seconds"] for run in guarded) / sum(run["seconds"] for run in guarded)
        accused = ", ".join(worker for run in guarded for worker in named(run)) or "nobody"
        accuracy = statistics.fmean(run["accuracy"] for run in guarded)
        figures = (f"{row['ratio']:.1%}", f"{row['error']:.1%}", f"{accuracy:.1%}", f"{share:.2%}")
        lines.append([name, *figures, sum(run["audits"] for run in guarded), accused])
    headings = ["on / off", "standard error", "accuracy", "guard's CPU time / run's time", "audits", "named"]
    return markdown(["run", *headings], lines)


def plot(results: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "with the guard over without, %; bars are standard errors"})
    ratios, errors = ([100 * row[key] for row in results.values()] for key in ("ratio", "error"))
    axes.errorbar(ratios, list(results), xerr=errors, fmt="o")
    return figure


def main() -> None:
    parser = parser_for("honest", __doc__)
    parser.add_argument("--quality", nargs="*", choices=SETTINGS, default=["default", "sync", "shared", "skewed"])
    parser.add_argument("--pace", nargs="*", choices=SETTINGS, default=["default", "sync", "async", "skewed"])
    parser.add_argument("--steps", type=int, default=900, help="of a run for quality")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pace-steps", type=int, default=18000)
    options, results = parser.parse_args(), dict[str, Row]()
    if options.seeds < 2 or options.pace_steps < 1500:
        parser.error("a standard error needs 2 --seeds and 1500 --pace-steps, or more")
    for setting in options.quality:
        results[f"quality, {setting}"] = quality(setting, options.steps, options.seeds)
        save(options.out, "honest", results, table(results), plot(results))
    for setting in options.pace:
        results[f"pace, {setting}"] = pace(setting, options.pace_steps)
        save(options.out, "honest", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
