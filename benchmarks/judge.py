"""False alarms and misses of opvet's judge, beside `assert_close` and MIGraphX's RMS rule.

    python -m benchmarks.judge [--cases 6000] [--seed 0]

The plan's first cases run on three PyTorch CPUs: the stock one, one with the allowed variants of
benchmarks/planted, and one with its stateless faults. A result of the first two is *right*, though a few
cases meet real faults of PyTorch, which count against every judge. A result of the third is *faulty*
if it differs from the stock one. Both peers compare with the reference, rounded to the result's dtype.
"""

from __future__ import annotations

import argparse
import itertools
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import numpy as np
import torch

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._cases.plan import SweepRequest, plan
from opvet._dialects.aten.arrays import from_numpy
from opvet._judge import Outcome, Verdict, judge
from opvet._program import Program, dtypes
from opvet._report.listing import listing

from . import planted

_MOST_ELEMENTS = 1 << 17
_RMS_TOLERANCES = {"float16": 8e-2, "bfloat16": 8e-2}  # migraphx-driver's defaults; otherwise 1e-3


def _assert_close(actual: np.ndarray, wanted: np.ndarray) -> bool:
    try:
        torch.testing.assert_close(from_numpy(actual), from_numpy(wanted), equal_nan=True)
    except AssertionError:
        return False
    return True


def _rms_rule(actual: np.ndarray, wanted: np.ndarray) -> bool:
    """The RMS error over the largest magnitude. Equal elements count as right, NaN and infinity too."""
    tolerance = _RMS_TOLERANCES.get(dtypes.name_of(wanted.dtype), 1e-3)
    got, right = (np.asarray(dtypes.widen(each), np.complex128).ravel() for each in (actual, wanted))
    error = np.where((got == right) | (np.isnan(got) & np.isnan(right)), 0, np.abs(got - right))
    largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in (got, right))
    return not error.any() or bool(np.sqrt(np.mean(error**2)) <= tolerance * largest)


def _peer(passes: Callable[[np.ndarray, np.ndarray], bool]) -> Callable[[Program, Outcome], bool]:
    def accuses(_: Program, outcome: Outcome) -> bool:
        pairs = (
            (outcome.actual[name], dtypes.convert(value.data, value.dtype))
            for name, value in outcome.expected.values.items()
        )
        return not all(got.shape == right.shape and passes(got, right) for got, right in pairs)

    return accuses


def _opvet(program: Program, outcome: Outcome) -> bool:
    """Judging is repeated only to time it. The checker's verdict is the one that users get, with controls."""
    judge(program, outcome.expected, outcome.actual, outcome.precision)
    return outcome.verdict is Verdict.WRONG


JUDGES = {"opvet (`wrong`)": _opvet, "assert_close": _peer(_assert_close), "RMS rule": _peer(_rms_rule)}


def _checker(plants: str) -> Checker:
    os.environ["PLANTS"] = plants
    return Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[planted.PRELOAD])))


def _differs(one: Outcome, other: Outcome) -> bool:
    return any(values.tobytes() != other.actual[name].tobytes() for name, values in one.actual.items())


def main(count: int, seed: int) -> None:
    faults = ",".join(entry.name for entry in planted.FAULTS if entry.kind not in ("state", "fusion"))
    totals, accused, seconds = Counter(), Counter(), Counter()
    with _checker("none") as stock, _checker("allowed") as allowed, _checker(faults) as faulty:
        built = (case.build() for case in plan(SweepRequest(cases=count), stock.backend, seed).cases())
        programs = (each for each in built if each and each.elements <= _MOST_ELEMENTS and not each.earlier)
        for program in itertools.islice(programs, count):
            outcomes = [checker.check_all([program])[0] for checker in (stock, allowed, faulty)]
            if not all(outcome and outcome.actual for outcome in outcomes):
                continue
            for place, (truth, outcome) in enumerate(
                zip(("right", "right", "faulty"), outcomes, strict=True)
            ):
                if place and not _differs(outcome, outcomes[0]):
                    continue
                totals[truth] += 1
                if truth == "right" and outcome.verdict is Verdict.WRONG:
                    where = ("stock", "allowed")[place]
                    print(f"opvet accuses, {where}: {'; '.join(listing(program))}: {outcome.reason}")
                for name, accuses in JUDGES.items():
                    started = time.process_time()
                    accused[name, truth] += accuses(program, outcome)
                    seconds[name] += time.process_time() - started
    print(f"{totals['right']:,} right results and {totals['faulty']:,} faulty ones")
    print(f"{'judge':18}{'false alarms':>14}{'misses':>8}{'CPU s':>8}")
    for name in JUDGES:
        misses = totals["faulty"] - accused[name, "faulty"]
        print(f"{name:18}{accused[name, 'right']:14}{misses:8}{seconds[name]:8.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    main(arguments.cases, arguments.seed)
