"""Remedies that route infinities, NaN, zeros and huge arguments round a kernel with `Where`.

What an elementwise operator gives for them is not listed here: the reference is asked.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..._dialects import Tag
from ..._dialects.onnx import tagged
from ..._dialects.onnx.definitions import computed
from ..._program import dtypes
from .draft import FLOATS, NodeDraft, Term, remedy, require

_SAMPLES_AN_OCTAVE = 31.7  # no whole number, so that the samples are no powers of two
_FRACTIONS = (1e-4, 0.25, 0.5, 0.7, 0.99)
_MULTIPLES = (1.01, 2, 2.5, 3, 101, 6e4)
# Samples of each class of floats, in rising order, and then NaN.
_CLASSES: Sequence[Sequence[float]] = (
    *((-math.inf,), [-x for x in _MULTIPLES], (-1,), [-x for x in _FRACTIONS], (0.0, -0.0)),
    *(_FRACTIONS, (1,), _MULTIPLES, (math.inf,), (math.nan,)),
)
_EXTREMES = "GlobalMaxPool MaxPool ReduceMax ReduceMin"


def _reference(draft: NodeDraft, *operands: Any) -> np.ndarray:
    pairs = zip(draft.inputs, operands, strict=True)
    given = {x.name: dtypes.convert(np.asarray(values, np.float64), x.dtype) for x, values in pairs}
    return dtypes.widen(computed(draft.node, given, draft.program.opsets)[0])


def _same(a: Any, b: Any) -> Any:
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | ((a != a) & (b != b))


def _routed(draft: NodeDraft, routes: Sequence[tuple[Term, Any]]) -> Term:
    """Each route is a mask, and the result where it holds. There the kernel gets a harmless value."""
    count, routed = len(draft.inputs), reduce(operator.or_, (mask for mask, _ in routes))
    harmless = 0.5 if np.isfinite(_reference(draft, *[0.5] * count)) else 2
    result = draft.again(*(routed.choose(harmless, x) for x in draft.inputs))
    for mask, value in routes:
        if result.dtype == "bool":  # few runtimes have a Where for it
            result = result | mask if value else result & ~mask
        else:
            result = mask.choose(value, result)
    return result


def _tails(draft: NodeDraft) -> Term:
    """Route NaN, the infinities, and the arguments beyond which the result is a constant or the argument."""
    require(len(draft.inputs) == 1 and draft.inputs[0].dtype in FLOATS)
    (x,) = draft.inputs
    largest = dtypes.float_format(x.dtype).largest
    exponents = np.arange(0, math.log2(largest) - 0.01, 1 / _SAMPLES_AN_OCTAVE)
    sizes = dtypes.widen(dtypes.convert(np.append(2**exponents, largest), x.dtype))
    lost = x.then("IsNaN")
    number, routes = lost.choose(0, x), [(lost, _reference(draft, math.nan))]
    for sign in (1, -1):
        results, end = _reference(draft, sign * sizes), _reference(draft, sign * math.inf)
        edges = [(largest, end)]
        for tail, values in ((results[-1], results[-1]), (x, sign * sizes))[: 1 + bool(draft.carried)]:
            last = sizes[results != values].max(initial=1) if not np.isnan(values).any() else largest
            if last < largest / 8:
                edge = 2.0 ** math.ceil(math.log2(last * 1.05))
                covers_infinity = end == (sign * math.inf if tail is x else tail)
                edges = [(edge, tail), *edges[: not covers_infinity]]
        routes += [(number > edge if sign > 0 else number < -edge, value) for edge, value in edges]
    return _routed(draft, routes)


def _class_of(x: Term) -> Term:
    """Each element's place in `_CLASSES`."""
    lost, largest = x.then("IsNaN"), dtypes.float_format(x.dtype).largest
    x = lost.choose(0, x)
    above, below = (x > edge for edge in (-1, 0, 1, largest)), (x < edge for edge in (-largest, -1, 0, 1))
    middle = reduce(Term.__add__, (mask.cast("int32") for mask in above)) + 4
    return lost.choose(
        len(_CLASSES) - 1, reduce(Term.__sub__, (mask.cast("int32") for mask in below), middle)
    )


def _classes(draft: NodeDraft) -> Term:
    """Route the combinations with a special value in which the result is a constant or an operand."""
    inputs = draft.inputs
    require(len(inputs) <= 2 and all(x and x.dtype in FLOATS for x in inputs))
    require(len({x.name for x in inputs}) == len(inputs))
    outcomes: dict[str, Any] = {"": None}  # the first stands for the kernel's own result
    table = []
    for classes in itertools.product(_CLASSES, repeat=len(inputs)):
        operands = np.meshgrid(*classes)
        results = _reference(draft, *operands)
        choices = [(results.flat[0], results.flat[0])] + [
            (x, dtypes.widen(dtypes.convert(operands[index], x.dtype))) for index, x in draft.carried.items()
        ]
        special = any(len(samples) <= 2 for samples in classes) or np.isnan(results).all()
        found = next((choice for choice, values in choices if special and _same(results, values).all()), None)
        key = "" if found is None else found.name if isinstance(found, Term) else repr(found)
        outcomes.setdefault(key, found)
        table.append(list(outcomes).index(key))
    require(len(outcomes) > 1)
    index = reduce(lambda high, low: high * len(_CLASSES) + low, map(_class_of, inputs))
    codes = draft.constant(table, "int32").then("Gather", index)
    return _routed(draft, [(codes.equals(code), each) for code, each in enumerate(outcomes.values()) if code])


def _finite_apart(draft: NodeDraft, nan: int) -> Term:
    """Run the operator on finite values, and again on codes: ±1 for an infinity, and `nan` for NaN."""
    require(draft.attribute("reduction", "none") == "none" and draft.carried)
    finite, codes = draft.inputs, draft.inputs
    for index, x in draft.carried.items():
        require(x.dtype in FLOATS)
        lost, largest = x.then("IsNaN"), dtypes.float_format(x.dtype).largest
        x = lost.choose(0, x)
        codes[index] = lost.choose(nan, (x > largest).cast(x.dtype) - (x < -largest).cast(x.dtype))
        finite[index] = x.clamped(-largest, largest)
    result, code = draft.again(*finite), draft.again(*codes)
    result = (code > 0).choose(math.inf, (code < 0).choose(-math.inf, result))
    return (code > 1 if nan > 0 else code < -1).choose(math.nan, result)


def _selection(draft: NodeDraft) -> Term:
    require(not draft.attribute("value"))
    return _finite_apart(draft, -2 if draft.node.op.endswith("Min") else 2)


REMEDIES = (
    remedy("route NaN, infinities and huge arguments round the kernel", 9, _tails, tagged(Tag.ELEMENTWISE)),
    remedy("route special values round the kernel", 22, _classes, tagged(Tag.ELEMENTWISE)),
    remedy(
        "keep infinities and NaN apart", 18, _selection, tagged(Tag.MOVES) - {"Where"} | {*_EXTREMES.split()}
    ),
)
