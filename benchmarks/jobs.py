"""What `--jobs` gains: the cases that the same timed sweep checks with each number of jobs.

    python -m benchmarks.jobs [--backend torch:cuda] [--jobs 1 8] [--time 60] [--ops conv,softmax] [--warm]

The sweep is the command itself, with its start-up, its diagnoses and its report.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from .cost import Cost, measure

_CORES = len(os.sched_getaffinity(0))


def _sweep(*options: str, warm: bool) -> tuple[int, Cost]:
    """How many cases it checked, and at what cost."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        # CUDA keeps the kernels that it compiles on disk, which would favour the later sweep.
        caches = {} if warm else dict.fromkeys(("PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH"), cache)
        cost = measure([sys.executable, "-m", "opvet", "sweep", *options, "--out", run], env=caches)
        if cost.status not in (0, 1):
            sys.exit(cost.output)
        return sum(json.loads(Path(run, "report.json").read_text())["counts"].values()), cost


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--backend", default="torch:cpu")
parser.add_argument("--jobs", type=int, nargs="+", default=[1, max(_CORES // 2, 2)])
parser.add_argument("--time", default="30", help="seconds for each sweep")
parser.add_argument("--ops", help="the default is all")
parser.add_argument(
    "--warm", action="store_true", help="use the kernels that earlier sweeps had CUDA compile"
)
arguments = parser.parse_args()
chosen = ["-b", arguments.backend, *(["--ops", arguments.ops] if arguments.ops else [])]
print(f"{arguments.time} s of {arguments.backend} on {_CORES} cores")
first = 0
for jobs in arguments.jobs:
    cases, cost = _sweep(*chosen, "--time", arguments.time, "--jobs", str(jobs), warm=arguments.warm)
    first = first or cases
    print(f"--jobs {jobs}: {cases:,} cases, {cases / first:.2f} times as many; {cost}", flush=True)
