"""A stored case, run again."""

from __future__ import annotations

import contextlib
import os

from ..._backends.check import Checker
from ..._diagnose.finding import Finding, Stage, attempts_for
from ..._diagnose.precision.cases import check_case
from ..._errors import InvalidProgram
from ..._judge import Outcome, Verdict
from ..._program import Program

_BYTES_AN_ELEMENT = 16  # the least that it takes: the values, and a float64 copy for the reference


def run_again(finding: Finding, checker: Checker) -> tuple[Outcome, int]:
    """The outcome and the number of runs. A flaky finding runs until it fails, or a miss is unlikely."""
    program = finding.program
    if not _fits_in_memory(program):
        return Outcome(Verdict.UNDECIDED, "its inputs need more memory than this machine has"), 0
    for runs in range(1, attempts_for(finding.rate) + 1):
        if program.earlier and checker.history:
            checker.restart()  # its fault depends on what the process ran before
        try:
            outcome = (
                check_case(program, checker) if finding.stage is Stage.PRECISION else checker.check(program)
            )
        except InvalidProgram as error:
            return Outcome(Verdict.UNDECIDED, f"the reference refuses it: {error}"), runs
        if outcome.verdict is not Verdict.OK:
            break
    return outcome, runs


def _fits_in_memory(program: Program) -> bool:
    """A few bytes of recipe can declare any size. Of a giant case the host holds only a tile."""
    with contextlib.suppress(AttributeError, ValueError):  # not every system says
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        tensors = [tensor.tile for tensor in program.inputs.values()]
        spans = (max(tensor.size, tensor.layout.span(tensor.shape)) for tensor in tensors)
        if sum(spans) * _BYTES_AN_ELEMENT > memory:
            return False
    return all(map(_fits_in_memory, program.earlier))
