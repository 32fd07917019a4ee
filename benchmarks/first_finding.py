"""The seconds from the command to the first `wrong` or `crash` in report.json, on stock runtimes.

    python -m benchmarks.first_finding

`planted_faults` has the same for `torch:cpu`, beside OpInfo.
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from pathlib import Path

from .cost import Cost, measure

_EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "normalise.onnx"
_COMMANDS = (
    ("verify", _EXAMPLE, "-b", "onnxruntime"),
    ("sweep", "-b", "onnxruntime"),
    ("sweep", "-b", "openvino"),
)
_SEEDS = range(3)


def _until_found(command: tuple[str | Path, ...], seed: int) -> Cost | None:
    """The wall time is up to a tenth of a second late."""
    with tempfile.TemporaryDirectory() as run:
        report = Path(run, "report.json")

        def found(*_: object) -> bool:
            findings = json.loads(report.read_text())["findings"] if report.exists() else []
            return any(finding["verdict"] != "imprecise" for finding in findings)

        cost = measure(
            [sys.executable, "-m", "opvet", *command, "--seed", str(seed), "--out", run], on_look=found
        )
        return cost if found() else None


for command in _COMMANDS:
    costs = [cost for seed in _SEEDS if (cost := _until_found(command, seed))]
    name = " ".join(getattr(word, "name", word) for word in command)
    times = ", ".join(f"{cost.wall:.1f}" for cost in costs)
    middle = f"median {statistics.median(cost.cpu for cost in costs):.1f} CPU s" if costs else ""
    print(f"{name:38}found for {len(costs)} of {len(_SEEDS)} seeds, after {times} s; {middle}", flush=True)
