"""Runs a module of `workloads/` on pipeflow and on Pipecat by turns, and makes a Markdown table.

python -m benchmarks.features MODULE [TEXT THAT A NAME HOLDS] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from typing import Any

from attrs import frozen

from benchmarks.tables import table

ROUNDS = 3


@frozen
class Row:
    """CPU seconds for one unit, at each size. `theirs` is empty if Pipecat lacks the feature."""

    name: str
    unit: str
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=False)]


def measure(module: str, text: str = "", rounds: int = ROUNDS) -> list[Row]:
    runs = [
        [_run(library, module, text) for library in ("pipeflow", "pipecat")] for _ in range(rounds)
    ]

    def medians(name: str, side: int) -> list[float]:
        seconds = [run[side][name]["seconds"] for run in runs if name in run[side]]
        return [statistics.median(each) for each in zip(*seconds, strict=True)]

    return [
        Row(name, each["unit"].format(_cell(each["sizes"], 0)), medians(name, 0), medians(name, 1))
        for name, each in runs[0][0].items()
    ]


def feature_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        costs = [[each * 1e6 for each in side] for side in (row.ours, row.theirs)]
        shown = [_cell(each, 0 if min(each, default=0) >= 100 else 1) for each in costs]
        return [row.name, row.unit, *shown, _cell(row.ratios, 1)]

    return table(["CPU µs", "For each", "pipeflow", "Pipecat", "Times cheaper"], map(cells, rows))


def _cell(figures: list[float], decimals: int) -> str:
    return " / ".join(f"{each:,.{decimals}f}" for each in figures)


def _run(library: str, module: str, text: str) -> dict[str, Any]:
    # An installed package has its bytecode, so import times must too.
    environment = {**os.environ, "BENCH_LIBRARY": library, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "benchmarks.workloads", module, text]
    output = subprocess.check_output(command, env=environment)
    return {each["name"]: each for each in json.loads(output.splitlines()[-1])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("text", nargs="?", default="")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    print(feature_table(measure(**vars(parser.parse_args()))))
