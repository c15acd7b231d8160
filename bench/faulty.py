"""Three workers on Fashion-MNIST, one of them faulty: the accuracy that is left, and who is named."""

import itertools

from matplotlib.figure import Figure

from faulty_job import FAULTS
from output import markdown, parser_for, save
from teams import SETTINGS, Member, Row, named, run_team


def table(results: dict[str, Row]) -> str:
    lines = [
        [name, f"{row['accuracy']:.1%}", ", ".join(named(row)) or "nobody", row["redone"], row["samples"]]
        for name, row in results.items()
    ]
    return markdown(["run", "accuracy", "named", "batches done again", "samples"], lines)


def plot(results: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.scatter([100 * row["accuracy"] for row in results.values()], list(results))
    axes.set_xlabel("validation accuracy, %")
    return figure


def main() -> None:
    parser = parser_for("faulty", __doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--faults", nargs="+", choices=("none", *FAULTS), default=["none", *FAULTS])
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), dict[str, Row]()
    for setting, fault in itertools.product(options.settings, options.faults):
        team = [Member("first"), Member("second"), Member("third", fault if fault in FAULTS else "")]
        results[f"{setting}, {fault}"] = run_team(setting, team, options.steps, options.seed)
        save(options.out, "faulty", results, table(results), plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
