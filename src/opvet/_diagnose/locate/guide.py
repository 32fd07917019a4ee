"""A quick search for the place where a model goes wrong, so that those nodes are checked first.

It only compares the backend's results with the recorded ones, and needs no run of the reference. It chooses
an order and decides nothing: every part is still judged afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backends import Reply
from ..._backends.check import Checker
from ..._dialects import Evaluation, Precision, Trait, Value, dialect
from ..._dialects.precision import is_half
from ..._judge.distance import distance, finite_size
from ..._program import GRADIENT, Program, dtypes
from ..budget import compiles_slowly
from .narrow import narrow
from .parts import Parts
from .windows import Window, in_order

_OVERLAP = 12  # nodes before a stretch, so that a fusion at its start stays whole
_FEW_NODES, _FEW_ELEMENTS = 3 * _OVERLAP, 1 << 20  # a model is soon checked in full
_MANY_ELEMENTS = 1 << 28  # loading it once more would cost more than the search may save
_FAR, _FAR_IN_HALF = 1e-3, 0.1  # of a result's largest value


def suspects(parts: Parts, checker: Checker, request: Mapping[str, Any] | None) -> Window:
    """A few nodes that seem to fail together, or none. `request` runs the whole model."""
    trace, backend = parts.trace, checker.backend
    program, expected = trace.program, trace.expected
    size = sum(tensor.size for operands in trace.operands for tensor in operands.values())
    pays = len(parts.nodes) > _FEW_NODES and size > _FEW_ELEMENTS and program.elements < _MANY_ELEMENTS
    if not (pays and expected and backend.fuses) or compiles_slowly(backend) or GRADIENT in program.ops:
        return frozenset()
    with checker.impatient(True):  # a hang is for the checks to find
        whole = checker.ask(program, request or dialect(program.dialect).encode(program, expected))
        if not _is_far_off(program, expected, whole):
            return frozenset()
        return _bisected(parts, checker, expected)


def _bisected(parts: Parts, checker: Checker, whole: Evaluation) -> Window:
    order = in_order(parts)

    def stretch(start: int, end: int) -> Window:
        return frozenset(parts.ancestors(order[max(start - _OVERLAP, 0) : end], parts.folded))

    def seems_off(window: Window) -> bool:
        case = parts.case(window)
        if case is None or not (recorded := _recorded(parts, case, whole)).values:
            return False
        case = replace(case, outputs=tuple(recorded.values))
        return _is_far_off(case, recorded, checker.ask(case, dialect(case.dialect).encode(case, recorded)))

    low, high = 0, len(order)
    while high - low > _OVERLAP:
        middle = (low + high) // 2
        low, high = (low, middle) if seems_off(stretch(low, middle)) else (middle, high)
    window = stretch(low, high)
    return narrow(window, seems_off) if seems_off(window) else frozenset()


def _recorded(parts: Parts, case: Program, whole: Evaluation) -> Evaluation:
    """Those of a case's outputs whose values the trace has."""
    trace, values = parts.trace, {}
    for name in case.outputs:
        if name in whole.values:
            values[name] = whole.values[name]
        elif (readers := trace.readers.get(name)) and (tensor := trace.operands[readers[-1]].get(name)):
            values[name] = Value(dtypes.widen(tensor.values), tensor.dtype)
    return Evaluation(values, narrowest=whole.narrowest)


def _is_far_off(case: Program, expected: Evaluation, reply: Reply) -> bool:
    if not reply.ran:
        return False
    coarse = is_half(Precision(**reply.precision).of(expected.narrowest, Trait.NONE))
    for name, actual in zip(case.outputs, reply.results, strict=False):
        value = expected.values[name]
        if actual.shape != value.data.shape or dtypes.name_of(actual.dtype) != value.dtype:
            return True
        room = 0.0
        with np.errstate(all="ignore"):
            if dtypes.is_float(value.dtype):
                room = (_FAR_IN_HALF if coarse else _FAR) * finite_size(value.data).max(initial=0)
            if distance(value.data, dtypes.widen(actual), value.dtype).max(initial=0) > room:
                return True
    return False
