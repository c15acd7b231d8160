"""Plain PyTorch in one process, at its best rate: dense training, and one machine alone. Results are kept in a file."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from workloads import Recipe, Workload

_WORTH_ANOTHER_TRY = 0.01  # of the loss
Row = dict[str, Any]


class Baselines:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "baselines.json"

    def train(self, workload: Workload, ranks: int, seed: int, epochs: float = 1) -> Row:
        """What DDP computes with so many ranks. One rank is one machine alone."""
        rate = self.best_rate(workload, ranks, epochs)
        return self._trained(workload, ranks, seed, epochs, rate) | {"rate": rate}

    def best_rate(self, workload: Workload, ranks: int, epochs: float = 1) -> float:
        """A multiple of the job's own: half, the same or twice, and on that way while it pays. Tuned on seed 0."""

        def loss(rate: float) -> float:
            value = self._trained(workload, ranks, 0, epochs, rate)["loss"]
            return value if value == value else float("inf")

        direction = 2.0 if loss(2.0) < loss(1.0) else 0.5
        rate = 1.0
        while loss(rate * direction) < (1 - _WORTH_ANOTHER_TRY) * loss(rate):
            rate *= direction
        return min(rate, rate * direction, key=loss)

    def _trained(self, workload: Workload, ranks: int, seed: int, epochs: float, rate: float) -> Row:
        key = json.dumps([Path(workload.job).name, sorted(workload.args.items()), ranks, seed, epochs, rate])
        if key not in self._known():
            result = Recipe(workload, seed, ranks, epochs, rate, "auto").train_dense()
            with FileLock(f"{self._path}.lock"):
                self._path.write_text(json.dumps(self._known() | {key: result}, indent=1))
        return self._known()[key]

    def _known(self) -> dict[str, Row]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}
