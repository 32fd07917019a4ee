"""The pairs of conditions that a sweep's plan covers, against the number of cases. No backend runs.

    python -m benchmarks.pairs aten --cases 40000
    python -m benchmarks.pairs onnx
    python -m benchmarks.pairs aten --giant --cases 290
    PYTHONPATH=OTHER_CHECKOUT/src python -m benchmarks.pairs aten    # another release's plan, measured alike

Conditions are read from the Programs, as for `coverage.pairs` in a report. Cases that the reference or a
backend would refuse count too, so a sweep meets somewhat fewer.
"""

from __future__ import annotations

import argparse
import importlib.util
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from opvet._backends import Description
from opvet._cases import cover
from opvet._cases.case import SweepCase
from opvet._cases.families import FAMILIES
from opvet._cases.plan import SweepRequest, plan
from opvet._dialects import Tag, has_tag

_MARKS = (300, 1000, 5000, 10_000, 20_000, 40_000)
_CONDITIONS = Path(__file__).resolve().parents[1] / "src/opvet/_cases/conditions.py"


def planned(dialect: str, seed: int, giant: bool = False) -> Iterator[SweepCase]:
    """The plan for PyTorch's eager kernels, or for an ONNX runtime that fuses."""
    backend = Description(dialect, "cpu", {}, fuses=dialect == "onnx")
    return plan(SweepRequest(cases=1, giant=giant), backend, seed).cases()


def _conditions() -> Any:
    """This checkout's measure, whichever opvet is imported."""
    spec = importlib.util.spec_from_file_location("opvet._cases.conditions", _CONDITIONS)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dialect", nargs="?", choices=("aten", "onnx"), default="aten")
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--giant", action="store_true", help="the plan of `sweep --giant`")
    arguments = parser.parse_args()
    conditions = _conditions()
    met, elements, started = conditions.MetPairs(), 0, time.process_time()
    tally: Counter[str] = Counter()
    described = set(cover.source("families", FAMILIES).operators(arguments.dialect))
    programs = filter(
        None, (case.build() for case in planned(arguments.dialect, arguments.seed, arguments.giant))
    )
    print("  cases  operators    pairs  in families   others     elements  CPU s")
    for done, program in enumerate(islice(programs, arguments.cases), 1):
        op, *own = conditions.conditions_of(program)
        met.add(op, *own)
        tally["backward"] += "kernel=backward" in own
        tally["along an inner axis"] += "giant axis=inner" in own
        tally["of operators without a family"] += op not in described and f"{op}_" not in described
        tally["elementwise"] += has_tag(program, Tag.ELEMENTWISE)
        elements += program.elements
        if done in _MARKS or done == arguments.cases:
            pairs = {op: count for op, (count, _) in met.counts().items()}
            total, deep = sum(pairs.values()), sum(pairs.get(op, 0) for op in described)
            print(
                f"{done:7,}{len(pairs):11,}{total:9,}{deep:13,}{total - deep:9,}{elements:13.2e}"
                f"{time.process_time() - started:7.1f}"
            )
    if arguments.giant:
        print(", ".join(f"{count} {what}" for what, count in tally.items()))


if __name__ == "__main__":
    main()
