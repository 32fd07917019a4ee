"""Every benchmark in turn, each in a process of its own.

python -m benchmarks
"""

import subprocess
import sys

_BENCHMARKS = ("throughput", "judge", "guard_overhead", "planted_faults")

for name in _BENCHMARKS:
    print(f"\n== python -m benchmarks.{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False)  # 1 is a missed target
