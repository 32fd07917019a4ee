"""Cases a CPU second on torch:cpu, beside OpInfo's samples under a plain `allclose`.

    python -m benchmarks.throughput [--cases 12000] [--seed 0]

opvet's side is the default plan's small cases, planned, built, run in the worker and judged, with every check
on; the CPU time of all its processes counts. So does planning the large cases between them, but not building
those, since a sweep would go on to check them. OpInfo's large samples are made, but not run. Each side is
warmed up on a quarter as many cases first, and its imports do not count.

A timed sweep follows each case that passes with its equivalents. The side "plan alone" leaves those out, as a
sweep with --cases does.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._cases import borrowed
from opvet._cases.building import built_in_fork
from opvet._cases.case import SweepCase
from opvet._cases.equivalents import check_with_equivalents
from opvet._cases.plan import SweepRequest, plan
from opvet._dialects.isolation import isolating
from opvet._program import Program
from opvet._tuning import collecting_rarely, tune_process

from .cost import cpu_so_far, measure

SMALL = 4096  # elements, of all inputs together
_SIDES = ("opvet", "plan alone", "OpInfo", "bare OpInfo")


def if_small(build: Callable[[], Program | None]) -> Program | float | None:
    """The case, or if it is large, the CPU seconds that building it took in this process."""
    started, program = time.process_time(), build()
    return time.process_time() - started if program and program.elements > SMALL else program


class SmallCases:
    """Builds a plan's cases as a sweep does, and keeps apart the time that goes to the large ones."""

    def __init__(self, cases: Iterator[SweepCase]) -> None:
        self.cases, self.large, self.seconds_on_large = cases, 0, 0.0
        self.small: list[Program] = []

    def take(self, count: int) -> list[Program]:
        while len(self.small) < count:
            builds = [partial(if_small, case.build) for case in itertools.islice(self.cases, count)]
            ready = built_in_fork(builds)
            for index, build in enumerate(builds):
                if isinstance(built := ready[index] if index in ready else build(), float):
                    self.large += 1
                    self.seconds_on_large += built
                elif built:
                    self.small.append(built)
        taken, self.small = self.small[:count], self.small[count:]
        return taken


def opvet_side(count: int, seed: int, equivalents: bool) -> str:
    tune_process()
    import_module("torch._dynamo")  # as OpInfo's module does; some of PyTorch's kernels would, in mid-run
    with (
        collecting_rarely(),
        isolating(lambda: math.inf),
        Checker(Worker(BackendSpec.parse("torch:cpu"))) as checker,
    ):
        list(borrowed.samples("aten", math.inf))  # a timed sweep's plan would not wait for them
        cases = plan(SweepRequest(cases=None if equivalents else count), checker.backend, seed).cases()

        def check(source: SmallCases, wanted: int) -> int:
            planned = further = 0
            while planned < wanted:
                programs = source.take(checker.batch)
                seeds = [f"{seed}/{planned + at}" * equivalents for at in range(len(programs))]
                for outcome, others in check_with_equivalents(checker, programs, seeds):
                    planned += bool(outcome)
                    further += sum(bool(each.outcome) for each in others)
            return planned + further

        check(SmallCases(cases), count // 4)
        own, others = time.process_time(), cpu_so_far()
        done = check(source := SmallCases(cases), count)
        own, others = time.process_time() - own, cpu_so_far() - others
    spent = f"{done:,} cases; {own:.1f} s in opvet, {others:.1f} s in the reference's fork and the worker"
    left_out = f"less {source.seconds_on_large:.1f} s for building {source.large:,} large cases"
    return f"{done / (own + others - source.seconds_on_large):,.0f} ({spent}, {left_out})"


def opinfo_side(count: int, bare: bool) -> str:
    """Each small float32 sample against the same call in float64.

    PyTorch's tests call `sample_inputs`, which also searches the stack for a running test. `bare` skips that.
    """
    from torch.testing._internal.common_methods_invocations import op_db

    def compared() -> Iterator[bool]:
        for entry in itertools.cycle(entry for entry in op_db if torch.float32 in entry.dtypes):
            try:
                draw = partial(entry.sample_inputs_func, entry) if bare else entry.sample_inputs
                samples = draw("cpu", torch.float32, False)
                for sample in itertools.islice(samples, 20):
                    call = (sample.input, *sample.args), sample.kwargs
                    if sum(each.numel() for each in tree_leaves(call) if torch.is_tensor(each)) > SMALL:
                        continue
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
    parser.add_argument("--side", choices=_SIDES, help="measure only this one, in this process")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.side in _SIDES[:2]:
        print(opvet_side(arguments.cases, arguments.seed, equivalents=arguments.side == "opvet"))
    elif arguments.side:
        print(opinfo_side(arguments.cases, bare=arguments.side == "bare OpInfo"))
    else:
        for side in _SIDES:
            cost = measure([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side])
            said = cost.output if cost.status else cost.output.splitlines()[-1]
            print(f"{side:12}{cost.peak / 1e9:.2f} GB, cases a CPU second: {said}")
