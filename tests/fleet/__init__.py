"""What the tests of long runs and many machines share."""

import json
from pathlib import Path

FAULTS = Path(__file__).with_name("two_faults.py")
SWEEP = {"ops": "Neg,Abs", "dtypes": "float32", "cases": 130, "preload": FAULTS}
COMMAND = ["-m", "opvet", "sweep", *(f"--{option}={value}" for option, value in SWEEP.items())]


def essence(run):
    """All of a run that may not depend on how its work was divided."""
    report = json.loads((run / "report.json").read_text())
    repros = [(run / finding["repro"]).read_text() for finding in report["findings"]]
    keys = ("findings", "counts", "checked_ops", "coverage", "backend", "exit_status", "incomplete")
    return {key: report[key] for key in keys} | {"repros": repros}
