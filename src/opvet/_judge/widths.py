"""What a backend may give where a value on the way leaves the range of the type that holds it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._dialects import Evaluation, Precision, Value, dialect
from .._dialects.precision import HALVES
from .._dialects.roundings import Roundings
from .._errors import InvalidProgram, NoReference
from .._program import GRADIENT, Program, dtypes
from .loss import loss_of
from .nearness import VISIBLE

_REACH = 8  # times what storing every value did to a result, for storing only some


def out_of_range(
    program: Program, expected: Evaluation, precision: Precision, actual: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """How far each element moves because float16 overflows or underflows, if that explains `actual`.

    It is the backend's choice which values it stores, and so which of them do. A lone node that declares
    float16 has no such choice: it rounds its result, and nothing else.
    """
    narrows = any(held == "float16" != declared for declared, held in precision.everywhere.items())
    if not narrows and (expected.narrowest != "float16" or len(program.nodes) < 2):
        return {}
    types = {name: expected.values[name].dtype for name in program.outputs}
    try:
        roundings = Roundings(dialect(program.dialect).trace(program), types, precision)
        roundings.run(keep=False)
        sites = {*roundings.floats, *roundings.grids}
        bounded = roundings.run(sites, keep=False).outputs
        unbounded = roundings.run(sites, roundings.floats, keep=False)
    except (InvalidProgram, NoReference):
        return {}
    half, moved = dtypes.float_format("float16"), {}
    places = sum(
        least < half.smallest_normal or most > half.largest for least, most in unbounded.extremes.values()
    )
    for name, one in bounded.items():
        other, got = unbounded.outputs[name], dtypes.widen(actual[name])
        if one.shape == other.shape == expected.values[name].data.shape and one.dtype.kind in "fiub":
            gap = np.nan_to_num(np.abs(one.astype(np.float64) - other), nan=np.inf, posinf=np.inf)
            gap = np.where((one == other) | np.isnan(other), 0, gap)
            if places > 1:
                reached = np.nan_to_num(np.abs(got - other.astype(np.float64)), nan=np.inf, posinf=np.inf)
                explains = reached <= _REACH * gap.max(initial=0)
            else:  # the one value is stored, or it is not
                explains = np.isclose(got, one, VISIBLE, 0, equal_nan=True)
            moved[name] = np.where(explains, gap, 0)
    return moved


def wider_readings(
    program: Program, expected: Evaluation, precision: Precision
) -> Iterator[tuple[Program, Evaluation, Precision]]:
    """The case as a backend computes it that fuses its half-precision nodes, and keeps float32 between them.

    There are none unless that makes a visible difference.
    """
    if expected.narrowest not in HALVES or len(program.nodes) < 2 or GRADIENT in program.ops:
        return
    try:
        wide = dialect(program.dialect).retyped(program, expected.narrowest, "float32")
        exact = dialect(program.dialect).evaluate(wide)
    except (InvalidProgram, NoReference):
        return
    values = {name: Value(exact.values[name].data, value.dtype) for name, value in expected.values.items()}
    if any(_differ(value, expected.values[name]) for name, value in values.items()):
        exact = replace(exact, values=values)
        yield wide, exact, precision
        if expected.narrowest == "float16":  # it may still store the values that fit
            yield wide, exact, replace(precision, everywhere={**precision.everywhere, "float32": "float16"})


def _differ(wide: Value, declared: Value) -> bool:
    if dtypes.is_float(wide.dtype):
        return loss_of("", wide.data, declared.data).worst > VISIBLE
    return not np.array_equal(wide.data, declared.data)
