"""What `--jobs` gains: the same counted sweep with one job, and with more.

python -m benchmarks.jobs [--jobs 8] [--cases 10000]
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

from .cost import Cost, measure

_CORES = len(os.sched_getaffinity(0))


def _sweep(jobs: int, cases: int) -> Cost:
    with tempfile.TemporaryDirectory() as run:
        # Families without a fault in stock PyTorch: a counted sweep diagnoses one finding at a time.
        options = f"-b torch:cpu --ops comparison,cast,sorting,reduction --cases {cases} --jobs {jobs}"
        cost = measure([sys.executable, "-m", "opvet", "sweep", *options.split(), "--out", run])
    if cost.status not in (0, 1):
        sys.exit(cost.output)
    return cost


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--jobs", type=int, default=max(_CORES // 2, 2))
parser.add_argument("--cases", type=int, default=5000 * _CORES)
arguments = parser.parse_args()
_sweep(1, 1)  # fills the cache of borrowed samples
costs = {jobs: _sweep(jobs, arguments.cases) for jobs in (1, arguments.jobs)}
print(f"{arguments.cases:,} cases on {_CORES} cores")
for jobs, cost in costs.items():
    print(f"--jobs {jobs}: {cost.wall:.1f} s, {costs[1].wall / cost.wall:.2f} times as fast; {cost}")
