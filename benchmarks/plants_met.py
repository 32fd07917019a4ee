"""The case of the plan at which each planted fault first changes a result. No judge runs, so it is quick.

    python -m benchmarks.plants_met founding --seeds 20      # the first 5,000 places of each seed's plan
    python -m benchmarks.plants_met faults --cases 40000     # the faults that the plan is tuned on

A result has changed if `torch.testing.assert_close` says so. `benchmarks.planted_faults` measures what a
sweep really reports. The exit status is 1 if a founding fault is not met.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from opvet._backends.worker.aten_case import place
from opvet._dialects.aten.source import encode_input, function_of
from opvet._program import Program, Tensor

from .pairs import planned

_FOUNDING_OPS = r"aten\.(conv.*|to|softmax|add|sub|mul|div|gt|lt|le|ge|eq|b?mm)$"


class Switchboard:
    """Plants that can be turned on one at a time, and that note when their trigger is met."""

    def __init__(self, plants: Mapping[str, Any], install: Callable[[Any], None]) -> None:
        self.names = list(plants)
        self.armed = ""
        self.met: set[str] = set()
        for name, plant in plants.items():
            install(replace(plant, when=self._watched(name, plant.when)))

    def _watched(self, name: str, when: Callable[[Any], Any]) -> Callable[[Any], bool]:
        def watched(call: Any) -> bool:
            if holds := bool(when(call)):
                self.met.add(name)
            return holds and self.armed == name

        return watched

    def shown_by(self, program: Program, among: set[str]) -> set[str]:
        """Those of the plants that each change the case's results."""
        self.met.clear()
        try:
            right = _run(program)
        except Exception:
            return set()
        shown = set()
        for name in sorted(self.met & among):
            self.armed = name
            try:
                torch.testing.assert_close(_run(program), right, equal_nan=True)
            except AssertionError:
                shown.add(name)
            except Exception:  # the plant cannot take this call, which proves nothing
                continue
        self.armed = ""
        return shown


def _run(program: Program) -> Any:
    for earlier in program.earlier:
        with contextlib.suppress(Exception):
            _run(earlier)
    inputs = [_placed(name, tensor) for name, tensor in program.inputs.items()]
    return function_of(program)(*inputs), inputs


def _placed(name: str, tensor: Tensor) -> torch.Tensor:
    entry = encode_input(name, tensor, requires_grad=False, written=False)
    if tensor.dtype == "bfloat16":  # which PyTorch does not take from NumPy
        entry["values"] = tensor.values.view("int16")
    placed = place([entry], torch.device("cpu"), 0x55)[0].tensor
    return placed.view(getattr(torch, tensor.dtype)).requires_grad_(tensor.requires_grad)


def first_places(board: Switchboard, seed: int, places: int, ops: str = "") -> dict[str, int]:
    """By plant, the place of the first case that shows it. Only operators that match `ops` are run.

    The cases run in a fork, which starts again after any that ends it: stock kernels can crash too.
    """
    numbered = enumerate(islice(planned("aten", seed), places), 1)
    cases = {number: case for number, case in numbered if any(re.match(ops, op) for op in case.ops)}
    context = multiprocessing.get_context("fork")
    first, reached = context.Array("i", len(board.names)), context.Value("i", 0)

    def run() -> None:
        for number in (number for number in cases if number > reached.value):
            reached.value = number
            left = {name for name, at in zip(board.names, first, strict=True) if not at}
            for name in board.shown_by(program, left) if left and (program := cases[number].build()) else ():
                first[board.names.index(name)] = number

    while reached.value < max(cases):
        process = context.Process(target=run)
        process.start()
        process.join()
    return {name: at for at, name in sorted(zip(first, board.names, strict=True)) if at}


def _founding(arguments: argparse.Namespace) -> bool:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    names, module = importlib.import_module("planted").FOUNDING, importlib.import_module("planted.founding")
    importlib.import_module("planted.awkward").matmul_out_dtype_supplied.install()
    board = Switchboard({name: getattr(module, name) for name in names}, lambda plant: plant.install())
    places = arguments.cases or 5000
    runs = [first_places(board, seed, places, _FOUNDING_OPS) for seed in range(arguments.seeds)]
    print(f"{'fault':30}{'seeds':>6}{'median':>8}{'latest':>8}")
    for name in names:
        met = sorted(run[name] for run in runs if name in run) or [0]
        print(f"{name:30}{sum(name in run for run in runs):6}{met[len(met) // 2]:8,}{met[-1]:8,}")
    return all(len(run) == len(names) for run in runs)


def _faults(arguments: argparse.Namespace) -> bool:
    from .planted import FAULTS

    entries = {entry.name: entry for entry in FAULTS if entry.kind != "index overflow"}
    board, places = Switchboard(entries, lambda entry: entry.install()), arguments.cases or 40_000
    for seed in range(arguments.seeds):
        first = first_places(board, seed, places)
        marks = [*(mark for mark in (1000, 2500, 5000, 10_000, 20_000) if mark < places), places]
        counts = (f"{sum(at <= mark for at in first.values())} by {mark:,}" for mark in marks)
        print(f"Seed {seed}, of {len(entries)} that need no giant: {', '.join(counts)}")
        print("  last:", ", ".join(f"{name} {at:,}" for name, at in list(first.items())[-8:]))
        print("  not met:", ", ".join(name for name in entries if name not in first))
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plants", choices=("founding", "faults"))
    parser.add_argument("--cases", type=int, help="places in the plan; a few of them hold no case")
    parser.add_argument("--seeds", type=int, default=1, help="from 0 on")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # or each fork would, for its backward
    return 0 if {"founding": _founding, "faults": _faults}[arguments.plants](arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
