"""For `--preload`: plants what the environment variable PLANTS names, or else "faults"."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from benchmarks.planted import chosen

for entry in chosen(os.environ.get("PLANTS") or "faults"):
    entry.install(os.environ.get("PLANTS_LOG"))
