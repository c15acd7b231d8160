"""What every benchmark writes: JSON, a table and a plot."""

import argparse
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure


def parser_for(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs", f"bench-{name}"))
    return parser


def markdown(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def save(folder: Path, name: str, results: Any, table: str, figure: Figure) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = {"system": platform.platform(), "cores": os.cpu_count(), "torch": torch.__version__}
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    (folder / f"{name}.md").write_text(table)
    figure.savefig(folder / f"{name}.png", dpi=120)
