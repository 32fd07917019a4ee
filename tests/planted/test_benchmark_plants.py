import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_each_plant_of_the_benchmark_changes_its_witness():
    root = Path(__file__).parents[2]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.planted"], cwd=root, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("shown") >= 60
