"""The memory of a long sweep, of all its processes together, over time.

python -m benchmarks.endurance [--minutes 30] [--backend torch:cpu] [--seed 0] [--out FOLDER]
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
periods: list[list[int]] = [[] for _ in range(_PERIODS)]

with tempfile.TemporaryDirectory() as scratch:
    out = arguments.out or Path(scratch, "run")
    command = [sys.executable, "-m", "opvet", "sweep", "-b", arguments.backend, "--time", f"{seconds:g}"]
    cost = measure(
        [*command, "--seed", arguments.seed, "--out", out],
        on_look=lambda gone, size: periods[min(int(_PERIODS * gone / seconds), _PERIODS - 1)].append(size),
    )
    if cost.status not in (0, 1):
        sys.exit(f"{cost.output}\nThe sweep ended with status {cost.status}.")
    cases = sum(json.loads((out / "report.json").read_text())["counts"].values())

print(f"{cases:,} cases, {cost}")
for number, sizes in enumerate(periods, 1):
    until = number * arguments.minutes / _PERIODS
    median, peak = statistics.median(sizes) / 1e9, max(sizes) / 1e9
    print(f"to minute {until:4g}: median {median:.2f} GB, peak {peak:.2f} GB")
