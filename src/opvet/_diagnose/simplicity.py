"""The order of cases by simplicity. The shrinker only moves down this order, so it always ends."""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._program import Arg, Program, Recipe, Tensor, dtypes, roles

FEW_ELEMENTS = 64  # up to here a reader looks at each value

_oddness: WeakKeyDictionary[Tensor, float] = WeakKeyDictionary()


def simplicity(program: Program) -> tuple[Any, ...]:
    """A sort key in which the simpler case is the lesser."""
    tensors = program.inputs.values()
    args = [arg for node in program.nodes for arg in node.args.values() if arg is not None]
    settings = roles.setting_inputs(program)
    return (
        len(program.earlier),
        len(program.nodes),
        len(program.outputs),
        len(program.options),
        program.elements,
        sum(len(tensor.shape) + sum(tensor.shape) for tensor in tensors),
        len(args),
        sum(map(_weight, args)) + sum(_weight(tuple(program.inputs[name].values.flat)) for name in settings),
        sum(len(tensor.layout.kinds) for tensor in tensors),
        sum(tensor.storage.value.bit_count() for tensor in tensors),
        sum(tensor.constant + tensor.requires_grad + len(tensor.dynamic) for tensor in tensors),
        sum(dtypes.is_float(tensor.dtype) and tensor.dtype != "float32" for tensor in tensors),
        sum(tensor.private for tensor in tensors),
        sum(map(oddness, tensors)),
        *(simplicity(call) for call in program.earlier if program.same_model),
    )


def _weight(arg: Arg) -> float:
    if isinstance(arg, tuple):
        return sum(1 + _weight(item) for item in arg)
    if isinstance(arg, int | np.integer):
        return abs(int(arg))
    return number_oddness(float(arg)) if isinstance(arg, float | np.floating) else 0


def number_oddness(number: float) -> float:
    """How hard a number is to read. 1 scores 0; more digits, a far magnitude and a minus sign add to that."""
    if number == 1:
        return 0
    if not math.isfinite(number):
        return 30
    digits = len(f"{abs(number):.16e}".partition("e")[0].rstrip("0").replace(".", ""))
    short = next((count for count in range(1, 8) if _same_to_single(number, count)), digits)
    return short + (abs(math.log10(abs(number))) if number else 0) / 400 + (number < 0) / 4000


def _same_to_single(number: float, digits: int) -> bool:
    """A fraction is read as its shortest float32 spelling, not with the digits that widening adds."""
    spelt = float(f"{number:.{digits}g}")
    exact = number.is_integer() and abs(number) <= 2**63
    return spelt == number or (not exact and abs(spelt - number) < abs(number) * 2**-24)


def oddness(tensor: Tensor) -> float:
    """How hard an input's values are to read. Less is simpler."""
    if tensor not in _oddness:
        _oddness[tensor] = _measure(tensor)
    return _oddness[tensor]


def _measure(tensor: Tensor) -> float:
    few = 40.0 * FEW_ELEMENTS
    if tensor.dtype == "string":
        return 0
    if tensor.size <= FEW_ELEMENTS:
        values = dtypes.widen(tensor.values).ravel()
        parts = (*values.real, *values.imag[values.imag != 0]) if values.dtype.kind == "c" else values
        return sum(number_oddness(float(part)) for part in parts)
    if isinstance(recipe := tensor.data, Recipe):
        if recipe.kind == "full":
            return number_oddness(float(recipe.high))
        return few + (recipe.kind != "integers") + (recipe.low <= 0)
    return few + 3 + int(np.count_nonzero(dtypes.widen(tensor.values) != 1))
