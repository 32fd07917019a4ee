"""The memory of a long sweep, of all its processes together, over time.

python -m benchmarks.endurance [--minutes 30] [--backend torch:cpu] [--seed 0] [--out FOLDER]

Each figure is the median over the thirtieth of the run that ends there.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from .cost import measure

_PERIODS = 6

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--backend", default="torch:cpu")
parser.add_argument("--seed", default="0")
parser.add_argument("--out", type=Path, help="keep the run's folder here")
arguments = parser.parse_args()
seconds = 60 * arguments.minutes
looks: list[tuple[float, int]] = []  # seconds gone, and bytes

with tempfile.TemporaryDirectory() as scratch:
    out = arguments.out or Path(scratch, "run")
    command = [sys.executable, "-m", "opvet", "sweep", "-b", arguments.backend, "--time", f"{seconds:g}"]
    cost = measure(
        [*command, "--seed", arguments.seed, "--out", out],
        on_look=lambda gone, size: looks.append((gone, size)),
    )
    if cost.status not in (0, 1):
        sys.exit(f"{cost.output}\nThe sweep ended with status {cost.status}.")
    cases = sum(json.loads((out / "report.json").read_text())["counts"].values())

print(f"{cases:,} cases, {cost}")
period = seconds / _PERIODS
for until in (period * number for number in range(1, _PERIODS + 1)):
    median = statistics.median(size for gone, size in looks if until - period / 5 <= gone < until)
    peak = max(size for gone, size in looks if until - period <= gone < until)
    print(f"minute {until / 60:4g}: {median / 1e9:.2f} GB, and {peak / 1e9:.2f} at most since the last")
