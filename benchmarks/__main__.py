"""The benchmarks that need no GPU and no download, each in a process of its own.

python -m benchmarks
"""

import subprocess
import sys

_BENCHMARKS = (
    "first_finding",
    "throughput",
    "judge",
    "guard_overhead",
    "jobs",
    "locating",
    "triggers",
    "planted_faults",
)

for name in _BENCHMARKS:
    print(f"\n== python -m benchmarks.{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False)  # 1 is a missed target
