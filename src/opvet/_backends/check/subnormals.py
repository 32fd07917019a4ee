"""Finds out whether a device flushes subnormal numbers to zero, and then does not accuse it of that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._dialects import Precision
from ..._dialects.conformance import binary_case
from ..._judge import Outcome, Symptom, Verdict
from ..._judge.outcome import Doubt
from ..._judge.subnormals import Flushing, Judge, least_normals
from ..._program import Program, Tensor, dtypes
from .. import Reply

Ask = Callable[[Program, Mapping[str, str]], Reply]

FLOATS = ("float16", "bfloat16", "float32", "float64")
_REAL = {"complex64": "float32", "complex128": "float64"}
_LARGE = 1 << 20  # elements, from which a run of the reference costs more than the probe
_REPEATS = 32  # enough for a kernel's vector loop
# The two operands of each operator, and the power of the smallest normal number that scales the second. The
# first is scaled by that number. Column 0 gives a normal result of subnormal operands, column 1 a subnormal
# result of normal ones, and column 2 has neither.
_PROBES = {
    "mul": ((0.5, 2, 4), (8, 0.25, 2), 0),
    "add": ((0.75, 1.5, 4), (0.75, -1, 2), 1),
    "sub": ((0.75, 1.5, 4), (-0.75, 1, 2), 1),
}


class Subnormals:
    """Probes one backend for each dtype when a case first needs it, since a probe may have to be compiled.

    `ask` runs a case in the backend's process, and `ask_anew` in one that has run nothing else.
    """

    def __init__(self, ask: Ask, ask_anew: Callable[[list[Program], Mapping[str, str]], list[Reply]]) -> None:
        self._ask, self._ask_anew = ask, ask_anew
        self._found: dict[tuple[str, float, frozenset[tuple[str, str]]], bool] = {}
        self._confirmed = False

    def allowed_for(
        self, program: Program, options: Mapping[str, str], outcome: Outcome, judge: Judge
    ) -> Outcome:
        """The outcome of a case, given what the device does with subnormal numbers."""
        differs = outcome.symptom in (Symptom.VALUES, Symptom.SHAPE) or outcome.mismatch
        if not (differs and outcome.expected and outcome.actual):
            return outcome
        expected, precision = outcome.expected, outcome.precision
        program = expected.inlined or program
        held = {tensor.dtype for tensor in program.inputs.values()}
        held |= {value.dtype for value in expected.values.values()}
        floats = [name for name in FLOATS if name in {expected.narrowest, *map(_REAL.get, held, held)}]
        least, key = least_normals(floats, precision), frozenset(options.items())
        unknown = any((name, least[name], key) not in self._found for name in floats)
        with np.errstate(all="ignore"):
            if unknown and program.elements < _LARGE and not Flushing(program, outcome, least).matters:
                return outcome
            flushed = tuple(
                name for name in floats if self.flushes(program.dialect, name, precision, options)
            )
            if flushed:
                outcome = _judged(program, outcome, flushed, judge)
                outcome = replace(outcome, precision=replace(precision, flushed=flushed))
            if precision.flushes_subnormals and outcome.verdict.faulty:
                outcome = _if_stated(program, outcome, floats, judge)
        return outcome

    def flushes(self, dialect: str, dtype: str, precision: Precision, options: Mapping[str, str]) -> bool:
        """Whether all of the device's arithmetic flushes. One kernel that does is at fault."""
        least = least_normals([dtype], precision)[dtype]
        key = dtype, least, frozenset(options.items())
        if key not in self._found:
            programs = [_probe(dialect, op, dtype, least) for op in _PROBES]
            found = _all_flush(self._ask(program, options) for program in programs)
            if found and not self._confirmed:  # a faulty kernel may have left the processor in that mode
                found = self._confirmed = _all_flush(self._ask_anew(programs, options))
            self._found[key] = found
        return self._found[key]


def _probe(dialect: str, op: str, dtype: str, least: float) -> Program:
    x, w = (np.tile(np.array(row, np.float64), (_REPEATS, 1)) for row in _PROBES[op][:2])
    operands = (x * least, w * least ** _PROBES[op][2])
    return binary_case(dialect, op, *(Tensor.of(dtypes.convert(each, dtype)) for each in operands))


def _all_flush(replies: Iterable[Reply]) -> bool:
    """Whether at least two operators ran, and all lost their subnormal operands, or all their results."""
    lost, count = np.ones(2, bool), 0
    for reply in replies:
        if reply.ran and not reply.left_out and [each.size for each in reply.results] == [3 * _REPEATS]:
            zeros = dtypes.widen(reply.results[0]).reshape(_REPEATS, 3) == 0
            lost, count = lost & zeros[:, :2].all(0) & ~zeros[:, 2].any(), count + 1
            if not lost.any():
                return False
    return count > 1


def _judged(program: Program, outcome: Outcome, flushed: Sequence[str], judge: Judge) -> Outcome:
    flushing = Flushing(program, outcome, least_normals(flushed, outcome.precision))
    if not flushing.matters:
        return outcome
    return flushing.outcome(judge)


def _if_stated(program: Program, outcome: Outcome, floats: Sequence[str], judge: Judge) -> Outcome:
    """An adapter may state that some kernels flush. They compute float16 in float32, which holds it."""
    wide = [name for name in floats if name != "float16"]
    if not wide or _judged(program, outcome, wide, judge).verdict.faulty:
        return outcome
    reason = "it is right only if this kernel reads subnormal numbers as zero, as some of this backend's do"
    return replace(
        outcome, verdict=Verdict.UNDECIDED, reason=reason, symptom=None, mismatch=None, doubt=Doubt.OPEN
    )
