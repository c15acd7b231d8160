"""Three sites with different classes: what a slow site or a small one costs, beside one machine with all the data."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from output import markdown, parser_for, save

SCRIPT = str(Path(__file__).with_name("site_script.py"))
CASES = {  # sites, the last one's slowness, and how many times fewer samples the first has
    "one machine": (1, 1, 1),
    "equal sites": (3, 1, 1),
    "one 3 times slower": (3, 3, 1),
    "one machine, a third of one site's data": (1, 1, 3),
    "one with a third of the data": (3, 1, 3),
}


def run_sites(sites: int, slowness: int, smaller: int, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        launch = ["-m", "gradwire", "launch", SCRIPT, "--workers", str(sites), "--out", f"{folder}/run", "--"]
        own = map(str, (sites, slowness, smaller, seed, result))
        subprocess.run(
            [sys.executable, *(launch if sites > 1 else [SCRIPT]), *own], check=True, stdout=subprocess.DEVNULL
        )
        return json.loads(result.read_text())


def main() -> None:
    parser = parser_for("sites", __doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs = {name: [run_sites(*CASES[name], seed) for seed in range(options.seeds)] for name in options.cases}
    figure = Figure(figsize=(8, 2.5), layout="constrained")
    axes, rows = figure.subplots(subplot_kw={"xlabel": "accuracy, %; a dot for each seed"}), []
    for name, results in runs.items():
        scores = [100 * result["accuracy"] for result in results]
        axes.scatter(scores, [name] * len(scores))
        seconds = mean(result["seconds"] for result in results)
        rows.append([name, f"{mean(scores):.1f}%", ", ".join(f"{score:.1f}" for score in scores), f"{seconds:.1f}"])
    table = markdown(["case", "accuracy", "by seed", "seconds"], rows)
    save(options.out, "sites", runs, table, figure)
    print(table)


if __name__ == "__main__":
    main()
