"""Cases a CPU second on torch:cpu, beside OpInfo's samples under a plain `allclose`.

    python -m benchmarks.throughput [--cases 12000] [--seed 0]

opvet's side is the default plan's small cases, planned, built, run in the worker and judged, with every check
on; the CPU time of both processes counts. Neither side's imports or first calls do: each is warmed up on a
quarter as many cases first.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._cases.plan import SweepRequest, plan
from opvet._dialects.isolation import isolating
from opvet._program import Program
from opvet._tuning import collecting_rarely, tune_process

from .cost import descendants, measure

SMALL = 4096  # elements, of all inputs together


def cpu_of_children() -> float:
    """Of the processes that this one started and that still run."""
    return sum(sum(process.cpu_times()[:2]) for process in descendants())


def opvet_side(count: int, seed: int) -> str:
    tune_process()
    with (
        collecting_rarely(),
        isolating(lambda: math.inf),
        Checker(Worker(BackendSpec.parse("torch:cpu"))) as checker,
    ):
        built = (case.build() for case in plan(SweepRequest(cases=count), checker.backend, seed).cases())
        sizes: Counter[bool] = Counter()

        def small() -> Iterator[Program]:
            for program in filter(None, built):
                sizes[program.elements <= SMALL] += 1
                if program.elements <= SMALL:
                    yield program

        def check(programs: Iterator[Program], wanted: int) -> int:
            done = 0
            while done < wanted:
                done += sum(map(bool, checker.check_all(list(itertools.islice(programs, checker.batch)))))
            return done

        programs = small()
        check(programs, count // 4)
        own, workers = time.process_time(), cpu_of_children()
        done = check(programs, count)
        own, workers = time.process_time() - own, cpu_of_children() - workers
    share = sizes[True] / sizes.total()
    spent = f"{own:.1f} s in opvet, {workers:.1f} s in the worker"
    return f"{done / (own + workers):,.0f} ({spent}; {share:.0%} of the plan is small)"


def opinfo_side(count: int) -> str:
    """Each float32 sample against the same call in float64."""
    from torch.testing._internal.common_methods_invocations import op_db

    def compared() -> Iterator[bool]:
        for entry in itertools.cycle(entry for entry in op_db if torch.float32 in entry.dtypes):
            try:
                for sample in itertools.islice(entry.sample_inputs("cpu", torch.float32, set_seed=False), 20):
                    call = (sample.input, *sample.args), sample.kwargs
                    wide = tree_map_only(
                        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, call
                    )
                    pairs = zip(
                        *(tree_leaves(entry.op(*args, **keys)) for args, keys in (call, wide)), strict=True
                    )
                    yield all(
                        torch.allclose(a, b.to(a.dtype), 1e-4, 1e-5, True)
                        for a, b in pairs
                        if torch.is_tensor(a)
                    )
            except Exception:  # sparse results, and calls that float64 does not suit
                continue

    results = compared()
    sum(itertools.islice(results, count // 4))
    started = time.process_time()
    sum(itertools.islice(results, count))
    return f"{count / (time.process_time() - started):,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side", choices=["opvet", "OpInfo"], help="measure only this one, in this process")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.side == "opvet":
        print(opvet_side(arguments.cases, arguments.seed))
    elif arguments.side:
        print(opinfo_side(arguments.cases))
    else:
        for side in ("opvet", "OpInfo"):
            cost = measure([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side])
            said = cost.output if cost.status else cost.output.splitlines()[-1]
            print(f"{side:7}{cost.peak / 1e9:.2f} GB, cases a CPU second: {said}")
